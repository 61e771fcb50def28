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
