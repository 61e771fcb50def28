"""The references, values and gradients, against PyTorch in float64."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

torch = pytest.importorskip("torch")
F = torch.nn.functional


def agree(ours, theirs, *shapes, low=-2.0):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(low, 2, shape) for shape in shapes]
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*leaves)
    dy = rng.normal(size=expected.shape)
    with pb.kernels("reference"):
        y, pull = pb.vjp(ours, *arrays)
        found = [y, *pull(dy)]
    wanted = [expected, *torch.autograd.grad(expected, leaves, torch.tensor(dy))]
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), 1e-10, 1e-12, strict=True)


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "sin", "cos", "tanh", "abs", "square", "negative"]
)
def test_unary(name):
    agree(getattr(pb, name), getattr(torch, name), (3, 7))


@pytest.mark.parametrize("name", ["log", "log1p", "sqrt"])
def test_unary_on_positive_numbers(name):
    agree(getattr(pb, name), getattr(torch, name), (3, 7), low=0.1)


@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "divide", "pow", "maximum", "minimum"]
)
def test_binary(name):
    agree(getattr(pb, name), getattr(torch, name), (2, 1, 5), (3, 1), low=0.1)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "leaky_relu"])
def test_activations(name):
    agree(getattr(nn, name), getattr(F, name), (3, 7))


@pytest.mark.parametrize(
    ("ours", "theirs"), [("sum",) * 2, ("mean",) * 2, ("max", "amax"), ("min", "amin")]
)
@pytest.mark.parametrize("axis", [0, -1, (0, 2)])
def test_reductions(ours, theirs, axis):
    agree(lambda x: getattr(pb, ours)(x, axis), lambda x: getattr(x, theirs)(axis), (3, 4, 5))


def test_running_sums_and_products():
    agree(lambda x: pb.prod(x, 1), lambda x: x.prod(1), (3, 6))
    agree(lambda x: pb.cumulative_prod(x, axis=1), lambda x: x.cumprod(1), (3, 6))
    agree(lambda x: pb.cumulative_sum(x, axis=0), lambda x: x.cumsum(0), (3, 6))


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4, 5)],
        [(4,), (4,)],
        [(2, 3, 4), (4,)],
        [(4,), (2, 4, 5)],
        [(2, 1, 3, 4), (5, 4, 2)],
    ],
)
def test_matmul(shapes):
    agree(pb.matmul, torch.matmul, *shapes)


def test_linear():
    agree(nn.linear, lambda x, w, b: x @ w + b, (2, 3, 4), (4, 5), (5,))


@pytest.mark.parametrize("seed", range(25))
def test_conv2d(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (tuple(rng.integers(1, 4, 2).tolist()) for _ in range(3))
    (top, bottom), (left, right) = padding = rng.integers(0, 4, (2, 2)).tolist()
    groups, inputs, outputs = rng.integers(1, 4, 3).tolist()

    def theirs(x, w, b):
        x = F.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
        return F.conv2d(x, w.permute(3, 2, 0, 1), b, stride, 0, dilation, groups).permute(
            0, 2, 3, 1
        )

    shapes = (2, 8, 9, groups * inputs), (*size, inputs, groups * outputs), (groups * outputs,)
    agree(lambda *args: nn.conv2d(*args, stride, padding, dilation, groups), theirs, *shapes)


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), ((2, 3), 1, (1, 0))])
def test_max_pool2d(size, stride, padding):
    def theirs(x, **options):
        return F.max_pool2d(x.permute(0, 3, 1, 2), size, stride, padding, **options)

    ours = lambda x: nn.max_pool2d(x, size, stride, padding)  # noqa: E731
    agree(ours, lambda x: theirs(x).permute(0, 2, 3, 1), (2, 7, 6, 3))
    x = np.random.default_rng(1).integers(0, 3, (2, 7, 6, 3)).astype(float)  # many ties
    pixels = theirs(torch.tensor(x), return_indices=True)[1].permute(0, 2, 3, 1).numpy()
    argmax = nn.max_pool2d_with_argmax(x, size, stride, padding)[1]
    np.testing.assert_array_equal(argmax, pixels * 3 + np.arange(3))


def test_cross_entropy():
    labels = np.array([[0, 4, 2], [1, 1, 3]])
    flat = torch.tensor(labels.ravel())
    agree(
        lambda x: nn.cross_entropy(x, labels),
        lambda x: F.cross_entropy(x.reshape(6, 5), flat),
        (2, 3, 5),
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adam", {}), ("Adam", {"betas": (0.0, 0.5)})],
)
def test_optimizers(name, options):
    start, *gradients = np.random.default_rng(0).normal(size=(101, 7))
    variable, leaf = pb.Variable(start), torch.tensor(start, requires_grad=True)
    ours, theirs = (
        getattr(optim, name)(0.05, **options),
        getattr(torch.optim, name)([leaf], 0.05, **options),
    )
    for gradient in gradients:
        ours.apply_gradients([(gradient, variable)])
        leaf.grad = torch.tensor(gradient)
        theirs.step()
    np.testing.assert_allclose(variable.numpy(), leaf.detach().numpy(), 1e-10)
