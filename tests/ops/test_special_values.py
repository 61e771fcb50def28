"""Subnormal numbers, signed zeros and NaNs of both signs are the same on every device."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

TINY = np.float32([1e-40, 0, -2e-40, 3e-40, -0.0])
SUBNORMAL = {
    "comparison": lambda xp, x: x > 0,
    "truth": lambda xp, x: x.astype(bool),
    "any": lambda xp, x: xp.any(x[:2]),
    "product": lambda xp, x: x * np.float32(1e30),
    "underflow": lambda xp, x: (x * np.float32(1e20)) * np.float32(1e-20),
    "widening": lambda xp, x: x.astype("float64"),
    "sign": lambda xp, x: xp.sign(x),
    "sum": lambda xp, x: x.sum(),
    "max": lambda xp, x: x.max(),
    "argmax": lambda xp, x: x.argmax(),
    "argmin": lambda xp, x: x.argmin(),
    "cumsum": lambda xp, x: x.cumsum(),
    "cumprod": lambda xp, x: xp.concat([x[:1], x[:1] * 0 + np.float32(1e30)]).cumprod(),
    "prod": lambda xp, x: xp.concat([x[:1], x[:1] * 0 + np.float32(1e30)]).prod(),
    "sort": lambda xp, x: xp.sort(xp.stack([x, -x])),
    "searchsorted": lambda xp, x: xp.searchsorted(xp.sort(x), x),
    "nonzero": lambda xp, x: xp.nonzero(x)[0],
}


@pytest.mark.parametrize("name", SUBNORMAL)
def test_subnormal_numbers_are_kept(device, name):
    found = SUBNORMAL[name](pb, pb.asarray(TINY)).numpy()
    np.testing.assert_array_equal(found, SUBNORMAL[name](np, TINY))


def test_a_subnormal_number_has_a_gradient(device):
    assert pb.grad(lambda x: nn.relu(x).sum())(pb.asarray(TINY)).tolist() == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_a_negative_zero_keeps_its_sign(device, dtype):
    zero = pb.asarray(-0.0, dtype)
    written = pb.ones(2, dtype)
    written[0] = -0.0
    padded = pb.pad(pb.ones(1, dtype), 1, constant_values=-0.0)
    for x in zero, pb.full((2, 3), -0.0, dtype=dtype), written[0], padded[::2]:
        assert np.signbit(x.numpy().astype("complex64").real).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("rows", [(), (2,)], ids=str)
def test_a_nan_of_either_sign_sorts_last(device, dtype, rows):
    host = np.broadcast_to([1, -np.nan, -np.inf, np.nan, 0, -0.0, np.inf], (*rows, 7))
    x = pb.asarray(host, dtype)

    def first_row(y):
        return y.reshape(-1, y.shape[-1])[0].tolist()

    assert first_row(pb.argsort(x)) == [2, 4, 5, 0, 6, 1, 3]
    assert first_row(pb.argsort(x, descending=True)) == [1, 3, 6, 0, 4, 5, 2]
    assert first_row(pb.top_k(x, 3)[1]) == [1, 3, 6]
    np.testing.assert_array_equal(pb.sort(x).numpy().astype("f8"), np.sort(host))
    assert pb.argmax(x).item() == pb.argmin(x).item() == 1
    assert pb.isin(pb.asarray([1, 2, -np.inf, 0], dtype), x).tolist() == [True, False, True, True]
