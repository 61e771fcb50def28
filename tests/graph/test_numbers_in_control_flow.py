"""Python numbers in the state of a loop, or from a branch, against plain Python in float64."""

import numpy as np
import pytest

import pullback as pb

DATA = np.array([0.3, -0.7, 1.1])


@pytest.fixture(params=[lambda f: f, pb.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


def assert_double(found, expected):
    np.testing.assert_allclose(found.numpy(), np.asarray(expected), 1e-14, strict=True)


@pytest.mark.parametrize("start", [0.1, 0, [0.1, 0.2], 0.1j])
def test_a_carry_takes_the_dtype_that_the_body_gives(wrap, start):
    def over_an_array(theta):
        return pb.scan(lambda s, x: (s + theta * x, None), start, DATA)[0]

    def over_indices(theta):
        return pb.scan(lambda s, i: (s + theta * pb.asarray(DATA)[i], None), start, pb.arange(3))[0]

    for f in over_an_array, over_indices:
        assert_double(wrap(f)(np.array(2.0)), np.add(start, 2 * DATA.sum()))
    if isinstance(start, float):
        assert_double(wrap(pb.grad(over_indices))(np.array(2.0)), DATA.sum())


@pytest.mark.parametrize("max_steps", [None, 5])
def test_a_number_that_only_meets_doubles_is_one(wrap, max_steps):
    def discounted(x, start):
        def step(s):
            i, total, weight = s
            return i + 1, total + weight * x[i], weight * 0.9

        return pb.while_loop(lambda s: s[0] < 3, step, (0, start, 0.7), max_steps=max_steps)[1]

    x, expected = pb.asarray(DATA), 0.1 + 0.7 * DATA @ 0.9 ** np.arange(3)
    assert_double(wrap(discounted)(x, 0.1), expected)
    assert_double(wrap(pb.vmap(discounted, (0, None)))(pb.stack([x, x]), 0.1), [expected] * 2)


def test_a_number_that_also_meets_singles_leaves_them_single(wrap):
    def f(x):
        step = lambda s, _: ((s[0] * s[1], s[1]), s[1] * x)  # noqa: E731
        return pb.scan(step, (pb.ones(()), 0.5), length=2)[0][0]

    found = wrap(f)(pb.asarray(DATA))
    assert (found.item(), found.dtype) == (0.25, pb.float32)


def test_a_wider_and_a_complex_carry(wrap):
    def f(w):
        return pb.scan(lambda s, x: (s + w * x, None), 0.1, pb.ones(2, "float16"))[0]

    for w in np.array(1, "float32"), np.array(1j):
        np.testing.assert_allclose(wrap(f)(pb.asarray(w)).numpy(), 0.1 + 2 * w, 1e-7, strict=True)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda s, go, w: pb.cond(go, lambda: s + w, lambda: s), 4.1),
        (lambda s, go, w: pb.cond(go, lambda v: v * w, lambda v: v, s), 0.4),
        (lambda s, go, w: pb.cond(go, lambda: w, lambda: s), 2.0),
    ],
)
def test_a_later_step_is_the_first_to_widen(wrap, step, expected):
    def f(w):
        return pb.scan(lambda s, i: (step(s, i > 0, w), None), 0.1, pb.arange(3))[0]

    assert_double(wrap(f)(pb.asarray(np.array(2.0))), expected)


def test_the_first_step_assigns_and_draws_once(wrap):
    steps, w = pb.Variable(0), pb.asarray(np.array(2.0))

    def step(s, _):
        steps.assign(steps + 1)
        return s + w, pb.random.uniform(())

    pb.random.seed(0)
    draws = wrap(lambda: pb.scan(step, 0.0, length=3)[1])().tolist()
    pb.random.seed(0)
    assert (steps.item(), draws) == (3, [pb.random.uniform(()).item() for _ in range(3)])


def test_numbers_into_and_out_of_branches(device, wrap):
    x = pb.asarray(np.array(3.0))
    assert_double(wrap(lambda x: pb.cond(x > 0, lambda s: s * x, lambda s: s, 0.1))(x), 0.1 * 3)
    for number in 0.1, 1:
        first = lambda x, n=number: pb.cond(x > 0, lambda: n, lambda: x)  # noqa: E731
        second = lambda x, n=number: pb.cond(x < 0, lambda: x, lambda: n)  # noqa: E731
        for f in first, second:
            assert_double(pb.jit(f)(x), float(number))
            assert_double(wrap(pb.vmap(f))(pb.stack([x, -x])), [number, -3.0])


def test_a_tensor_keeps_its_dtype(wrap):
    with pytest.raises(pb.DtypeError, match=r"scan: .*float64.* the state has .*float32"):
        wrap(lambda: pb.scan(lambda s, x: (s + x, None), pb.zeros(()), DATA))()
