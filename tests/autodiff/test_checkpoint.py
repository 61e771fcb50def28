"""`checkpoint` replays what was run, and wrapped layers copy and pickle as layers do."""

import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn


def plain(f):
    return f


def both(program, x):
    """The gradients of `program(wrap, x)` with checkpoints and without."""
    found = []
    for wrap in pb.checkpoint, plain:
        pb.random.seed(0)
        found.append(pb.grad(lambda x, wrap=wrap: program(wrap, x).sum())(x).numpy())
    return found


def loop_variable(wrap, x, make=float):
    for w in map(make, (2.0, 3.0, 5.0)):
        x = wrap(lambda h: pb.sin(h) * w)(x)  # noqa: B023
    return x


def array_changed_in_place(wrap, x):
    mask = np.array([1.0, 0.0, 1.0])
    y = wrap(lambda h: h * h * mask)(x)
    mask[:] = 7
    return y


def mode_changed(wrap, x):
    layer = nn.Dropout(0.5)
    y = wrap(lambda h: layer(h * h))(pb.concat([x] * 9))
    layer.eval()
    return y


def numpys_random_numbers(wrap, x):
    rng = np.random.default_rng(0)
    return wrap(lambda h: h * h * rng.normal(size=3))(x)


def auxiliary_loss(wrap, x):
    losses = []

    def layer(h):
        losses.append((h**3).sum())
        return pb.sin(h)

    return wrap(lambda h: wrap(layer)(h) * 2)(x) + losses[0]


def written_in_place(wrap, x):
    total, x = pb.zeros_like(x), x * 1

    def step(h):
        nonlocal total
        h *= h
        total += h
        return pb.cos(h)

    return wrap(step)(x) + x + total


def compiled_inside(wrap, x):
    return wrap(lambda h: pb.jit(lambda a: pb.tanh(a) * a)(h * 2) * h)(x)


def own_rule_inside(wrap, x):
    @pb.custom_gradient
    def exp(a):
        y = pb.exp(a)
        return y, lambda dy: dy * y * 2

    return wrap(lambda h: exp(h * h) * h)(x)


PROGRAMS = [
    loop_variable,
    lambda wrap, x: loop_variable(wrap, x, lambda w: pb.Variable(np.float64(w))),
    lambda wrap, x: loop_variable(wrap, x, lambda w: pb.asarray(np.float64(w))),
    array_changed_in_place,
    mode_changed,
    numpys_random_numbers,
    auxiliary_loss,
    written_in_place,
    compiled_inside,
    own_rule_inside,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradient_is_that_of_the_plain_function(program, device):
    np.testing.assert_allclose(*both(program, pb.asarray(np.array([0.3, -0.7, 1.1]))), rtol=1e-12)


@pytest.mark.parametrize("program", [loop_variable, auxiliary_loss, written_in_place])
@pytest.mark.parametrize("outer", [pb.jit, pb.jacobian, lambda g: lambda x: pb.vmap(g)(x[None])])
def test_under_another_transform(program, outer):
    x = pb.asarray(np.array([0.3, -0.7, 1.1]))
    found = [
        outer(pb.grad(lambda x, wrap=wrap: program(wrap, x).sum()))(x).numpy()
        for wrap in (pb.checkpoint, plain)
    ]
    np.testing.assert_allclose(*found, rtol=1e-12)


class Holder(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer = wrap(nn.Linear(2, 1))

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("wrap", [pb.checkpoint, pb.vmap, pb.jit, lambda f: pb.jit(pb.vmap(f))])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_wrapped_layer_has_its_own_weights(wrap, clone):
    model, x = Holder(wrap), pb.ones((3, 2))
    before = model(x).tolist()
    twin = clone(model)
    assert twin(x).tolist() == before
    assert len(twin.trainable_variables()) == 2
    for variable in twin.trainable_variables():
        variable.assign(pb.ones_like(variable))
    assert (twin(x).tolist(), model(x).tolist()) == ([[3]] * 3, before)


@pb.jit
def decorated(x):
    return x


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
