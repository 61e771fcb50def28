"""Traced branches and loops against the plain Python that they are when values are at hand."""

import numpy as np
import pytest

import pullback as pb
from pullback.core import tree

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(4, 3)), RNG.normal(size=(3, 3)) / 2


def branch(x, w):
    return pb.cond(x[0, 0] > 0, lambda v: pb.sin(v @ w), lambda v: v * w.sum(), x)


def recurrence(x, w, reverse=False):
    def step(carry, row):
        h = pb.tanh(carry["h"] @ w + row)
        return {"h": h, "n": carry["n"] + 1}, (h * carry["n"], row.sum() > 0)

    carry, (ys, _) = pb.scan(step, {"h": x[0], "n": 0}, x, reverse=reverse)
    return ys + carry["h"]


def doubling(x, w, max_steps=None):
    grow = lambda v: 1.5 * v + pb.sin(v @ w) / 8  # noqa: E731
    return pb.while_loop(lambda v: pb.sum(v * v) < 90, grow, x, max_steps=max_steps)


def nested(x, w):
    return pb.scan(lambda c, row: (branch(c * row, w), None), x, x)[0]


FUNCTIONS = {
    "cond": branch,
    "scan": recurrence,
    "reversed scan": lambda x, w: recurrence(x, w, reverse=True),
    "bounded while": lambda x, w: doubling(x, w, max_steps=3),
    "cond in scan": nested,
}
TRANSFORMS = {
    "value": lambda f: f,
    "jvp": lambda f: lambda x, w: pb.jvp(f, (x, w), (x * x, w))[1],
    "vmap": lambda f: lambda x, w: pb.vmap(f, (0, None))(pb.stack([x, -x / 4, 3 * x]), w),
    "vmap of weights": lambda f: lambda x, w: pb.vmap(f, (None, 0))(x, pb.stack([w, -w])),
    "grad": lambda f: pb.grad(f, (0, 1)),
    "second": lambda f: pb.grad(lambda x, w: pb.grad(f, 1)(x, w) ** 2, (0, 1)),
    "forward over reverse": lambda f: lambda x, w: pb.jvp(lambda v: pb.grad(f)(x, v), (w,), (w,)),
    "grad of vmap": lambda f: pb.grad(TRANSFORMS["vmap"](f), (0, 1)),
}


def assert_same(found, expected):
    for a, b in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), 1e-10, 1e-12, strict=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_transform(name, transform):
    f = TRANSFORMS[transform](FUNCTIONS[name])
    with pb.kernels("reference"):
        for x in pb.asarray(X), pb.asarray(-X):
            assert_same(pb.jit(f)(x, W), f(x, pb.asarray(W)))


@pytest.mark.parametrize("f", [*FUNCTIONS.values(), doubling])
def test_vmap_is_a_loop_though_examples_disagree(f):
    x, w = pb.asarray(X), pb.asarray(W)
    assert_same(TRANSFORMS["vmap"](f)(x, w), pb.stack([f(v, w) for v in (x, -x / 4, 3 * x)]))


def test_on_tuned_kernels(device):
    f = pb.value_and_grad(nested, 1)
    assert_same(pb.jit(f)(X, W), f(pb.asarray(X), pb.asarray(W)))


@pytest.mark.parametrize("transform", ["value", "jvp", "vmap"])
def test_an_unbounded_loop(transform):
    f = TRANSFORMS[transform](doubling)
    assert_same(pb.jit(f)(X, W), f(pb.asarray(X), pb.asarray(W)))
    with pytest.raises(pb.DerivativeError, match="max_steps"):
        pb.jit(pb.grad(doubling))(X, W)


def test_loops_are_never_unrolled():
    def lines(length):
        graph = pb.make_graph(recurrence, pb.Spec((length, 3)), pb.Spec((3, 3)))
        return len(str(graph.gradients()).splitlines())

    assert lines(2) == lines(100_000)


def test_only_one_branch_runs():
    calls = []
    spy = pb.Op("spy", lambda x: x, reference=lambda x: calls.append(0) or -x)
    f = pb.jit(lambda x: pb.cond(x > 0, spy, abs, x))
    assert (f(-1.0).item(), len(calls), f(2.0).item(), len(calls)) == (1, 0, -2, 1)


@pytest.mark.parametrize("compile_", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_variables_inside(compile_):
    w, positives = pb.Variable(2.0), pb.Variable(0)

    def count(x):
        positives.assign(positives + 1)
        w.assign(w + 1)
        return x * w * w

    @compile_
    def f(xs):
        with pb.Tape() as tape:
            y = pb.scan(lambda total, x: (total + pb.cond(x > 0, count, abs, x), None), 0.0, xs)[0]
        pb.while_loop(lambda n: n < 3, lambda n: n + 1 + 0 * positives.assign(positives + 10), 0)
        return y, tape.gradient(y, w)

    assert [t.item() for t in f(pb.asarray([1.0, -5.0, 2.0]))] == [9 + 5 + 32, 6 + 16]
    assert (w.item(), positives.item()) == (4, 32)


@pytest.mark.parametrize("compile_", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_no_steps_and_bad_loops(compile_):
    carry, ys = compile_(lambda xs: pb.scan(lambda c, x: (c + 1, x * 2), 5.0, xs))(pb.ones((0, 2)))
    assert (carry.item(), ys.shape) == (5, (0, 2))
    with pytest.raises(pb.ShapeError, match=r"scan: .*Spec\(\(2,\), float32\).* has Spec\(\(\)"):
        compile_(lambda xs: pb.scan(lambda c, x: (c + x, None), 0.0, xs))(pb.ones((3, 2)))
    with pytest.raises(pb.ShapeError, match="scan: needs one length"):
        compile_(lambda xs: pb.scan(lambda c, x: (c, None), 0.0, (xs, xs[1:])))(pb.ones(3))
    with pytest.raises(pb.ShapeError, match=r"cond: .*pb\.where"):
        compile_(lambda x: pb.cond(x > 0, abs, abs, x))(pb.ones(3))


def test_branches_must_agree():
    with pytest.raises(
        pb.DtypeError, match=r"cond: if_false gives .*int64.* if_true has .*float32"
    ):
        pb.jit(lambda x: pb.cond(x > 0, lambda: x, lambda: pb.asarray(1)))(pb.ones(()))


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_python_ints_count_and_floats_follow_the_arguments(wrap):
    x = pb.asarray(np.array([3.0, 5.0, 7.0]))
    count, picked = wrap(lambda x: pb.scan(lambda i, v: (i + 1, x[2 - i]), 0, x))(x)
    assert (count.dtype, picked.tolist()) == (pb.int64, [7, 5, 3])

    def total(x):
        return pb.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + x[s[0]]), (1, x[0]))[1]

    assert wrap(total)(x).item() == 15
    zero = wrap(lambda x: pb.cond(x < 0, lambda x: x, lambda x: 0.0, x))(x[0])
    assert (zero.dtype, zero.item()) == (pb.float64, 0)


def test_a_branch_cannot_give_a_value_where_the_other_gives_none():
    for first, second in (None, [1.0]), ([1.0], None), ((1.0, None), (1.0, 2.0)):
        choose = pb.jit(lambda x, a=first, b=second: pb.cond(x > 0, lambda: a, lambda: b))
        with pytest.raises((ValueError, TypeError), match=r"cond: if_false gives.*None"):
            choose(pb.ones(()))
