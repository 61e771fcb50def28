"""Ctrl-C at any moment of a step, or an error inside any transform, leaves the engine usable."""

import contextvars
import itertools
import math
import os
import signal
import sys
import threading

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.core import settings
from pullback.core.interpreter import BOTTOM, top
from pullback_kernels.runtime import faults

# Python drops an exception that reaches it in a finalizer, and so does with a real Ctrl-C.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def assert_at_rest(before):
    assert top() is BOTTOM and settings.current() == before
    assert not faults._always_possible.get()


def interrupted(work, moment):
    """Runs `work` with Ctrl-C at one of the moments at which Python looks for signals: as a
    function starts, and as a built-in returns. Gives the error, and how many moments passed."""
    moments, error = itertools.count(), None

    def strike(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        try:
            work()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt as caught:
        error = caught
    return error, next(moments)


class Training:
    def __init__(self):
        pb.random.seed(0)
        self.model = nn.Sequential(nn.Embedding(5, 3), nn.Dropout(0.5), nn.Linear(3, 2))
        self.adam, self.variables = optim.Adam(0.1), self.model.trainable_variables()
        self.step()
        self.start = self.model.state(), self.adam.state(), pb.random.state()

    def step(self):
        with pb.Tape() as tape, pb.precision("tf32"):
            logits = pb.checkpoint(self.model)(np.array([0, 3, 3]))
            loss = nn.cross_entropy(logits, np.array([0, 1, 1]))
        self.adam.apply_gradients(zip(tape.gradient(loss, self.variables), self.variables))  # noqa: B905

    def after(self, step):
        for part, state in zip((self.model, self.adam, pb.random), self.start, strict=True):
            part.load_state(state)
        step(), step()
        return [variable.tolist() for variable in self.variables]


def nested_transforms():
    def f(x):
        return pb.jvp(pb.vmap(pb.grad(lambda y: pb.sin(y) * y)), (x,), (x,))[1]

    return f([1.0, 2.0]).tolist()


def scenario(name):
    """What to interrupt, and a function that tries the same objects afterwards."""
    if name == "transforms":
        return nested_transforms, nested_transforms
    training = Training()
    if name == "tracing":
        latest = []

        def first_call():
            latest[:] = [pb.jit(training.step)]
            latest[0]()

        return first_call, lambda: training.after(latest[0])
    step = pb.jit(training.step) if name == "compiled" else training.step
    return step, lambda: training.after(step)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("eager", 30),
        ("transforms", 100),
        pytest.param("eager", 1000, marks=pytest.mark.slow),
        pytest.param("transforms", math.inf, marks=pytest.mark.slow),
        pytest.param("compiled", 200, marks=pytest.mark.slow),
        pytest.param("tracing", 200, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_at_any_moment(name, most):
    def run():
        before, (work, result) = settings.current(), scenario(name)
        work(), work(), work()
        expected, (_, count) = result(), interrupted(work, -1)
        struck = 0
        for moment in np.random.default_rng(0).permutation(count)[: min(count, most)]:
            error, _ = interrupted(work, moment)
            struck += error is not None
            assert_at_rest(before)  # while the traceback lives, as it does at a prompt
            del error
            assert_at_rest(before)
            assert result() == expected
        assert struck > min(count, most) / 2

    contextvars.copy_context().run(run)  # so that a failure reaches no other test


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_real_signals(compiled):
    before, (step, result) = settings.current(), scenario("compiled" if compiled else "eager")
    expected = result()
    for delay in np.linspace(0.001, 0.01, 30):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            while timer.is_alive():
                step()
            step()
        except KeyboardInterrupt:
            timer.join()
        assert_at_rest(before)
        assert result() == expected


def taped(f):
    def gradient(x):
        with pb.Tape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return gradient


def custom(f):
    return pb.custom_gradient(lambda x: (f(x), lambda dy: dy * pb.grad(f)(x)))


# Each gives an elementwise function from another.
TRANSFORMS = {
    "tape": taped,
    "grad": pb.grad,
    "jvp": lambda f: lambda x: pb.jvp(f, (x,), (x,))[1],
    "hessian": lambda f: lambda x: pb.hessian(lambda y: f(y).sum())(x).sum(0),
    "vmap": lambda f: lambda x: pb.vmap(f)(x[None])[0],
    "checkpoint": pb.checkpoint,
    "custom": custom,
    "jit": pb.jit,
    "graph": lambda f: lambda x: pb.make_graph(f, pb.Spec(x.shape, x.dtype))(x),
    "cond": lambda f: lambda x: pb.cond(x.sum() > -99, f, pb.negative, x),
    "scan": lambda f: lambda x: pb.scan(lambda y, _: (f(y), None), x, None, length=1)[0],
    "while": lambda f: (
        lambda x: pb.while_loop(
            lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x), max_steps=1
        )[1]
    ),
}


class Planted(Exception):
    pass


@pytest.mark.sampled(10)
@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("outer", TRANSFORMS)
@pytest.mark.parametrize("part", ["function", "shape rule", "kernel", "backward"])
def test_an_error_inside_transforms(part, outer, inner):
    def build(failing):
        def check(place):
            if place in failing:
                raise Planted

        op = pb.Op(
            "cube",
            lambda x: check("shape rule") or x,
            reference=lambda x: check("kernel") or x**3,
            backward=lambda dy, x: check("backward") or 3 * dy * op(x) / x,
        )
        return pb.grad(TRANSFORMS[outer](TRANSFORMS[inner](lambda x: check("function") or op(x))))

    failing, x = {part}, pb.asarray([0.5, 2.0])
    f = build(failing)
    with pb.kernels("reference"):
        before = settings.current()
        for _ in range(2):  # nothing that is half made is kept
            with pytest.raises(Planted):
                f(x)
            assert_at_rest(before)
        failing.clear()
        assert f(x).tolist() == build(failing)(x).tolist()


def test_tapes_may_end_out_of_order():
    first, second = pb.Tape(), pb.Tape()
    first.__enter__(), second.__enter__()
    first.__exit__(), second.__exit__()
    assert top() is BOTTOM
