"""An op with effects runs under every transform as often as it does in plain Python."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn


def logger(seen, result=lambda x: x, **rules):
    def kernel(x, *outputs):
        seen.append(x.tolist())
        for y in outputs:
            y[...] = x if y.size else 0

    rules = rules or {"backward": lambda dy, x: dy, "jvp": lambda tangents, x: tangents[0]}
    return pb.Op("log", result, cpu=kernel, cuda=kernel, effects=True, **rules)


def straight(log, x):
    log(x), log(x), log(pb.ones(())), log(2 * x)
    return x * x


def in_a_branch(log, x):
    pb.cond(x > 0, lambda: (log(x), None)[1], lambda: None)
    return pb.cond(x > 0, lambda: (log(-x), x * x)[1], lambda: x)


def in_a_scan(log, x):
    return pb.scan(lambda s, _: ((log(s), s * x)[1], None), x, length=2)[0]


def in_a_loop(log, x):
    return pb.while_loop(lambda s: s < 5, lambda s: (log(s), s + 3)[1], x, max_steps=4)


TRANSFORMS = {
    "jit": pb.jit,
    "jit of grad": lambda f: pb.jit(pb.grad(f)),
    "grad of jit": lambda f: pb.grad(pb.jit(f)),
    "jvp of jit": lambda f: lambda x: pb.jvp(pb.jit(f), (x,), (x,)),
    "graph": lambda f: pb.make_graph(f, pb.Spec(())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("f", [straight, in_a_branch, in_a_scan, in_a_loop])
def test_each_call_runs_once_and_in_order(f, transform):
    seen = []
    log = logger(seen)
    transformed = TRANSFORMS[transform](lambda x: f(log, x))
    for x in map(pb.asarray, (2.0, -3.0, 2.0)):
        f(log, x)
        expected, seen[:] = list(seen), []
        transformed(x)
        assert seen == expected
        seen.clear()


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
def test_under_vmap_it_sees_the_examples_that_reach_it(device, wrap):
    seen = []
    log, xs = logger(seen), pb.asarray([2.0, -3.0, 1.0])

    def unbounded(log, x):
        return pb.while_loop(lambda s: s < 2, lambda s: log(s) + 3, x)

    for f in in_a_branch, in_a_scan, in_a_loop, unbounded:
        results = [f(log, x).item() for x in xs]
        expected, seen[:] = sorted(seen), []
        assert wrap(pb.vmap(lambda x, f=f: f(log, x)))(xs).tolist() == results
        assert sorted(seen) == expected
        seen.clear()


@pytest.mark.parametrize("result", [lambda x: (), lambda x: pb.Spec((0,))], ids=["none", "empty"])
def test_an_op_that_gives_nothing(device, result):
    seen = []
    log = logger(seen, result)
    f = lambda x: (log(x + 1), x * x)[1]  # noqa: E731
    for transformed in f, pb.jit(f), pb.grad(pb.jit(f)), pb.jit(pb.grad(f)):
        transformed(pb.asarray(1.0))
    pb.jit(pb.vmap(f))(pb.asarray([3.0, 4.0]))
    assert seen == [2, 2, 2, 2, 4, 5]


def test_a_reference_that_gives_nothing():
    seen = []
    log = pb.Op("log", lambda x: (), reference=lambda x: seen.append(x.item()), effects=True)
    pb.jit(lambda x: log(x + 1))(1.0)
    assert seen == [2]


def test_a_composition_does_not_stand_in_for_the_effects():
    seen = []
    log, x = logger(seen, composition=lambda x: x), pb.asarray(2.0)
    for transform in TRANSFORMS.values():
        transform(log)(x)
    assert pb.grad(pb.grad(lambda x: log(x) ** 2))(x).item() == 2
    pb.vmap(log)(x[None])
    assert seen == [2] * (len(TRANSFORMS) + 2)
    with pytest.raises(TypeError, match="bare: an op with effects needs"):
        pb.Op("bare", lambda x: x, composition=abs, effects=True)


@pytest.mark.parametrize("transform", ["jit of grad", "grad of jit"])
def test_in_a_backward_rule(transform):
    seen = []
    log = logger(seen)
    spy = pb.custom_gradient(lambda x: (x, lambda dy: (log(dy), dy)[1]))
    TRANSFORMS[transform](lambda x: 3 * spy(x))(pb.asarray(1.0))
    assert seen == [3]


def test_its_result_is_no_constant():
    log = logger([])
    with pytest.raises(pb.NoValueError, match="no value yet"):
        pb.jit(lambda x: x * log(pb.ones(())).item())(1.0)


def test_built_in_checks_run_though_unused():
    f = pb.jit(lambda ids: (nn.embedding(np.ones((2, 3)), ids), ids)[1])
    with pytest.raises(IndexError):
        f(pb.asarray([2]))
