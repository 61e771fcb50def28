"""The example that fits a NumPy simulation."""

import numpy as np
import pytest

import pullback as pb

pytest.importorskip("scipy.optimize")

from examples import fit_simulation as example


def test_the_gradient_is_that_of_the_numpy_simulation():
    measured, point = example.simulate(example.TRUTH, 10), np.full(5, 0.5)

    def in_numpy(parameters):
        return np.sum((example.simulate(parameters, 10) - measured) ** 2)

    value, gradient = pb.value_and_grad(example.misfit(measured))(point)
    slopes = [(in_numpy(point + move) - in_numpy(point - move)) / 2e-5 for move in 1e-5 * np.eye(5)]
    assert value.item() == pytest.approx(in_numpy(point), rel=1e-10)
    np.testing.assert_allclose(gradient, slopes, 1e-6, 1e-12)


@pytest.mark.slow
def test_it_recovers_the_parameters(capsys):
    example.main()
    found = [float(line.split()[-3]) for line in capsys.readouterr().out.splitlines()[1:]]
    np.testing.assert_allclose(found, example.TRUTH, rtol=0.02)
