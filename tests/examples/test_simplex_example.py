import math

import numpy as np

import pullback as pb
from examples import simplex_projection as simplex

SCORES = np.array([[1.4, 0.9, 0.2, 0.1], [0.3, 0.2, 0.25, 0.6]])


def test_the_two_projections_that_have_a_closed_form(device):
    euclidean = simplex.projection(lambda u: u, lambda x: x)(SCORES)
    np.testing.assert_allclose(
        euclidean.numpy(), [[0.75, 0.25, 0, 0], SCORES[1] - 0.0875], atol=1e-14
    )
    entropic = simplex.projection(math.exp, math.log)(SCORES)
    np.testing.assert_allclose(entropic.numpy(), SCORES / SCORES.sum(1, keepdims=True))


def test_the_gradient_with_a_piecewise_potential():
    project = simplex.projection(simplex.exp_then_linear, simplex.log_then_linear)
    with pb.kernels("reference"):
        np.testing.assert_allclose(project(SCORES).sum(1).numpy(), 1)
        assert pb.gradient_error(project, SCORES) < 1e-8
