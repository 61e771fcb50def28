"""Contractions, padding and logsumexp, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback.core import settings

INF = float("inf")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB,c", [(2, 3), (2,)]),
        ("ii", [(3, 3)]),
        ("iji,jjj->ji", [(2, 3, 2), (3, 3, 3)]),
        ("bqhd, bkhd -> bhqk", [(2, 3, 2, 4), (2, 1, 2, 4)]),
        ("...ij,...jk", [(2, 1, 2, 3), (3, 3, 2)]),
        ("i...j,j...->...i", [(2, 3, 4), (4,)]),
        ("ij,ij->i", [(2, 3), (2, 3)]),
        ("ij,jk->ik", [(2, 1), (3, 2)]),
        ("ab,c,cd,db,->a", [(2, 3), (4,), (4, 2), (2, 3), ()]),
        ("ia,ib,ic->abc", [(3, 2), (3, 2), (3, 2)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(subscripts, shapes):
    xs = normal(*shapes)
    expected = np.einsum(subscripts, *xs)
    assert_allclose(pb.einsum(subscripts, *xs).numpy(), expected, atol=1e-12, strict=True)
    # It is linear in each operand.
    gradients = pb.vjp(lambda *xs: pb.einsum(subscripts, *xs), *xs)[1](expected)
    for x, gradient in zip(xs, gradients, strict=True):
        assert np.vdot(x, gradient.numpy()) == pytest.approx(np.vdot(expected, expected))


def test_einsum_with_numbered_axes(device):
    a, b = np.arange(24, dtype="int32").reshape(2, 3, 4), np.arange(4, dtype="int32")
    for args in (a, [..., 1, 0], b, [0]), (a, [2, 1, 0], b, [0], [0, 2]):
        assert_array_equal(pb.einsum(*args).numpy(), np.einsum(*args), strict=True)


def test_einsum_multiplies_a_chain_from_the_vector():
    shapes = []

    def note(call, run):
        if call.op.name == "matmul":
            shapes.append(call.plan.outputs.shape)
        return run()

    with settings.observing(note):
        pb.einsum("ab,bc,cd,d", *normal((9, 9), (9, 9), (9, 9), (9,)))
    assert shapes == [(9, 1)] * 3


@pytest.mark.parametrize(
    "subscripts", ["i,jk", "ij", "ii,kl", "ij,jk", "ij,kl->m", "ij,kl->ii", "...,kl->", "i1,kl"]
)
def test_bad_subscripts(subscripts):
    with pytest.raises(ValueError, match=r"^einsum: "):
        pb.einsum(subscripts, *normal((2, 3), (2, 3)))


def test_einsum_refuses_booleans():
    with pytest.raises(pb.DtypeError, match=r"^einsum: "):
        pb.einsum("i,i", [True], [True])


def test_tensordot_and_vecdot(device):
    a, b = normal((2, 3, 3), (3, 3, 2))
    for axes in 0, 1, 2, ([0, -1], [2, 0]), (1, 0):
        assert_allclose(pb.tensordot(a, b, axes=axes).numpy(), np.tensordot(a, b, axes))
    a, b = a + 1j, b[0, :, :1] * 1j
    assert_allclose(pb.vecdot(a, b, axis=-2).numpy(), np.vecdot(a, b, axis=-2))
    with pytest.raises(pb.ShapeError, match=r"^vecdot: "):
        pb.vecdot(a, b)
    with pytest.raises(pb.ShapeError, match=r"^tensordot: "):
        pb.tensordot(a, b, axes=(0, 0))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("width", [0, 1, (2, 0), [(1, 2), (0, 3), (9, 14)], {-1: (1, 2), 0: 1}])
def test_pad(mode, width, device):
    x = np.arange(6, dtype="int8").reshape(2, 1, 3)
    expected = np.pad(x, width, mode)
    assert_array_equal(pb.pad(x, width, mode).numpy(), expected, strict=True)
    copies = np.bincount(np.pad(x + 1, width, mode).ravel())[1:]
    assert_array_equal(pb.grad(lambda x: pb.pad(x, width, mode))(x * 1.0).numpy().ravel(), copies)


def test_pad_with_values():
    x = np.ones((1, 2))
    for values in 7, (7, 8), ((1, 2), (3, 4)):
        found, expected = (xp.pad(x, 1, constant_values=values) for xp in (pb, np))
        assert_array_equal(found.numpy(), expected)
    assert pb.grad(lambda value: pb.pad(x, 1, constant_values=value))(0.0).item() == 10


@pytest.mark.parametrize(
    ("width", "options", "error"),
    [
        (-1, {}, pb.ShapeError),
        (1.5, {}, TypeError),
        ((1, 2, 3), {}, pb.ShapeError),
        (1, {"mode": "mean"}, ValueError),
        (1, {"mode": "wrap"}, pb.ShapeError),
        (1, {"mode": "edge", "constant_values": 1}, ValueError),
        (1, {"constant_values": (1, 2, 3)}, pb.ShapeError),
    ],
)
def test_bad_padding(width, options, error):
    with pytest.raises(error, match=r"^pad: "):
        pb.pad(np.ones((2, 0)), width, **options)


def test_logsumexp():
    special = pytest.importorskip("scipy.special")
    (x,) = normal((2, 3, 4))
    for axis in None, 1, (0, -1):
        found = pb.logsumexp(500 * x, axis, keepdims=axis == 1)
        assert_allclose(found.numpy(), special.logsumexp(500 * x, axis, keepdims=axis == 1))
    pb.check_gradients(pb.logsumexp, x[0, 0], order=3)


def test_logsumexp_at_the_extremes(device):
    x = pb.asarray([[-INF, -INF], [-INF, 3.0], [INF, 200.0], [INF, INF], [1e30, 1e30], [np.nan, 1]])
    assert_array_equal(pb.logsumexp(x, 1).numpy(), np.float32([-INF, 3, INF, INF, 1e30, np.nan]))
    slopes = pb.grad(lambda x: pb.logsumexp(x, 1))(x[:-1]).tolist()
    assert slopes == [[0, 0], [0, 1], [1, 0], [0.5, 0.5], [0.5, 0.5]]
    assert pb.logsumexp(pb.ones((2, 0)), 1).tolist() == [-INF, -INF]
    assert pb.logsumexp(pb.zeros(100_000, "float16")).item() == pytest.approx(11.51, abs=0.01)
