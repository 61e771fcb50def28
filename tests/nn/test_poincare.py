"""The projection into the Poincaré ball."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn


@pytest.fixture(autouse=True)
def _tuned(device):
    with pb.kernels("tuned"):
        yield


# The simulator takes seconds over a whole Jacobian.
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda-sim", marks=pytest.mark.sampled(3)), "cuda"], indirect=True
)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_values_and_gradient_error(axis):
    shape = (20, 7, 3)
    x = np.random.default_rng(0).normal(size=shape) / shape[axis] ** 0.5
    norm = np.linalg.norm(x, axis=axis, keepdims=True)
    assert norm.min() < 1 < norm.max()
    found = nn.poincare_normalize(x, axis).numpy()
    np.testing.assert_allclose(found, x * np.minimum(1, (1 - 1e-5) / norm), rtol=1e-14)
    error = pb.gradient_error(lambda x: nn.poincare_normalize(x, axis), pb.asarray(x))
    assert error < 1e-4


def test_it_is_the_identity_at_the_origin():
    with pb.kernels("reference"):
        origin = pb.zeros(3)
        np.testing.assert_array_equal(pb.jacobian(nn.poincare_normalize)(origin).numpy(), np.eye(3))
        assert not pb.hessian(lambda x: nn.poincare_normalize(x).sum())(origin).numpy().any()


def test_huge_vectors_keep_their_direction():
    found = nn.poincare_normalize(np.array([3e200, -4e200]), epsilon=0).numpy()
    np.testing.assert_allclose(found, [0.6, -0.8], rtol=1e-15)


def test_a_bad_epsilon():
    with pytest.raises(ValueError, match=r"poincare_normalize: epsilon .* not 1"):
        nn.poincare_normalize([1.0], epsilon=1)
