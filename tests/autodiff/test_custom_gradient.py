import numpy as np
import pytest

import pullback as pb


@pb.custom_gradient
def square(x):
    return x * x, lambda dy: dy * abs(x)


def test_the_backward_replaces_the_true_gradient(device):
    x = pb.asarray([0.0, -1.0, 1.0, 2.0])
    assert square(x).tolist() == [0, 1, 1, 4]
    forward = pb.jvp(square, (x,), (pb.ones(4),))[1]
    for found in (
        pb.grad(square)(x),
        pb.grad(pb.vmap(square))(x),
        pb.vmap(pb.grad(square))(x),
        forward,
    ):
        assert found.tolist() == [0, 1, 1, 2]
    assert pb.grad(pb.grad(square))(x).tolist() == [0, -1, 1, 1]


@pytest.mark.parametrize("gives_none", [False, True])
def test_an_integer_argument(device, gives_none):
    @pb.custom_gradient
    def power(x, n):
        return x**n, lambda dy: (dy * abs(x), None) if gives_none else dy * abs(x)

    y, gradient = pb.value_and_grad(power)([0, -1, 2, -2, 0.3], pb.asarray(3, "int32"))
    assert y.dtype == "float32"
    np.testing.assert_allclose(y.numpy(), [0, -1, 8, -8, 0.027], 1e-6)
    np.testing.assert_allclose(gradient.numpy(), [0, 1, 2, 2, 0.3], 1e-7)


@pytest.mark.parametrize("style", ["one tuple", "one each"])
def test_several_inputs_and_outputs(device, style):
    @pb.custom_gradient
    def f(a, p):
        def backward(dproduct, dsum):
            return dproduct * p["b"] + dsum, {"b": dproduct * a + dsum}

        return (a * p["b"], a + p["b"]), backward if style == "one each" else lambda d: backward(*d)

    pb.check_gradients(f, np.array([1.0, 2.0]), {"b": np.array([3.0, 5.0])}, order=2)
    assert pb.grad(lambda a: f(a, {"b": 4.0})[0])(1.0).item() == 4


def test_an_argument_shared_by_a_batch_gets_the_sum():
    @pb.custom_gradient
    def scaled(x, s):
        return x * s, lambda dy: (dy * s, 10 * dy * x)

    assert pb.grad(lambda s: pb.vmap(scaled, (0, None))([1.0, 2.0], s))(5.0).item() == 30


@pb.custom_gradient
def in_numpy(x):
    values = np.asarray(x)
    return np.sin(values), lambda dy: dy.numpy() * np.cos(values)


@pb.custom_gradient
def half_in_numpy(x):
    return np.sin(x.numpy()), lambda dy: dy * np.cos(x.numpy())


def test_numpy_inside_gives_first_derivatives_and_refuses_the_rest(device):
    x = pb.asarray([0.0, 0.0])
    for f in in_numpy, half_in_numpy:
        assert pb.grad(f)(x).tolist() == [1, 1]
        assert pb.jacobian(f)(x).tolist() == [[1, 0], [0, 1]]
        with pytest.raises(
            pb.DerivativeError, match=r"in_numpy: .* cannot be differentiated again"
        ):
            pb.grad(pb.grad(f))(x)
    with pytest.raises(pb.DerivativeError, match="in_numpy: has no forward mode"):
        pb.jvp(in_numpy, (x,), (x,))


def test_a_gradient_that_is_not_given_is_an_error():
    w = pb.Variable(2.0)
    closes_over = pb.custom_gradient(lambda x: (x * w, lambda dy: dy * w))
    x = pb.Variable(1.0)
    with pb.Tape(persistent=True) as tape:
        y = closes_over(x)
    assert tape.gradient(y, x).item() == 2
    with pytest.raises(pb.DerivativeError, match="not a positional argument"):
        tape.gradient(y, w)
    partial = pb.custom_gradient(lambda a, b: (a * b, lambda dy: (dy * b, None)))
    assert pb.grad(partial)(1.0, 2.0).item() == 2
    with pytest.raises(pb.DerivativeError, match="no derivative for input 1"):
        pb.grad(partial, 1)(1.0, 2.0)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x, TypeError, r"must return \(value, backward\)"),
        (lambda x: (x, lambda dy: (dy, dy)), pb.DerivativeError, "2 gradients for 1"),
        (lambda x: (x, lambda dy: dy.sum()), pb.ShapeError, r"shape \(\) for input 0"),
    ],
)
def test_malformed(f, error, message):
    with pytest.raises(error, match=message):
        pb.grad(pb.custom_gradient(f))([1.0, 2.0])


def bisected_root(a):
    """Its ops have another slope than the square root that they find."""
    low, high = a * 0, a + 1
    for _ in range(48):
        middle = (low + high) / 2
        below = middle * middle < a
        low, high = pb.where(below, middle, low), pb.where(below, high, middle)
    return middle


