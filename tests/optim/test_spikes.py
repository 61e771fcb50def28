"""Running means after a gradient that is far larger than the others."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

ADAPTIVE = [
    ("Adam", {}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5}),
    ("Adagrad", {}),
]
FORGETFUL = [
    ("Adam", {"betas": (0.0, 0.0)}),
    ("Adam", {"betas": (0.0, 0.5)}),
    ("AdamW", {"betas": (0.0, 0.0)}),
    ("RMSprop", {"alpha": 0.0}),
]


def ours(name, options, gradients, way):
    w, optimizer = pb.Variable([[1.0]]), getattr(optim, name)(0.1, **options)

    def step(g):
        with pb.Tape() as tape:
            loss = (nn.embedding(w, [0]) if way == "sparse" else w) * g
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])

    step = pb.jit(step) if way == "jit" else step
    for g in gradients:
        step(g)
    return w.item()


def in_float64(name, options, gradients):
    torch = pytest.importorskip("torch")
    w = torch.ones((), dtype=torch.float64)
    optimizer = getattr(torch.optim, name)([w], 0.1, **options)
    for g in gradients:
        w.grad = torch.full_like(w, g)
        optimizer.step()
    return w.item()


@pytest.mark.parametrize("way", ["eager", "jit", "sparse"])
@pytest.mark.parametrize(("name", "options"), ADAPTIVE + FORGETFUL)
def test_steps_after_a_spike_are_those_of_float64(name, options, way, device):
    for spike in 1e9, -1e20, 3e38:
        gradients = [0.5, spike, 1.0, -1e-3, 2.0]
        expected = in_float64(name, options, gradients)
        np.testing.assert_allclose(ours(name, options, gradients, way), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_a_weight_moves_again_once_a_spike_has_faded(name):
    options = {"betas": (0.1, 0.1)} if name == "Adam" else {"alpha": 0.1}
    earlier, later = (ours(name, options, [1e30, *[1.0] * n], "eager") for n in (60, 61))
    assert earlier - later == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize(("name", "options"), ADAPTIVE)
@pytest.mark.parametrize("gradient", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_still_shows(name, options, gradient):
    assert np.isnan(ours(name, options, [gradient], "eager"))


@pytest.mark.parametrize("momentum", [0.0, 1.0])
def test_batch_norm_drops_an_infinite_variance_whose_share_is_0(momentum):
    calm, wild = [[-1.0], [1.0]], [[-1e30], [1e30]]
    running = pb.Variable([0.0]), pb.Variable([2.0])
    for x in wild, calm:
        nn.batch_norm(x, [1.0], [0.0], running=running, momentum=momentum)
    assert running[1].item() == 2
