"""Small inputs on which engines go wrong, with the right values."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

NAN = float("nan")


@pytest.fixture(params=["reference", "tuned"], autouse=True)
def _kernels(request, device):
    with pb.kernels(request.param):
        yield


def slopes(f, x):
    """The gradient of the sum, on which both modes must agree."""
    x = pb.asarray(x)
    reverse = pb.grad(f)(x).numpy()
    forward = [pb.jvp(f, (x,), (v.reshape(x.shape),))[1].numpy().sum() for v in np.eye(x.size)]
    np.testing.assert_array_equal(reverse.ravel(), forward)
    return reverse.tolist()


def test_what_is_not_selected_never_leaks():
    for f, x in [
        (lambda x: pb.where(x > 0, 0, pb.exp(x)), [200.0]),
        (lambda x: pb.where(x > 0, pb.sqrt(x), 0), [0.0, -1.0]),
    ]:
        assert slopes(f, x) == slopes(pb.grad(f), x) == [0] * len(x)


def test_powers_at_zero():
    assert slopes(lambda x: x ** [0.0, 1.0, 2.0], [0.0, 0.0, 0.0]) == [0, 1, 0]
    assert slopes(pb.grad(lambda x: x ** [0.0, 1.0, 2.0]), [0.0, 0.0, 0.0]) == [0, 0, 2]
    assert slopes(lambda y: 0**y, 2.0) == slopes(pb.grad(lambda y: 0**y), 2.0) == 0


def test_a_strong_zero_keeps_second_derivatives():
    assert slopes(pb.grad(lambda x: pb.sin(x) ** 2), 0.0) == 2
    assert slopes(lambda x: pb.sqrt(x) ** 2, 0.0) == 0  # the price


def test_squared_norm_at_the_origin():
    assert slopes(lambda x: pb.sqrt(pb.sum(x * x)) ** 2, [0.0, 0.0]) == [0, 0]


def test_products_with_a_zero():
    assert slopes(pb.prod, [5.0, 0.0, 3.0]) == [0, 15, 0]
    assert slopes(pb.cumulative_prod, [5.0, 0.0, 3.0]) == [1, 20, 0]


def test_ties():
    assert slopes(pb.max, [4.0, 4.0, 1.0]) == [0.5, 0.5, 0]
    assert slopes(lambda x: pb.maximum(x, x), 1.0) == 1
    assert slopes(lambda x: nn.max_pool2d(x.reshape(1, 1, 2, 1), (1, 2)), [4.0, 4.0]) == [1, 0]


def test_leaky_relu_with_any_alpha():
    assert nn.leaky_relu([-1, 2], alpha=3).tolist() == [-3, 2]
    assert slopes(lambda x: nn.leaky_relu(x, -0.5), [-2.0, 0.0, 1.0]) == [-0.5, -0.5, 1]


def test_special_values_in_max_pool():
    for row in [1, NAN], [NAN, 1]:
        assert np.isnan(nn.max_pool2d(np.reshape(row, (1, 1, 2, 1)), (1, 2)).item())
    assert (nn.max_pool2d(-pb.ones((1, 3, 3, 1)), 2, padding="SAME").numpy() == -1).all()


def test_the_odd_pad_goes_after():
    x = pb.asarray([1.0, 2, 3, 4]).reshape(1, 1, 4, 1)
    assert nn.conv2d(
        x, pb.ones((1, 3, 1, 1)), stride=2, padding="same"
    ).numpy().ravel().tolist() == [6, 7]


def test_long_sums():
    assert pb.mean(pb.ones((20_000_000, 2)), axis=0).tolist() == [1, 1]


def test_repeated_indices():
    assert slopes(lambda x: x[[1, 1, 0]], [1.0, 2.0, 3.0]) == [1, 2, 0]


def test_nested_derivatives_do_not_confuse_their_variables():
    assert slopes(lambda x: pb.grad(lambda y: y * (x - y))(x), 3.0) == -1
    assert slopes(lambda x: pb.jvp(lambda y: y * (x - y), (x,), (1.0,))[1], 3.0) == -1
