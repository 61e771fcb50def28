"""Forward mode, vmap, Jacobians and checkpoints, alone and nested in any order."""

import itertools
import weakref

import numpy as np
import pytest
from numpy.polynomial import Polynomial

import pullback as pb
from pullback import nn
from pullback.core import settings

POLYNOMIAL = Polynomial([1, -2, 0.5, 3, -1, 0.25, 0.1])


def horner(polynomial, x):
    total = 0 * x
    for coefficient in polynomial.coef[::-1]:
        total = total * x + float(coefficient)
    return total


@pb.custom_gradient
def with_custom_gradient(x):
    slope = horner(POLYNOMIAL.deriv(), x)
    return pb.stop_gradient(horner(POLYNOMIAL, x)), lambda dy: dy * slope


# Each maps a scalar function to another, and says how many times that differentiates it.
TRANSFORMS = {
    "grad": (pb.grad, 1),
    "jvp": (lambda f: lambda x: pb.jvp(f, (x,), (1.0,))[1], 1),
    "jacobian": (pb.jacobian, 1),
    "vmap": (lambda f: lambda x: pb.vmap(f)(pb.stack([2 * x, x]))[1], 0),
    "vmap-shared": (lambda f: lambda x: pb.vmap(lambda s: s * f(x))([0.25, 0.75]).sum(), 0),
    "checkpoint": (pb.checkpoint, 0),
    "jit": (pb.jit, 0),
}


@pytest.mark.parametrize(
    "f", [lambda x: horner(POLYNOMIAL, x), with_custom_gradient], ids=["ops", "custom"]
)
@pytest.mark.parametrize("outermost", TRANSFORMS)
def test_every_nesting_to_depth_four(f, outermost, request):
    for depth in range(4):
        nestings = list(itertools.product(TRANSFORMS, repeat=depth))
        for names in nestings[:: 1 if depth < 3 or request.config.getoption("--full") else 11]:
            g, order = f, 0
            for name in (*names, outermost):
                g, order = TRANSFORMS[name][0](g), order + TRANSFORMS[name][1]
            with pb.kernels("reference"):
                found = g(pb.asarray(np.float64(0.7))).item()
            assert found == pytest.approx(POLYNOMIAL.deriv(order)(0.7), 1e-10), (*names, outermost)


def test_forward_mode_over_a_batched_second_derivative_of_broadcast_operands():
    rng = np.random.default_rng(0)
    a, b, direction = rng.normal(size=(3, 4, 1)), rng.normal(size=5), rng.normal(size=5)

    def third(b):
        slope = pb.grad(lambda b, a: pb.tanh(a * b) * b)
        return pb.vmap(lambda a: pb.grad(lambda b: slope(b, a) ** 2)(b))(a)

    steps = (third(b + 1e-6 * direction) - third(b - 1e-6 * direction)).numpy() / 2e-6
    np.testing.assert_allclose(pb.jvp(third, (b,), (direction,))[1].numpy(), steps, atol=1e-6)


def test_jvp_of_containers(device):
    def f(p, scale):
        return {"y": p[0] * p[1] * scale, "sign": p[0] > 0, "fixed": pb.ones(2)}

    y, dy = pb.jvp(f, ((2.0, 3.0), 10.0), ((1.0, 0.5), 0.0))
    assert (y["y"].item(), dy["y"].item(), dy["fixed"].tolist()) == (60, 40, [0, 0])
    with pytest.raises(pb.ShapeError, match=r"jvp: a tangent has shape \(2,\)"):
        pb.jvp(pb.sin, (1.0,), ([1.0, 2.0],))
    with pytest.raises(ValueError, match="should be a tuple of 1"):
        pb.jvp(pb.sin, (1.0,), (1.0, 2.0))


def test_jacobian_and_hessian(device):
    a, x = np.random.default_rng(0).normal(size=(2, 3, 3))
    np.testing.assert_allclose(pb.hessian(lambda v: v @ a @ v)(x[0]).numpy(), a + a.T)
    blocks = pb.jacobian(lambda p: {"sum": p["a"].sum(0), "b": p["b"]})({"a": a, "b": x[0]})
    assert blocks["sum"]["a"].shape == (3, 3, 3)
    np.testing.assert_array_equal(blocks["b"]["b"].numpy(), np.eye(3))
    assert not blocks["sum"]["b"].numpy().any()


