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
