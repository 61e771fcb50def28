"""Average pooling, and depthwise, 1-D and transposed convolutions, against PyTorch's."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.errors import ShapeError


@pytest.fixture(autouse=True)
def _tuned(device):
    with pb.kernels("tuned"):
        yield


@pytest.fixture
def functional():
    return pytest.importorskip("torch").nn.functional


def assert_agree(ours, theirs, *shapes):
    """In values and gradients. `theirs` gets and gives images with the channels second."""
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in shapes]
    x, *rest = leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(x.movedim(-1, 1), *rest).movedim(1, -1)
    seed = rng.normal(size=expected.shape)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(seed))
    y, pull = pb.vjp(ours, *map(pb.asarray, arrays))
    for found, wanted in zip((y, *pull(seed)), (expected, *gradients), strict=True):
        np.testing.assert_allclose(
            found.numpy(), wanted.detach().numpy(), rtol=1e-11, atol=1e-11, strict=True
        )


def outputs_first(w):
    return w.movedim((-1, -2), (0, 1))


def inputs_first(w, groups):
    """The layout of PyTorch's transposed filters: all inputs, the outputs of a group, the taps."""
    return outputs_first(w).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("window", [(2, None, 0), ((3, 4), (2, 1), (1, 2)), ((7, 9), 1, 0)])
def test_average_pool(functional, window, counted):
    assert_agree(
        lambda x: nn.avg_pool2d(x, *window, count_include_pad=counted),
        lambda x: functional.avg_pool2d(x, *window, count_include_pad=counted),
        (2, 7, 9, 10),
    )


def test_average_pool_leaves_padding_out_and_lets_nan_through():
    assert (nn.avg_pool2d(pb.ones((1, 5, 5, 1)), 4, 2, "same").numpy() == 1).all()
    found = nn.avg_pool2d(np.reshape([1, np.nan, 2, 4], (1, 1, 4, 1)), (1, 2))
    np.testing.assert_array_equal(found.numpy().ravel(), [np.nan, 3])
    with pytest.raises(ShapeError, match=r"avg_pool2d: .* only padding"):
        nn.avg_pool2d(pb.ones((1, 3, 3, 1)), 2, padding=2)


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((3, 19, 33, 21), (3, 3), (1, 1, 1)),
        ((2, 9, 20, 16), (5, 2), ((2, 3), (2, 3), (1, 2))),
        ((1, 2, 3, 3), (7, 7), (1, 3, 1)),
    ],
)
def test_depthwise(functional, shape, size, options):
    channels = shape[3]
    assert_agree(
        lambda x, w, b: nn.conv2d(x, w, b, *options, channels),
        lambda x, w, b: functional.conv2d(x, outputs_first(w), b, *options, channels),
        *(shape, (*size, 1, channels), (channels,)),
    )


@pytest.mark.parametrize(
    ("stride", "padding", "pads", "dilation", "groups"),
    [(1, 0, (0, 0), 1, 1), (1, (4, 0), (4, 0), 2, 2), (2, "same", (0, 1), 1, 6)],
)
def test_conv1d(functional, stride, padding, pads, dilation, groups):
    assert_agree(
        lambda x, w, b: nn.conv1d(x, w, b, stride, padding, dilation, groups),
        lambda x, w, b: functional.conv1d(
            functional.pad(x, pads), outputs_first(w), b, stride, 0, dilation, groups
        ),
        *((2, 10, 6), (3, 6 // groups, 6), (6,)),
    )


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    ("stride", "padding", "extra", "dilation", "groups"),
    [(1, 0, 0, 1, 1), (2, 1, 1, 1, 2), (4, 2, 3, 2, 1)],
)
def test_transposed(functional, rank, stride, padding, extra, dilation, groups):
    ours, theirs = (getattr(module, f"conv_transpose{rank}d") for module in (nn, functional))
    assert_agree(
        lambda x, w, b: ours(x, w, b, stride, padding, dilation, groups, output_padding=extra),
        lambda x, w, b: theirs(
            x, inputs_first(w, groups), b, stride, padding, extra, groups, dilation
        ),
        *((2, *(4, 5)[-rank:], 4), (*(2, 3)[-rank:], 4 // groups, 6), (6,)),
    )


def test_transposed_with_same_padding_multiplies_the_size_by_the_stride(functional):
    assert_agree(
        lambda x, w: nn.conv_transpose2d(x, w, stride=2, padding="same"),
        lambda x, w: functional.conv_transpose2d(x, inputs_first(w, 1), stride=2)[..., :6, 1:-1],
        *((1, 3, 5, 2), (3, 4, 2, 3)),
    )


def test_bad_arguments():
    x, w = np.ones((1, 4, 2)), np.ones((3, 2, 5))
    for function, message, args, options in [
        (nn.conv1d, "x must be NWC", (x[0], w), {}),
        (nn.conv1d, r"x has 1 channels \(shape \(1, 4, 1\)", (x[..., :1], w), {}),
        (nn.conv1d, "a filter that spans 5", (x, w), {"dilation": 2}),
        (nn.conv1d, "the stride must be an int", (x, w), {"stride": (1, 2)}),
        (nn.conv1d, "padding must be", (x, w), {"padding": -1}),
        (nn.conv_transpose1d, "b has shape", (x, w, np.ones(2)), {}),
        (nn.conv_transpose1d, ".* leaves no output", (x, w), {"padding": 3}),
        (nn.conv_transpose2d, "the output_padding", (x[None], w[None]), {"output_padding": 1}),
    ]:
        with pytest.raises(ShapeError, match=f"^{function.__name__}: {message}"):
            function(*args, **options)
