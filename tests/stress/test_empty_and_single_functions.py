"""The public functions on axes of length 0 and 1: the values of NumPy, and of PyTorch for `nn`."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import nn

SHAPES = [(0,), (1,), (0, 0), (0, 3), (3, 0), (1, 1), (1, 3), (3, 1), (2, 0, 1), (0, 2, 2)]

ALONG_AN_AXIS = (
    "all any argmax argmin argsort count_nonzero cumulative_prod cumulative_sum diff expand_dims "
    "flip max mean min prod sort squeeze std sum unstack var linalg.vector_norm "
    "fft.fft fft.hfft fft.ifft fft.ihfft fft.irfft fft.rfft"
)
OF_ONE_TENSOR = (
    "matrix_transpose nonzero unique_all unique_counts fft.fftn fft.fftshift fft.rfftn "
    "linalg.det linalg.diagonal linalg.inv linalg.matrix_norm linalg.pinv linalg.slogdet "
    "linalg.svdvals linalg.trace"
)
# Each takes the library and one tensor.
CASES = {
    "assign": lambda xp, x: assigned(x + 0, np.s_[..., [0] * x.shape[-1]], x[..., ::-1]),
    "assign by a mask": lambda xp, x: assigned(x + 0, x > 1, 2 * x[x > 1]),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (0, *x.shape)),
    "clip": lambda xp, x: xp.clip(x, 1, x / 2 + 1),
    "concat": lambda xp, x: xp.concat([x, x[..., :0], x], axis=-1),
    "cumulative_sum from 0": lambda xp, x: xp.cumulative_sum(x, axis=0, include_initial=True),
    "dot": lambda xp, x: x.dot(x.T),
    "einsum": lambda xp, x: xp.einsum("...i,...j->...ij", x, x),
    "einsum to a number": lambda xp, x: xp.einsum("ij,kj->", x, x),
    "eye": lambda xp, x: xp.eye(x.shape[0], x.shape[-1], k=1),
    "index": lambda xp, x: x[..., np.zeros((0, 1), int)],
    "isin": lambda xp, x: xp.isin(x, x[:1]),
    "linspace": lambda xp, x: xp.linspace(x, 2 * x, len(x)),
    "matmul": lambda xp, x: x @ (x.mT if x.ndim > 1 else x),
    "matrix_power": lambda xp, x: xp.linalg.matrix_power(x, -2),
    "meshgrid": lambda xp, x: xp.meshgrid(x.ravel(), x.ravel()[:1]),
    "outer": lambda xp, x: xp.linalg.outer(x, x),
    "pad": lambda xp, x: xp.pad(x, (1, 2)),
    "pad by reflection": lambda xp, x: xp.pad(x, (1, 2), "reflect"),
    "repeat": lambda xp, x: xp.repeat(x, [2] * len(x), axis=0),
    "reshape": lambda xp, x: xp.reshape(x, (-1, len(x))),
    "roll": lambda xp, x: xp.roll(x, 4, axis=-1),
    "searchsorted": lambda xp, x: xp.searchsorted(xp.sort(x.ravel()), x),
    "solve": lambda xp, x: xp.linalg.solve(x, 2 * x),
    "stack": lambda xp, x: xp.stack([x, x], axis=-1),
    "take": lambda xp, x: xp.take(x, np.arange(len(x))[::-1], axis=0),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argsort(x), axis=-1),
    "tensordot": lambda xp, x: xp.tensordot(x, x.T, 1),
    "tile": lambda xp, x: xp.tile(x, (2, 0, 2)),
    "tril": lambda xp, x: xp.tril(x[None]),
    "variance of a sample": lambda xp, x: xp.var(x, axis=0, correction=1),
    "vecdot": lambda xp, x: xp.vecdot(x, x),
    "cholesky": lambda xp, x: xp.linalg.cholesky(x @ x.mT + np.eye(x.shape[-2])),
    "eigh": lambda xp, x: [abs(y) for y in xp.linalg.eigh(x @ x.mT + np.diag(range(x.shape[-2])))],
    "eigvals": lambda xp, x: xp.linalg.eigvals(x),
    # The signs, and the vectors that complete a basis, are a matter of convention.
    "qr": lambda xp, x: [y.mT @ y for y in xp.linalg.qr(x, mode="complete")],
    "svd": lambda xp, x: [y @ y.mT for y in xp.linalg.svd(x)[::2]],
}


def assigned(x, key, values):
    x[key] = values
    return x


def named(path, **options):
    def call(xp, x):
        for name in path.split("."):
            xp = getattr(xp, name)
        return xp(x, **options)

    return call


CASES |= {name: named(name) for name in OF_ONE_TENSOR.split()}
CASES |= {
    f"{name} along {axis}": named(name, axis=axis)
    for name, axis in itertools.product(ALONG_AN_AXIS.split(), (0, -1))
}


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def values(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2, shape)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_against_numpy(device, case):
    compared = 0
    for x in (values(*shape) for shape in SHAPES):
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = leaves(case(np, x))
        except (ValueError, IndexError):
            with pytest.raises((ValueError, IndexError), match=r"^\w+: "), pb.kernels("reference"):
                case(pb, pb.asarray(x))
            continue
        with pb.kernels("reference"):
            found = [y.numpy() for y in leaves(case(pb, pb.asarray(x)))]
        assert [y.shape for y in found] == [np.shape(y) for y in expected], x.shape
        for got, wanted in zip(found, expected, strict=True):
            assert_allclose(got, wanted, atol=1e-12, err_msg=str(x.shape))
        compared += 1
    assert compared


def layers(torch):
    """By name: the shapes of the inputs in letters, our function, and PyTorch's."""
    f = torch.nn.functional

    def on_images(layer):
        return lambda x, *rest: layer(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)

    def attention(*inputs):
        return f.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)

    def conv2d(x, w, b):  # PyTorch's own gives no output channels if there are no input channels
        patches = f.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)
        return torch.einsum("nhwikl,klio->nhwo", patches, w) + b

    def batch_norm(x, gain, bias):
        return f.batch_norm(x, None, None, gain, bias, training=True)

    def lstm(x, wi, wh, b):
        zeros = [x.new_zeros(1, x.shape[1], len(wh))] * 2
        return torch.lstm(x, zeros, [wi.T, wh.T, b, 0 * b], True, 1, 0, True, False, False)[0]

    def labels(x):
        return np.arange(len(x)) % max(x.shape[1], 1)

    return {
        "attention": ("bqhd bkhd bkhe", nn.attention, attention),
        "avg_pool2d": (
            "nhwc",
            lambda x: nn.avg_pool2d(x, 3, 2, 1, count_include_pad=True),
            on_images(lambda x: f.avg_pool2d(x, 3, 2, 1)),
        ),
        "batch_norm": ("nc c c", nn.batch_norm, batch_norm),
        "conv2d": (
            "nhwi 33io o",
            lambda x, w, b: nn.conv2d(x, w, b, padding=1),
            conv2d,
        ),
        "cross_entropy": (
            "nc",
            lambda x: nn.cross_entropy(x, labels(x)),
            lambda x: f.cross_entropy(x, torch.tensor(labels(x))),
        ),
        "embedding": (
            "nc",
            lambda x: nn.embedding(x, np.arange(len(x))),
            lambda x: f.embedding(torch.arange(len(x)), x),
        ),
        "layer_norm": ("nc c c", nn.layer_norm, lambda x, *p: f.layer_norm(x, x.shape[1:], *p)),
        "linear": ("ni io o", nn.linear, lambda x, w, b: f.linear(x, w.T, b)),
        "log_softmax": ("nc", nn.log_softmax, lambda x: f.log_softmax(x, -1)),
        "logsumexp": ("nc", lambda x: pb.logsumexp(x, -1), lambda x: x.logsumexp(-1)),
        "lstm": ("tbi i8 28 8", lambda *xs: nn.lstm(*xs)[0], lstm),
        "max_pool2d": (
            "nhwc",
            lambda x: nn.max_pool2d(x, 3, 2, 1),
            on_images(lambda x: f.max_pool2d(x, 3, 2, 1)),
        ),
        "mse_loss": ("nc nc", nn.mse_loss, f.mse_loss),
        "softmax": ("nc", nn.softmax, lambda x: f.softmax(x, -1)),
    }


