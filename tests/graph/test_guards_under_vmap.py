"""Under `vmap`, a branch or a loop's body meets only the examples that its guard lets through."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

TABLE = np.array([1.0, 2.0, 4.0, 8.0])
either_way = pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])


def looked_up(table, i):
    return pb.cond(i < 4, lambda: nn.embedding(table, i) * table[i], lambda: -table[i - 4])


def tail_sum(table, i, max_steps=None):
    step = lambda s: (s[0] + 1, s[1] + table[s[0]])  # noqa: E731
    return pb.while_loop(lambda s: s[0] < 4, step, (i, table[0] * 0), max_steps=max_steps)[1]


def bounded_tail_sum(table, i):
    return tail_sum(table, i, max_steps=6)


def tails_of_tails(table, i):
    step = lambda s: (s[0] + 1, s[1] + table[s[0]] * tail_sum(table, s[0]))  # noqa: E731
    return pb.while_loop(lambda s: s[0] < 4, step, (i, table[0] * 0))[1]


@either_way
@pytest.mark.parametrize("f", [looked_up, tail_sum, bounded_tail_sum, tails_of_tails])
def test_a_guarded_index(device, wrap, f):
    table = pb.asarray(TABLE)
    batched = wrap(pb.vmap(f, (None, 0)))
    for places in [5, 0, 2, 7], [4, 5, 6, 7], [1, 1, 1, 1]:
        expected = [f(table, pb.asarray(i)).item() for i in places]
        assert batched(table, pb.asarray(places)).tolist() == expected


@either_way
@pytest.mark.parametrize("f", [looked_up, bounded_tail_sum, tails_of_tails])
def test_two_levels_and_derivatives(wrap, f):
    places, tables = np.array([[5, 0, 2], [4, 6, 7]]), pb.asarray(np.stack([TABLE, -TABLE / 3]))

    def looped(tables):
        rows = zip(tables, pb.asarray(places), strict=True)
        return pb.stack([pb.stack([f(table, i) for i in row]) for table, row in rows])

    def batched(tables):
        return pb.vmap(pb.vmap(f, (None, 0)))(tables, places)

    transforms = [lambda g: g, lambda g: lambda x: pb.jvp(g, (x,), (x * x,))[1]]
    with pb.kernels("reference"):
        for transform in transforms + [pb.grad] * (f is not tails_of_tails):
            found, expected = wrap(transform(batched))(tables), transform(looped)(tables)
            np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-12)


@either_way
def test_a_branch_that_no_example_takes_does_not_run(wrap):
    def f(x, place):
        return pb.cond(x > 0, lambda: x * pb.asarray(TABLE)[place], lambda: x)

    assert wrap(pb.vmap(f, (0, None)))(-TABLE, pb.asarray(9)).tolist() == (-TABLE).tolist()


@either_way
def test_an_inner_loop_that_would_not_end_is_guarded(wrap):
    fuse = pb.asarray(np.arange(50))  # so that a failure raises, and does not hang

    def halvings(n):
        step = lambda s: (s[0] // 2, fuse[s[1] + 1])  # noqa: E731
        return pb.cond(
            n > 0, lambda: pb.while_loop(lambda s: s[0] != 1, step, (n, 0))[1], lambda: -1
        )

    assert wrap(pb.vmap(halvings))(np.array([0, 8, -3, 1])).tolist() == [-1, 3, -1, 0]


@either_way
def test_an_excluded_example_sends_no_nan_through_a_product(wrap):
    def f(w, x):
        return pb.cond(x.min() > 0, lambda: pb.log(x) @ w, lambda: 0 * w[0])

    w, xs = np.array([1.0, 2.0]), np.array([[-1.0, 0.0], [2.0, 3.0], [np.nan, 1.0]])
    dw, dxs = wrap(pb.grad(pb.vmap(f, (None, 0)), (0, 1)))(w, xs)
    np.testing.assert_allclose(dw.numpy(), np.log(xs[1]))
    np.testing.assert_allclose(dxs.numpy(), [[0, 0], w / xs[1], [0, 0]])
    each = wrap(pb.vmap(pb.grad(f), (None, 0)))(w, xs)
    np.testing.assert_allclose(each.numpy(), [[0, 0], np.log(xs[1]), [0, 0]])


def test_a_float_argument_of_jit_in_a_branch():
    def f(x, scale):
        return pb.vmap(lambda v: pb.cond(v > 0, lambda: pb.sqrt(v) * scale, lambda: v))(x)

    assert pb.jit(pb.grad(f))(pb.asarray([4.0, -1.0]), 2.0).tolist() == [0.5, 1]
    assert pb.grad(pb.jit(f))(pb.asarray([4.0, -1.0]), 2.0).tolist() == [0.5, 1]


@either_way
def test_a_guarded_assignment_is_refused(wrap):
    count = pb.Variable(0)
    f = lambda x: pb.cond(x > 0, lambda: x + count.assign(count + 1), lambda: x)  # noqa: E731
    with pytest.raises(pb.NoValueError, match="different value for each example"):
        wrap(pb.vmap(f))(-TABLE)
    assert count.item() == 0
