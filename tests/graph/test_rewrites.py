"""Rewrites that `jit` makes give eager's results, and save the work that they are meant to."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.core import settings

ACTIVATIONS = {
    "relu": (nn.relu, True),
    "tanh": (pb.tanh, True),
    "leaky": (nn.leaky_relu, True),
    "negative slope": (lambda x: nn.leaky_relu(x, -0.5), False),
    "gelu": (nn.gelu, False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, "same")])
def test_work_after_a_pool_gradient_moves_before_it(name, window):
    activation, moves = ACTIVATIONS[name]
    rng = np.random.default_rng(0)
    x, bias = rng.normal(size=(2, 6, 6, 5)).round(1), rng.normal(size=5).round(1)
    gradient = pb.grad(lambda x, b: nn.max_pool2d(activation(x + b), *window) ** 2, (0, 1))
    names = []
    with settings.observing(lambda call, run: names.append(call.op.name) or run()):
        found = pb.jit(gradient)(x, bias)
    for got, wanted in zip(found, gradient(x, bias), strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=1e-12)
    later = names[names.index("max_pool2d_bp") + 1 :]
    assert any("_bp" in name for name in later) != moves


def test_an_optimizers_updates_are_one_kernel(device):
    shapes = [(3, 5), (70_001,), (1,), (33, 2), *[(n,) for n in range(2, 20)]]
    results, names = [], []
    for wrap in lambda f: f, pb.jit:
        rng, adam = np.random.default_rng(0), pb.optim.Adam(0.1)
        weights = [pb.Variable(rng.normal(size=shape)) for shape in shapes]
        step = wrap(
            lambda gs, adam=adam, ws=weights: adam.apply_gradients(zip(gs, ws, strict=True))
        )
        for _ in range(4):
            # One is transposed, and so cannot be walked as the others are.
            gradients = [pb.asarray(rng.normal(size=shape)) for shape in shapes]
            gradients[0] = pb.asarray(gradients[0].numpy().T).T
            step(gradients)
        results.append([w.numpy() for w in weights])
    with settings.observing(lambda call, run: names.append(call.op.name) or run()):
        step(gradients)
    assert [name for name in names if "adam" in name] == [f"adam_update ×{len(shapes)}"]
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


def test_updates_that_read_each_other_stay_apart():
    a, b = pb.Variable(np.ones(9)), pb.Variable(np.full(9, 10.0))
    sgd = pb.optim.SGD(1.0)
    step = pb.jit(lambda: sgd.apply_gradients([(pb.asarray(b), a), (pb.asarray(a), b)]))
    for _ in range(4):
        step()
    assert (a.tolist(), b.tolist()) == ([-72] * 9, [72] * 9)
