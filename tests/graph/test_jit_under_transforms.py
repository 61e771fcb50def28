"""A compiled function inside other transforms: the eager results, from compiled programs."""

import functools
import itertools

import numpy as np
import pytest

import pullback as pb
from pullback import nn


def taped(f):
    def gradient(x):
        with pb.Tape() as tape:
            tape.watch(x := x * 1)
            y = f(x)
        return tape.gradient(y, x) * x

    return gradient


def mapped(f):
    return lambda x: pb.sin(pb.vmap(f)(pb.stack([x, 2 * x]))).sum(axis=0)


TRANSFORMS = {
    "grad": lambda f: pb.grad(lambda x: pb.sin(f(x))),
    "tape": taped,
    "jvp": lambda f: lambda x: pb.add(*pb.jvp(f, (x,), (pb.cos(x),))),
    "vmap": mapped,
    "jacobian": lambda f: lambda x: pb.jacobian(f)(x).sum(axis=0),
    "checkpoint": pb.checkpoint,
}
NESTINGS = [
    pytest.param(names, id="-".join(names), marks=[pytest.mark.sampled(n)] if n else [])
    for depth, n in ((1, 0), (2, 6), (3, 54))
    for names in itertools.product(TRANSFORMS, repeat=depth)
]


@pb.custom_gradient
def steep(x):
    slope = 3 * pb.cos(x)
    return pb.sin(x), lambda dy: dy * slope


def nested(names, f):
    return functools.reduce(lambda g, name: TRANSFORMS[name](g), reversed(names), f)


def kernels_in(call):
    with pb.profile() as found:
        call()
    return sum(row.calls for row in found.rows() if row.bytes and row.name != "identity")


def same(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-9, 1e-12)


@pytest.mark.parametrize("names", NESTINGS)
def test_every_nesting_is_as_eager_and_runs_no_python_again(names):
    def run(compile_):
        pb.random.seed(0)
        w, count, runs = pb.Variable(np.array([0.5, -1, 2])), pb.Variable(np.zeros(())), []
        shift = pb.asarray(np.array([0.1, 0.2, 0.3]))

        def f(x):
            runs.append(0)
            count.assign(count + 1)
            noise = pb.random.uniform((3,), dtype="float64")
            return steep(x * w + shift) * pb.stop_gradient(x) + pb.tanh(x * noise) * count / 9

        g, results = nested(names, compile_(f)), []
        for x in [0.3, 0.5, -0.7], [0.2, -0.4, 0.9]:
            runs.clear()
            results += [g(pb.asarray(np.array(x))), count + 0, pb.random.uniform(())]
            w.assign(w * 0.5)
        return results, len(runs)

    (found, runs), (expected, _) = run(pb.jit), run(lambda f: f)
    assert runs == 0
    for pair in zip(found, expected, strict=True):
        same(*pair)


def chain(x):
    for _ in range(10):
        x = pb.tanh(x) * 1.5
    return x


@pytest.mark.parametrize(
    ("transform", "most"),
    [
        (pb.vmap, 1),
        (lambda f: lambda x: pb.jvp(f, (x,), (x,))[1], 1),
        (lambda f: pb.vmap(pb.grad(f)), 3),
        (lambda f: pb.grad(pb.vmap(f)), 2),
        (lambda f: pb.grad(pb.grad(f)), 5),
        (lambda f: pb.grad(pb.checkpoint(f)), 3),
    ],
)
def test_few_kernels_run(transform, most, device):
    x, compiled = pb.asarray(np.linspace(-1, 1, 6).reshape(2, 3)), transform(pb.jit(chain))
    same(compiled(x), transform(chain)(x))
    assert kernels_in(lambda: compiled(x)) <= most < 20 <= kernels_in(lambda: transform(chain)(x))


