"""The losses: against PyTorch, and on what they must ignore or refuse."""

import functools
import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn

every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
PAIRED = ["binary_cross_entropy", "mse_loss", "l1_loss", "huber_loss", "kl_div"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["reference", "tuned"])
def kernels(request, device):
    with pb.kernels(request.param):
        yield


def agree(torch, ours, theirs, *arrays):
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*leaves)
    dy = np.random.default_rng(1).normal(size=expected.shape)
    y, pull = pb.vjp(ours, *arrays)
    wanted = expected, *torch.autograd.grad(expected, leaves, torch.tensor(dy))
    for a, b in zip((y, *pull(dy)), wanted, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), 1e-10, 1e-12, strict=True)


@every_reduction
@pytest.mark.parametrize("smoothing", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("ignored", [-100, 2])
def test_cross_entropy_against_torch(torch, ignored, smoothing, reduction):
    logits, labels = np.random.default_rng(0).normal(size=(5, 4)), [0, ignored, 3, ignored, 1]
    options = {"ignore_index": ignored, "label_smoothing": smoothing, "reduction": reduction}
    for given in smoothing, pb.asarray(smoothing):
        agree(
            torch,
            functools.partial(
                nn.cross_entropy, labels=labels, **options | {"label_smoothing": given}
            ),
            lambda x: torch.nn.functional.cross_entropy(x, torch.tensor(labels), **options),
            logits,
        )


@every_reduction
@pytest.mark.parametrize(
    ("name", "peer", "options"),
    [
        ("binary_cross_entropy", "binary_cross_entropy_with_logits", {}),
        ("mse_loss", "mse_loss", {}),
        ("l1_loss", "l1_loss", {}),
        ("huber_loss", "huber_loss", {"delta": 0.7}),
    ],
)
def test_elementwise_losses_against_torch(torch, name, peer, options, reduction):
    rng = np.random.default_rng(0)
    ours, theirs = (
        functools.partial(f, reduction=reduction, **options)
        for f in (getattr(nn, name), getattr(torch.nn.functional, peer))
    )
    agree(torch, ours, theirs, 2 * rng.normal(size=(4, 5)), rng.random((4, 5)))


def test_kl_div_is_the_mean_over_examples(torch):
    q, p = np.random.default_rng(0).dirichlet(np.ones(5), (2, 4))
    theirs = functools.partial(torch.nn.functional.kl_div, reduction="batchmean")
    agree(torch, nn.kl_div, theirs, np.log(q), p)


def test_kl_div_of_masked_distributions():
    def divergence(a, b):
        return nn.kl_div(nn.log_softmax(a), nn.softmax(b))

    both = pb.value_and_grad(divergence, (0, 1))
    value, gradients = both([0, 1, -math.inf], [2, 0, -math.inf])
    wanted, dense = both([0.0, 1], [2.0, 0])
    assert value.item() == wanted.item()
    assert [g.tolist() for g in gradients] == [[*g.tolist(), 0] for g in dense]


@pytest.mark.parametrize("smoothing", [0.0, 0.5])
def test_ignored_rows_leak_nothing(kernels, smoothing):
    def loss(logits, labels):
        return nn.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=smoothing)

    logits = pb.asarray([[0, 0], [math.nan, math.inf]])
    value, gradient = pb.value_and_grad(loss)(logits, [1, -1])
    slope = (1 - smoothing) / 2
    assert value.item() == pytest.approx(math.log(2))
    assert gradient.tolist() == [[slope, -slope], [0, 0]]
    value, gradient = pb.value_and_grad(loss)(logits, [-1, -1])
    assert (value.item(), gradient.tolist()) == (0, [[0, 0], [0, 0]])
    with pytest.raises(IndexError, match="cross_entropy: label -2 is out of range"):
        loss(logits, [-2, -1]).item()


def test_ignored_rows_leak_nothing_to_second_order():
    logits = np.array([[0, 0], [math.nan, 0]])
    found = pb.hessian(lambda x: nn.cross_entropy(x, [1, -1], ignore_index=-1))(logits).numpy()
    wanted = np.pad([[0.25, -0.25], [-0.25, 0.25]], (0, 2))
    np.testing.assert_array_equal(found.reshape(4, 4), wanted)


def test_binary_cross_entropy_at_zero_and_far_out():
    def loss(x):
        return nn.binary_cross_entropy(x, [0, 1, 0, 1, 1], reduction="none")

    x, tiny = pb.asarray([-math.inf, -1e30, 0, 40, math.inf]), math.exp(-40)
    for f, wanted in [
        (loss, [0, 1e30, math.log(2), tiny, 0]),
        (pb.grad(loss), [0, -1, 0.5, -tiny, 0]),
        (pb.grad(pb.grad(loss)), [0, 0, 0.25, tiny, 0]),
    ]:
        np.testing.assert_allclose(f(x).numpy(), wanted, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_computes_in_float32(dtype):
    errors = pb.asarray([512.0, *[0] * 7], dtype)  # its square is too large for float16
    loss = nn.mse_loss(errors, 0 * errors)
    assert (loss.dtype, loss.item()) == (errors.dtype, 2**15)
    loss = nn.cross_entropy(pb.zeros(70_000, dtype=dtype), 0)
    assert loss.item() == pb.asarray(math.log(70_000), dtype).item()


@pytest.mark.parametrize("name", PAIRED)
def test_shapes_that_only_broadcast_are_refused(name):
    with pytest.raises(ValueError, match=rf"^{name}: .* shape \(3, 1\), but the target \(3,\)"):
        getattr(nn, name)(pb.ones((3, 1)), pb.ones(3))
    with pytest.raises(ValueError, match=f"^{name}: reduction must be .*, not 'average'"):
        getattr(nn, name)(pb.ones(3), pb.ones(3), reduction="average")


def test_bad_arguments_of_cross_entropy():
    for error, message, labels, options in [
        (ValueError, "label_smoothing must be from 0 to 1", [0], {"label_smoothing": 1.5}),
        (TypeError, "ignore_index must be an integer", [0], {"ignore_index": 0.5}),
        (TypeError, "the labels must be integers", [True], {"ignore_index": 0}),
    ]:
        with pytest.raises(error, match=f"^cross_entropy: {message}"):
            nn.cross_entropy([[0.0, 0.0]], labels, **options)
