"""`top_k`, against Python's own stable sort."""

import math

import numpy as np
import pytest

import pullback as pb


@pytest.mark.parametrize("kernels", ["reference", "tuned"])
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_ties_and_special_values(device, kernels, mode):
    pool = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 2.0]
    x = np.random.default_rng(0).choice(pool, (11, 20)).astype("float32")
    x[:, 0], x[:, 1] = np.nan, 1

    def ranked(line):
        keys = [(1, 0) if math.isnan(value) else (0, value) for value in line]
        return sorted(range(len(line)), key=keys.__getitem__, reverse=mode == "largest")

    order = np.array([ranked(line) for line in x.T]).T
    for k in 0, 1, 4, 11:
        with pb.kernels(kernels if device == "cpu" else "reference"):
            values, indices = pb.top_k(x, k, axis=0, mode=mode)
        np.testing.assert_array_equal(indices.numpy(), order[:k], strict=True)
        np.testing.assert_array_equal(values.numpy(), np.take_along_axis(x, order[:k], 0))


def test_gradients_go_to_what_was_chosen():
    gradient = pb.vmap(pb.grad(lambda x: pb.top_k(x, 2)[0] * [10, 1]))
    x = pb.asarray([[1.0, 3.0, 2.0], [5.0, 5.0, 5.0]])
    assert gradient(x).tolist() == pb.jit(gradient)(x).tolist() == [[0, 10, 1], [10, 1, 0]]


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (4, {}, "top_k: k is 4, but must be from 0 to the size of the axis, 3"),
        (-1, {}, "top_k: k is -1"),
        (1.0, {}, "top_k: k must be an int, not 1.0"),
        (1, {"mode": "max"}, "top_k: mode must be"),
        (1, {"axis": 1}, "top_k: "),
    ],
)
def test_bad_arguments(k, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pb.top_k([1, 2, 3], k, **options)