def test_vmap_axes():
    x, w = np.arange(24.0).reshape(2, 3, 4), np.arange(2.0)
    f = pb.vmap(
        lambda p, power: (p["w"] @ p["x"] ** power, p["w"]), ({"x": -1, "w": None}, None), (1, 0)
    )
    y, spread = f({"x": x, "w": w}, 2)
    np.testing.assert_array_equal(y, np.einsum("i,ijk->jk", w, x**2))
    np.testing.assert_array_equal(spread, [w] * 4)
    assert pb.vmap(lambda row: row @ w)(np.ones((0, 2))).shape == (0,)


def test_vmap_batches_and_does_not_loop(device):
    def loss(w, image, label):
        pooled = nn.max_pool2d(nn.leaky_relu(nn.conv2d(image[None], w)), 2)
        return nn.cross_entropy(pooled.reshape(-1), label)

    def per_example_gradients(count):
        rng, calls = np.random.default_rng(0), []
        w, images = rng.normal(size=(2, 2, 1, 2)), rng.normal(size=(count, 5, 5, 1))
        with settings.observing(lambda call, run: calls.append(call) or run()):
            found = pb.vmap(pb.grad(loss), (None, 0, 0))(w, images, np.arange(count) % 8)
        np.testing.assert_allclose(found[1].numpy(), pb.grad(loss)(w, images[1], 1).numpy())
        return len(calls)

    assert per_example_gradients(2) == per_example_gradients(20)


def test_vmap_errors():
    with pytest.raises(pb.ShapeError, match=r"vmap: the mapped axes have the sizes \[2, 3\]"):
        pb.vmap(pb.add)(pb.ones(2), pb.ones(3))
    with pytest.raises(pb.ShapeError, match=r"add: the shapes \(2,\) and \(3,\)"):
        pb.vmap(pb.add)(pb.ones((5, 2)), pb.ones((5, 3)))
    with pytest.raises(pb.NoValueError, match="inside vmap"):
        pb.vmap(lambda x: x if x > 0 else -x)(pb.ones(2))
    with pytest.raises(pb.NoValueError, match="different value for each"):
        pb.vmap(pb.Variable(0.0).assign)(pb.ones(2))
    leaked = []
    pb.vmap(lambda x: leaked.append(x) or x)(pb.ones(2))
    with pytest.raises(pb.NoValueError, match="used outside"):
        leaked[0] + 1


def test_an_error_inside_leaves_the_engine_usable():
    with pytest.raises(ZeroDivisionError):
        pb.grad(pb.checkpoint(pb.vmap(lambda x: pb.jvp(lambda _: 1 / 0, (x,), (x,)))))(pb.ones(2))
    assert pb.grad(pb.sin)(0.0).item() == 1


def test_checkpoint_keeps_no_intermediate():
    arrays = []

    def f(x):
        hidden = x * 2
        arrays.append(weakref.ref(hidden._data))
        return pb.sin(hidden)

    _, pull = pb.vjp(pb.checkpoint(f), np.zeros(3))
    assert [array() for array in arrays] == [None]
    assert pull(np.ones(3))[0].tolist() == [2, 2, 2]
    assert len(arrays) == 1


def test_checkpoint_sees_the_variables_of_its_first_run(device):
    w, calls, t = pb.Variable(3.0), pb.Variable(1.0), pb.asarray(5.0)

    @pb.checkpoint
    def f(x):
        calls.assign(calls + 1)
        x *= w
        return x * w * t * calls

    with pb.Tape() as tape:
        tape.watch(t)
        y = f(t.copy())
    w.assign(100.0)
    assert [g.item() for g in tape.gradient(y, [w, t])] == [2 * 3 * 25 * 2, 9 * 2 * 5 * 2]
    assert calls.item() == 2