def cut_inputs(pattern):
    """With each letter in turn at 0 and at 1, and the others at 3."""
    for letter, size in itertools.product(sorted(set(filter(str.isalpha, pattern))), (0, 1)):
        sizes = {letter: size, "2": 2, "8": 8}
        shapes = [[sizes.get(c, 3) for c in word] for word in pattern.split()]
        yield [values(*shape) - i / 2 for i, shape in enumerate(shapes)]


@pytest.mark.slow
def test_layers_and_their_gradients_against_torch():
    torch = pytest.importorskip("torch")
    for name, (pattern, ours, theirs) in layers(torch).items():
        compared = 0
        for arrays in cut_inputs(pattern):
            what = f"{name} of {[x.shape for x in arrays]}"
            inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
            try:
                expected = theirs(*inputs)
            except (RuntimeError, ValueError, IndexError):
                try:  # we may take more than it does
                    pb.vjp(ours, *arrays)
                except pb.ShapeError as error:
                    assert str(error).startswith(f"{name}: "), what
                continue
            dy, (y, pull) = values(*expected.shape), pb.vjp(ours, *arrays)
            slopes = torch.autograd.grad(expected, inputs, torch.tensor(dy), materialize_grads=True)
            for got, wanted in zip((y, *pull(dy)), (expected, *slopes), strict=True):
                assert_allclose(got.numpy(), wanted.detach(), atol=1e-9, err_msg=what, strict=True)
            compared += 1
        assert compared, name