def test_one_trace_serves_every_transform_unless_it_draws():
    runs = []
    f = pb.jit(lambda x: runs.append(0) or x * x)
    draw = pb.jit(lambda x: x + pb.random.uniform(()))
    x = pb.asarray(3.0)
    assert (f(x), pb.grad(pb.grad(f))(x), pb.jvp(f, (x,), (1.0,))[1]) == (9, 2, 6)
    assert [pb.vmap(f)(pb.ones(n)).tolist() for n in (0, 2, 3)] == [[], [1, 1], [1, 1, 1]]
    assert len(runs) == 1
    draw(x)
    assert len(np.unique(pb.vmap(draw)(pb.zeros(5)).numpy())) == 5
    assert len(np.unique(pb.vmap(pb.vmap(draw))(pb.zeros((2, 3))).numpy())) == 6


@pytest.mark.parametrize("names", [["vmap"], ["jvp"], ["grad", "grad"], ["jvp", "vmap", "grad"]])
def test_closing_over_the_value_of_a_transform(names):
    box, y = {}, pb.asarray(np.array([1.0, 2.0]))
    closure = lambda y: pb.sin(box["x"] * y)  # noqa: E731

    def through(f):
        return nested(names, lambda x: box.update(x=x) or f(y))

    compiled = through(pb.jit(closure))
    for x in y / 3, y / 5:
        same(compiled(x), through(closure)(x))
    with pytest.raises(pb.DerivativeError, match="would drop its gradient"):
        pb.grad(lambda x: pb.jit(lambda: float(x) * x)())(1.0)


def test_the_gradients_of_variables_for_each_example_and_sparse_ones():
    table, ids = pb.Variable(np.arange(4.0)), pb.asarray([[0, 0], [3, 1]])
    loss = lambda ids: (nn.embedding(table, ids) ** 2).sum()  # noqa: E731

    def gradient(f, ids):
        with pb.Tape() as tape:
            y = f(ids)
        return tape.gradient(y, table)

    each = pb.vmap(functools.partial(gradient, pb.jit(loss)))(ids)
    assert each.tolist() == [[0, 0, 0, 0], [0, 2, 0, 6]]
    total = gradient(pb.jit(loss), ids)
    assert total.parts is not None
    assert total.tolist() == gradient(pb.vmap(pb.jit(loss)), ids).tolist() == [0, 2, 0, 6]


def test_a_tape_that_records_its_own_backward_pass():
    x, cube = pb.Variable(2.0), pb.jit(lambda x: x**3)
    with pb.Tape(persistent=True) as tape:
        slope = tape.gradient(cube(x * 1), x)
    assert (slope.item(), tape.gradient(slope, x).item()) == (12, 12)


def test_a_custom_backward_with_state_or_numpy_runs_each_time():
    scale = pb.Variable(2.0)
    scaled = pb.jit(pb.custom_gradient(lambda x: (x, lambda dy: dy * scale)))
    in_numpy = pb.jit(pb.custom_gradient(lambda x: (x, lambda dy: dy.numpy() * 7)))
    for value in 2, 5:
        scale.assign(value)
        assert pb.grad(scaled)(1.0).item() == value
        assert pb.vmap(pb.grad(scaled))(pb.ones(2)).tolist() == [value, value]
        assert pb.grad(in_numpy)(1.0).item() == 7


def test_a_missing_derivative_is_an_error_only_if_it_is_needed():
    opaque = pb.Op("opaque", lambda x: x, reference=lambda x: x + 1)
    f = pb.jit(lambda x: (x * x, opaque(x)))
    for derivative in pb.grad, lambda g: lambda x: pb.jvp(g, (x,), (1.0,))[1]:
        assert derivative(lambda x: f(x)[0])(3.0).item() == 6
        with pytest.raises(pb.DerivativeError, match="opaque"):
            derivative(lambda x: f(x)[1])(3.0)


def test_what_examples_share_stays_one_value():
    total = pb.Variable(0.0)
    add = pb.jit(lambda x, by: (total.assign(total + by), x * by, by + 1)[1:])
    scaled, shared = pb.vmap(add, (0, None), (0, None))(pb.ones(3), pb.asarray(2.0))
    assert (scaled.tolist(), shared.item(), total.item()) == ([2, 2, 2], 3, 2)
    with pytest.raises(pb.NoValueError, match="a different value for each example"):
        pb.vmap(add)(pb.ones(3), pb.ones(3))
