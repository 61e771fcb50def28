"""Softmax and the smooth activations: against PyTorch, at 0, and far out."""

import functools
import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn

INF = math.inf
ACTIVATIONS = {
    "sigmoid": (nn.sigmoid, lambda f, x: f.sigmoid(x)),
    "softplus": (nn.softplus, lambda f, x: f.softplus(x)),
    "log_sigmoid": (nn.log_sigmoid, lambda f, x: -f.softplus(-x)),
    "silu": (nn.silu, lambda f, x: f.silu(x)),
    "gelu": (nn.gelu, lambda f, x: f.gelu(x)),
    "gelu_tanh": (lambda x: nn.gelu(x, True), lambda f, x: f.gelu(x, approximate="tanh")),
    "elu": (lambda x: nn.elu(x, 0.5), lambda f, x: f.elu(x, 0.5)),
}


@pytest.fixture(params=["reference", "tuned"])
def kernels(request, device):
    with pb.kernels(request.param):
        yield


def derivatives(f, x, highest):
    for _ in range(highest + 1):
        yield f(x).numpy()
        f = pb.grad(f)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_four_derivatives_against_torch(name):
    torch = pytest.importorskip("torch")
    ours, theirs = ACTIVATIONS[name]
    x = np.array([-6, -1.5, -1e-9, 0, 1e-9, 0.3, 2, 6])
    x = x[x != 0] if name == "elu" else x  # it has a kink there
    leaf = torch.tensor(x, requires_grad=True)
    wanted = theirs(torch.nn.functional, leaf)
    for found in derivatives(ours, x, 4):
        np.testing.assert_allclose(found, wanted.detach(), 1e-9, 1e-11)
        (wanted,) = torch.autograd.grad(wanted.sum(), leaf, create_graph=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_far_out_each_is_a_straight_line(name):
    x = np.array([-INF, -3e38, -1e3, 1e3, 3e38, INF], "float32")
    left, right = {
        "sigmoid": ((0, 0), (1, 0)),
        "log_sigmoid": ((x, 1), (0, 0)),
        "elu": ((-0.5, 0), (x, 1)),
    }.get(name, ((0, 0), (x, 1)))
    lines = [np.where(x < 0, *pair) for pair in zip(left, right, strict=True)]
    found = list(derivatives(ACTIVATIONS[name][0], x, 4))
    np.testing.assert_array_equal(found, [*lines, *np.zeros((3, 6))])
    assert np.isnan(ACTIVATIONS[name][0](math.nan).item())


def test_at_its_kink_elu_takes_every_derivative_from_the_left():
    assert list(derivatives(ACTIVATIONS["elu"][0], 0.0, 3)) == [0, 0.5, 0.5, 0.5]


def test_tails_keep_their_relative_accuracy():
    tiny = math.exp(-40)
    for f, x, wanted in [
        (nn.softplus, -40, tiny),
        (nn.log_sigmoid, 40, -tiny),
        (pb.grad(nn.sigmoid), 40, tiny),
        (pb.grad(pb.grad(nn.softplus)), 40, tiny),
        (nn.gelu, -6, -3 * math.erfc(6 / math.sqrt(2))),
    ]:
        np.testing.assert_allclose(f(float(x)).item(), wanted, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("f", [nn.softmax, nn.log_softmax, *(f for f, _ in ACTIVATIONS.values())])
def test_half_precision_rounds_once(f, dtype):
    x = pb.asarray(np.linspace(-5, 5, 101), dtype)
    assert f(x).dtype == pb.grad(f)(x).dtype == x.dtype
    assert f(x).tolist() == f(x.astype("float32")).astype(dtype).tolist()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_against_torch(name, axis):
    torch = pytest.importorskip("torch")
    x, dy = 5 * np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    leaf = torch.tensor(x, requires_grad=True)
    wanted = getattr(torch, name)(leaf, axis)
    wanted.backward(torch.tensor(dy))
    y, pull = pb.vjp(functools.partial(getattr(nn, name), axis=axis), x)
    found = [y.numpy(), pull(dy)[0].numpy()]
    np.testing.assert_allclose(found, [wanted.detach(), leaf.grad], 1e-10, 1e-13)


def test_masked_entries_leak_nothing(kernels):
    def negative_entropy(x):
        p = nn.softmax(x)
        return pb.where(p > 0, p * nn.log_softmax(x), 0)

    x = pb.asarray([[0, -INF, 1], [-INF] * 3])
    assert nn.softmax(x).numpy()[1].tolist() == [0] * 3
    assert nn.log_softmax(x).numpy()[1].tolist() == [-INF] * 3
    dense = derivatives(negative_entropy, pb.asarray([0.0, 1]), 1)
    for found, (a, b) in zip(derivatives(negative_entropy, x, 1), dense, strict=True):
        np.testing.assert_allclose(found, [[a, 0, b], [0, 0, 0]], 1e-5)
    # Here the gradient that reaches the masked entry is infinite.
    found = pb.grad(lambda x: pb.sqrt(nn.softmax(x)))(pb.asarray([0, -INF, 0]))
    np.testing.assert_allclose(found.numpy(), 0, atol=1e-7)


def test_masked_entries_have_no_curvature():
    for f in nn.softmax, nn.log_softmax:
        found = pb.hessian(lambda x, f=f: f(x)[0])(np.array([0, 1, -INF])).numpy()
        dense = pb.hessian(lambda x, f=f: f(x)[0])(np.array([0.0, 1])).numpy()
        np.testing.assert_allclose(found, np.pad(dense, (0, 1)), 1e-12)


@pytest.mark.parametrize("shape", [(1_000_003,), (200_003, 2)], ids=str)
def test_softmax_of_a_long_line(shape):
    x = np.full(shape, -0.1, "float32")
    x[0] = 0
    weights = np.exp(x.astype("float64"))
    np.testing.assert_allclose(nn.softmax(x, 0).numpy(), weights / weights.sum(0), 2e-6)


def test_bad_arguments():
    with pytest.raises(TypeError, match="gelu: approximate must be True or False, not 'none'"):
        nn.gelu(1.0, "none")
    with pytest.raises(ValueError, match="log_softmax: axis 1 is out of range"):
        nn.log_softmax([1.0], 1)
    with pytest.raises(TypeError, match="softmax: takes real numbers, not complex64"):
        nn.softmax([1j])