@pb.custom_gradient
def doubled(x):
    return pb.stop_gradient(2 * x), lambda dy: 2 * dy


def uses_the_result(a):
    r = bisected_root(a)
    return r, lambda dy: dy / (2 * r)


def uses_what_follows_from_the_result(a):
    r = pb.stop_gradient(pb.sqrt(a))
    slope = pb.jit(pb.multiply)(r, 1 / a) / 2
    return r, lambda dy: dy * slope


def uses_another_custom_gradient(a):
    r = pb.stop_gradient(pb.sqrt(a))
    twice = doubled(r)
    return r, lambda dy: dy / twice


def uses_the_result_in_another_shape(a):
    r = pb.stop_gradient(pb.sqrt(a)).reshape(1, 1)
    return r.reshape(()), lambda dy: dy / (2 * r[0, 0])


def uses_the_result_in_a_branch(a):
    r = pb.stop_gradient(pb.sqrt(a))
    return r, lambda dy: pb.cond(r > 0, lambda: dy / (2 * r), lambda: dy)


def uses_an_earlier_value(a):
    log = pb.log(a)
    return pb.floor(pb.exp(log / 2)), lambda dy: dy * pb.exp(-log / 2) / 2


def forward(f):
    return lambda x: pb.jvp(f, (x,), (pb.ones_like(x),))[1]


def on_a_persistent_tape(f):
    def second(x):
        with pb.Tape(persistent=True) as tape:
            tape.watch(x)
            slope = tape.gradient(f(x), x)
        return tape.gradient(slope, x)

    return second


SECOND = {
    "reverse twice": lambda f: pb.grad(pb.grad(f)),
    "forward over reverse": lambda f: forward(pb.grad(f)),
    "reverse over forward": lambda f: pb.grad(forward(f)),
    "forward twice": lambda f: forward(forward(f)),
    "hessian": pb.hessian,
    "one tape": on_a_persistent_tape,
    "jit outside": lambda f: pb.jit(pb.grad(pb.grad(f))),
    "jit between": lambda f: pb.grad(pb.jit(pb.grad(f))),
    "jit inside": lambda f: forward(pb.grad(pb.jit(f))),
    "vmap outside": lambda f: lambda x: pb.vmap(pb.grad(pb.grad(f)))(pb.stack([x, x + 1]))[0],
    "vmap inside": lambda f: pb.grad(pb.grad(lambda x: pb.vmap(f)(pb.stack([x, x + 1]))[0])),
    "checkpoint": lambda f: pb.grad(pb.grad(pb.checkpoint(f))),
    "in a loop": lambda f: pb.jit(
        pb.grad(pb.grad(lambda x: pb.scan(lambda y, _: (f(y), None), x, length=1)[0]))
    ),
}
ROOTS = [
    uses_the_result,
    uses_what_follows_from_the_result,
    uses_another_custom_gradient,
    uses_the_result_in_another_shape,
    uses_the_result_in_a_branch,
    uses_an_earlier_value,
]


@pytest.mark.parametrize("way", SECOND)
@pytest.mark.parametrize("f", ROOTS)
def test_higher_derivatives_follow_the_rule_through_its_result(f, way):
    second, x = SECOND[way](pb.custom_gradient(f)), pb.asarray(np.array(3.0))
    with pb.kernels("reference"):
        np.testing.assert_allclose(second(x).item(), -(3**-1.5) / 4, 1e-10)
        if f is not uses_the_result:  # which takes long
            for third in pb.grad(second), forward(second):
                np.testing.assert_allclose(third(x).item(), 3 * 3**-2.5 / 8, 1e-10)


@pytest.mark.parametrize("pack", [tuple, pb.stack])
def test_several_results_that_the_backward_uses(pack):
    @pb.custom_gradient
    def sine_and_cosine(x):
        s, c = pb.stop_gradient((pb.sin(x), pb.cos(x)))
        return pack([s, c]), lambda dys: dys[0] * c - dys[1] * s

    pb.check_gradients(sine_and_cosine, np.array([0.3, 2.0]), order=3)


def test_an_argument_that_is_handed_back_is_still_the_argument():
    scaled = pb.custom_gradient(lambda x: (x, lambda dy: dy * x))
    assert pb.grad(pb.grad(scaled))(3.0).item() == 1


def test_a_result_that_the_backward_takes_to_numpy_has_no_second_derivative():
    @pb.custom_gradient
    def exp(x):
        y = pb.exp(pb.stop_gradient(x))
        return y, lambda dy: dy * y.numpy()

    with pytest.raises(pb.DerivativeError, match="cannot be differentiated again"):
        pb.grad(pb.grad(exp))(1.0)
