"""`LossScaling`: what it saves from underflow, what it skips, and its saved state."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.core import tree
from pullback_kernels.runtime import sim

both_ways = pytest.mark.parametrize("compile_", [lambda f: f, pb.jit], ids=["eager", "jit"])


class Signum(optim.Optimizer):
    def apply_dense(self, gradient, variable):
        mean = self.slot(variable, "mean")
        mean.assign(0.9 * mean + 0.1 * gradient)
        variable.assign(variable - self.lr * pb.sign(mean))


OPTIMIZERS = {"fused": lambda: optim.Adam(lambda t: 0.1 / (1 + t)), "own": lambda: Signum(0.1)}


def values(*parts):
    return [x.tolist() if hasattr(x, "tolist") else x for x in tree.leaves(parts)]


def trainer(optimizer, compile_=lambda f: f):
    """A dense variable and a table. The step's `gain` multiplies the gradient of the first."""
    w, table = pb.Variable([1.0, -2.0]), pb.Variable(np.ones((3, 2), "float32"))

    def step(gain):
        def loss():
            return (gain * w * w).sum() + (nn.embedding(table, [2, 0, 2]) ** 2).sum()

        optimizer.apply_gradients(optimizer.compute_gradients(loss, [w, table]))

    return [w, table], compile_(step)


@both_ways
def test_gradients_that_underflow_in_float16_survive(compile_):
    x, tiny = pb.ones((4, 3), device="cuda-sim"), 2.0**-30

    def step_from_zero(optimizer):
        w = pb.Variable(np.zeros((3, 2), "float32"), "cuda-sim")

        def loss():
            with pb.precision("float16"):
                return (x @ w).sum() * tiny

        compile_(lambda: optimizer.apply_gradients(optimizer.compute_gradients(loss, [w])))()
        assert w.dtype == pb.float32
        return w.numpy()

    assert (step_from_zero(optim.SGD(1.0)) == 0).all()
    assert (step_from_zero(optim.LossScaling(optim.SGD(1.0))) == -4 * tiny).all()


def test_the_scale_falls_until_float16_holds_the_gradients():
    w, x = pb.Variable([[0.0]], "cuda-sim"), pb.ones((1, 1), device="cuda-sim")
    sgd = optim.LossScaling(optim.SGD(1.0), scale=2**18)
    for _ in range(4):
        with pb.Tape() as tape, pb.precision("float16"):
            loss = x @ w
        gradients = optim.clip_by_value(sgd.gradient(tape, loss, [w]), 5.0)
        sgd.apply_gradients(zip(gradients, [w], strict=True))
    assert (w.item(), sgd.scale.item(), sgd.optimizer.steps.item()) == (-1, 2**15, 1)


@pytest.mark.sampled(2)
@both_ways
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_skipped_step_leaves_no_trace(device, kind, compile_):
    make = OPTIMIZERS[kind]
    plain, scaled = make(), optim.LossScaling(make(), scale=8, growth_interval=2)
    (expected, plain_step), (found, step) = trainer(plain, compile_), trainer(scaled, compile_)
    scales = []
    for gain in np.inf, 1.0, np.nan, 2.0, 3.0, 4.0:
        step(gain)
        scales.append(scaled.scale.item())
        if np.isfinite(gain):
            plain_step(gain)
    assert scales == [4, 4, 2, 2, 4, 4]
    found, expected = values(found, scaled.optimizer.state()), values(expected, plain.state())
    for got, wanted in zip(found, expected, strict=True):
        assert got == wanted if isinstance(got, str) else np.allclose(got, wanted, 1e-6, 0)


@both_ways
def test_a_step_reads_nothing_from_the_device(compile_):
    with pb.device("cuda-sim"), pb.kernels("reference"):
        _, step = trainer(optim.LossScaling(optim.Adam(0.1)), compile_)
        step(1.0)
        before = sim.transfers
        for gain in 1.0, np.inf, 1.0:
            step(gain)
    assert sim.transfers == before


def test_the_scale_stays_finite_and_above_zero():
    w = pb.Variable(0.0)
    for scale, gradient in (2.0**48, 1.0), (2.0**-16, np.nan):
        sgd = optim.LossScaling(optim.SGD(), scale=scale, growth_interval=1)
        sgd.apply_gradients([(gradient, w)])
        assert sgd.scale.item() == scale


def test_large_finite_gradients_are_not_skipped():
    w, sgd = pb.Variable([0.0, 0.0]), optim.LossScaling(optim.SGD())
    sgd.lr = 2.0**-127
    sgd.apply_gradients([([2.0**127] * 2, w)])
    assert w.tolist() == [-1, -1]


@pytest.mark.sampled(2)
def test_training_resumes_with_the_same_bits(device, tmp_path):
    first, second = (optim.LossScaling(optim.Adam(0.1), growth_interval=3) for _ in range(2))
    (expected, step), (found, resumed_step) = trainer(first), trainer(second)
    for gain in 1.0, np.inf, 2.0, 3.0:
        step(gain)
    pb.save(tmp_path / "state.safetensors", first.state())
    second.load_state(pb.load(tmp_path / "state.safetensors"), found)
    for variable, saved in zip(found, expected, strict=True):
        variable.assign(saved)
    step(4.0)
    resumed_step(4.0)
    assert second.scale.item() == 2**15
    assert values(found, second.state()) == values(expected, first.state())


def test_bad_arguments_and_states_are_refused():
    sgd = optim.LossScaling(optim.SGD(), scale=4)
    with pytest.raises(TypeError, match="LossScaling: wraps an optimizer, not a float"):
        optim.LossScaling(0.1)
    with pytest.raises(ValueError, match="LossScaling: scale is 0"):
        optim.LossScaling(optim.SGD(), scale=0)
    with pytest.raises(ValueError, match="LossScaling: growth_interval is 0"):
        optim.LossScaling(optim.SGD(), growth_interval=0)
    with pytest.raises(ValueError, match="from SGD, not LossScaling"):
        sgd.load_state(optim.SGD().state())
    with pytest.raises(ValueError, match="from Adam, not SGD"):
        sgd.load_state(optim.LossScaling(optim.Adam()).state())
    with pytest.raises(ValueError, match="load_state: scale is nan"):
        sgd.load_state({**sgd.state(), "scale": np.float32("nan")})
    assert sgd.scale.item() == 4
