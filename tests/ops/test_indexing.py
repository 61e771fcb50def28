"""Indexing and assignment against NumPy, on random keys."""

import numpy as np
import pytest

import pullback as pb

SHAPE = (3, 4, 2, 5)


def random_key(rng):
    key, axis, length = [], 0, rng.integers(1, 4)
    while axis < len(SHAPE) and rng.random() < 0.85:
        size, kind = SHAPE[axis], rng.integers(7)
        bounds = (None if rng.random() < 0.4 else int(rng.integers(-6, 6)) for _ in range(2))
        if kind == 6 and not any(entry is ... for entry in key):
            key.append(...)
            axis = max(axis, len(SHAPE) - 1)
            key.append(int(rng.integers(SHAPE[-1])))
            break
        mask = np.arange(size) < min(length, size)
        options = [
            int(rng.integers(-size, size)),
            slice(*bounds, int(rng.choice([1, 2, -1, -3]))),
            rng.integers(-size, size, length).tolist(),
            rng.integers(0, size, (2, 1)),
            rng.permutation(mask) if mask.sum() == length else slice(None),
            None,
            slice(None),
        ]
        key.append(options[kind])
        axis += options[kind] is not None
    return tuple(key)


@pytest.mark.parametrize("seed", range(4))
def test_random_keys(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        key, x = random_key(rng), rng.normal(size=SHAPE)
        places = np.arange(x.size).reshape(SHAPE)[key]
        values, weights = rng.normal(size=places.shape), rng.normal(size=SHAPE)

        def assign(t, v, key=key):
            t[key] = v
            return t

        with pb.kernels("reference"):
            read, pull = pb.vjp(lambda t, key=key: t[key], x)
            written, pull_written = pb.vjp(assign, x, values)
            (dx,), (dold, dvalues) = pull(values), pull_written(weights)
        np.testing.assert_array_equal(read.numpy(), x[key], str(key), strict=True)
        np.testing.assert_allclose(
            dx.numpy().ravel(), np.bincount(places.ravel(), values.ravel(), x.size)
        )
        expected = assign(x.copy(), values)
        np.testing.assert_array_equal(written.numpy(), expected, str(key))
        np.testing.assert_array_equal(dold.numpy(), np.where(expected == x, weights, 0))
        np.testing.assert_array_equal(
            dvalues.numpy(), np.where(expected[key] == values, weights[key], 0)
        )


@pytest.mark.parametrize(
    "key", [True, False, (True, 0), [], np.ones((3, 4), bool), (..., np.array(1)), (0, ..., [1, 0])]
)
def test_odd_keys(key):
    x = np.arange(24.0).reshape(3, 4, 2)
    np.testing.assert_array_equal(pb.asarray(x)[key].numpy(), x[key], strict=True)


@pytest.mark.slow
def test_assigning_at_a_tensor_index_is_one_op_over_the_whole(device):
    def write(cache, places, new):
        cache[:, places] = new
        return cache

    cache, places = np.zeros((2, 5, 3), "float32"), np.array([4, 1, -1])
    new = np.arange(18, dtype="float32").reshape(2, 3, 3)
    with pb.kernels("tuned"), pb.profile() as profile:
        found = write(*map(pb.asarray, (cache, places, new)))
    assert [row.name for row in profile.rows()] == ["scatter"]
    np.testing.assert_array_equal(found.numpy(), write(cache, places, new))


def test_a_mask_with_one_value_works_under_vmap():
    def clamp(row):
        row[row < 0] = 0
        return row

    assert pb.vmap(clamp)([[1.0, -1.0], [-2.0, 3.0]]).tolist() == [[1, 0], [0, 3]]
    with pytest.raises(pb.NoValueError, match=r"depends on the data.*pb\.where"):
        pb.vmap(lambda row: row[row < 0])([[1.0, -1.0]])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, r"3 is out of range for axis 0 of \(3, 2\)"),
        ((0, 0, 0), "too many indices"),
        ([0, -4], "index -4 is out of range for an axis of size 3"),
        (1.5, "takes integers"),
        ("a", "takes integers"),
        ([True, False], "mask of shape"),
        (([0, 1], [0, 1, 1]), "do not broadcast"),
        ((..., ...), "ellipsis"),
    ],
)
def test_bad_keys(device, key, message):
    with pytest.raises(IndexError, match=message):
        pb.ones((3, 2))[key].numpy()


@pytest.mark.parametrize("key", [np.s_[::-1], np.arange(301)[::-1]], ids=["slice", "indices"])
def test_jit_assigns_a_tensor_into_itself(device, key):
    def mirrored(x):
        y = x * 2
        y[key] = y
        y[[3, 3]] = x[:2]
        return y + 1

    compiled = pb.jit(mirrored)
    for start in range(3):
        x = np.arange(start, start + 301, dtype="float32")
        expected = 2 * x[::-1] + 1
        expected[3] = x[1] + 1
        np.testing.assert_array_equal(compiled(x).numpy(), expected)
