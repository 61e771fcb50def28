"""The example that hands our derivatives to SciPy."""

import numpy as np
import pytest

optimize = pytest.importorskip("scipy.optimize")

from examples import scipy_fit  # noqa: E402


def test_it_finds_the_optimum_that_needs_no_derivatives():
    times, values = scipy_fit.observations(count=40)

    def plain_loss(point):
        amplitude, length, noise = np.exp(point)
        matrix = amplitude**2 * np.exp(-(((times[:, None] - times) / length) ** 2) / 2)
        matrix += noise**2 * np.eye(len(times))
        return (values @ np.linalg.solve(matrix, values) + np.linalg.slogdet(matrix)[1]) / 2

    found = scipy_fit.minimize(scipy_fit.negative_log_likelihood(times, values), np.zeros(3))
    expected = optimize.minimize(plain_loss, np.zeros(3), method="Nelder-Mead", tol=1e-7)
    assert found.success
    assert 0 < found.nit < 20
    np.testing.assert_allclose(found.x, expected.x, atol=1e-4)


def test_it_prints_values_near_the_true_ones(capsys):
    scipy_fit.main()
    found = [float(line.split()[-3]) for line in capsys.readouterr().out.splitlines()[1:]]
    np.testing.assert_allclose(found, scipy_fit.TRUTH, rtol=0.35)
