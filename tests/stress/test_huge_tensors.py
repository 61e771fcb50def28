"""Tensors of more than 2³¹ and 2³² elements. Run them one at a time: they take up to 17.3 GB.

Each is the sum of a column and a row, so its values are known without a second copy.
"""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import nn
from pullback_kernels.runtime.cpu import memory

pytestmark = [
    pytest.mark.huge,
    pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True),
]
both_ways = pytest.mark.parametrize("way", ["eager", "jit"])

# Odd, so that no row but the first starts on a vector.
WIDTH = (1 << 15) + 3


class Table:
    def __init__(self, bits, dtype):
        rng, height = np.random.default_rng(0), (1 << bits) // WIDTH + 4
        self.column = rng.integers(0, 100, (height, 1)).astype(dtype)
        self.row = rng.integers(0, 100, WIDTH).astype(dtype)
        self.column[-2], self.row[-5] = 120, 120  # the one maximum lies past the limit
        # The first, those in which an index passes 2³¹ and 2³², and all that follow.
        self.rows = np.unique([0, (1 << 31) // WIDTH, *range(height - 4, height)])
        self.some = self.column[self.rows] + self.row
        self.places = (self.rows[:, None] * WIDTH + [0, 77, WIDTH - 1]).ravel()
        self.at_places = self.some[:, [0, 77, -1]].ravel()

    def whole(self):
        return pb.asarray(self.column) + pb.asarray(self.row)

    def rows_of(self, x):
        """By views, which involve no kernel of ours."""
        return np.array([x.reshape(-1, WIDTH)[int(i)].numpy() for i in self.rows])


@pytest.fixture(autouse=True)
def free_memory():
    yield
    gc.collect()
    memory.release()


def tuned(way, f, *inputs):
    """`f(*inputs)`, after a run which shows that no reference does any work in it."""
    f = pb.jit(f) if way == "jit" else f
    with pb.kernels("tuned"):
        with pb.profile() as profile:
            result = f(*inputs)
        heavy = [row for row in profile.rows() if row.bytes >= 1 << 31 and row.name not in VIEWS]
        assert heavy and all(row.kernel == inputs[0].device.kind for row in heavy), profile
        if way == "eager":
            return result
        del result
        return f(*inputs)  # unobserved, and so replayed


VIEWS = {"broadcast_to", "permute_dims", "reshape", "slice"}
sizes = pytest.mark.parametrize(("bits", "dtype"), [(31, "float32"), (32, "uint8")])


@both_ways
@sizes
def test_elementwise(device, way, bits, dtype):
    table = Table(bits, dtype)
    x = tuned(way, pb.add, pb.asarray(table.column), pb.asarray(table.row))
    assert x.size > 1 << bits
    assert_array_equal(table.rows_of(x), table.some)
    assert_array_equal(table.rows_of(tuned(way, lambda x: x + 3, x)), table.some + 3)
    mirrored = tuned(way, lambda x: x[:, ::-1] + x, x)
    assert_array_equal(table.rows_of(mirrored), table.some[:, ::-1] + table.some)


@both_ways
@pytest.mark.parametrize("bits", [31, 32])
def test_reductions(device, way, bits):
    table = Table(bits, "float32")
    x, column, row = table.whole(), table.column[:, 0].astype("f8"), table.row.astype("f8")
    total, down, across, peak = tuned(way, lambda x: (x.sum(), x.sum(0), x.sum(1), x.max()), x)
    assert_allclose(total.item(), WIDTH * column.sum() + len(column) * row.sum(), rtol=2e-7)
    assert_allclose(down.numpy(), column.sum() + len(column) * row, rtol=2e-7)
    assert_allclose(across.numpy(), WIDTH * column + row.sum(), rtol=2e-7)
    assert peak.item() == 240
    if way == "eager":
        assert x.argmax().item() == x.size - WIDTH - 5


@both_ways
def test_the_gradient_of_a_formula_and_its_sum(device, way):
    table = Table(31, "float32")
    value, dx = tuned(way, pb.value_and_grad(lambda x: pb.square(x).sum()), table.whole())
    column, row = table.column.astype("f8"), table.row.astype("f8")
    squares = WIDTH * (column**2).sum() + len(column) * (row**2).sum()
    assert_allclose(value.item(), squares + 2 * column.sum() * row.sum(), rtol=2e-7)
    assert_array_equal(table.rows_of(dx), 2 * table.some)


@both_ways
@sizes
def test_reading_and_writing_at_indices(device, way, bits, dtype):
    table = Table(bits, dtype)
    x, rows, places = table.whole(), pb.asarray(table.rows), pb.asarray(table.places)
    found = tuned(way, lambda x: (x[rows], x.ravel()[places], x[rows[:, None], [0, 77, -1]]), x)
    for got, wanted in zip(found, (table.some, table.at_places, table.at_places), strict=True):
        assert_array_equal(got.numpy().ravel(), wanted.ravel())

    def written(x, key):
        flat = x.ravel()
        flat[key] = 250
        return flat

    expected = table.some.copy()
    expected[:, [0, 77, -1]] = 250
    assert_array_equal(table.rows_of(tuned(way, lambda x: written(x, places), x)), expected)
    expected = table.some.copy()
    expected[-1, -9::2] = 250
    assert_array_equal(table.rows_of(tuned(way, lambda x: written(x, np.s_[-9::2]), x)), expected)


@both_ways
def test_the_gradient_of_reading_at_indices(device, way):
    table = Table(31, "float32")
    twice = pb.asarray(np.tile(table.places, 2))
    dx = tuned(way, pb.grad(lambda x: x.ravel()[twice] ** 2), table.whole())
    expected = np.zeros_like(table.some)
    expected[:, [0, 77, -1]] = 4 * table.some[:, [0, 77, -1]]
    assert_array_equal(table.rows_of(dx), expected)
    assert dx.sum().item() == expected.sum()


def test_layers(device):
    """Each against itself on the few rows alone."""
    table = Table(31, "float32")
    x, rng = table.whole(), np.random.default_rng(1)
    gain, w = pb.asarray(rng.normal(size=WIDTH), "float32"), pb.asarray(rng.random((WIDTH, 2), "f"))
    for name, layer in {
        "matmul": lambda x: x @ w,
        "matmul by a vector": lambda x: x @ w[:, 0],
        "conv2d": lambda x: nn.conv1d(x[..., None], w[:3, None], stride=1000),
        "max_pool2d": lambda x: nn.max_pool2d(x[:, None, :, None], (1, 2), (1, 1000)),
        "cross_entropy": lambda x: nn.cross_entropy(x, pb.full(len(x), 5), reduction="none"),
        "softmax": nn.softmax,
        "layer_norm": lambda x: nn.layer_norm(x, gain, gain),
    }.items():
        y = tuned("eager", layer, x)
        found = np.array([y[int(i)].numpy() for i in table.rows])
        del y
        with pb.kernels("reference"):
            expected = layer(pb.asarray(table.some)).numpy()
        assert_allclose(found, expected, rtol=2e-5, atol=1e-5, err_msg=name)
