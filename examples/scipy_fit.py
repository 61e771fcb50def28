"""Fits a Gaussian process with SciPy's trust-region Newton method and Pullback's derivatives.

SciPy asks for the loss with its gradient, and for products of the Hessian with a vector. Both
pass through a Cholesky factorization, and the Hessian itself is never formed.

    python examples/scipy_fit.py
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

import pullback as pb
from pullback import linalg

Array = NDArray[np.float64]
Loss = Callable[[pb.Tensor], pb.Tensor]

NAMES = ("amplitude", "length scale", "noise")
TRUTH = (1.5, 0.8, 0.2)


def covariance(log_parameters: Any, times: Array) -> pb.Tensor:
    amplitude, length, noise = pb.exp(log_parameters)
    distances = pb.asarray(times[:, None] - times) / length
    return amplitude**2 * pb.exp(-(distances**2) / 2) + noise**2 * pb.eye(len(times))


def observations(count: int = 50, seed: int = 0) -> tuple[Array, Array]:
    """Times, and a draw from the process with the true parameters."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, 20, count))
    factor = linalg.cholesky(covariance(np.log(TRUTH), times))
    return times, (factor @ rng.normal(size=count)).numpy()


def negative_log_likelihood(times: Array, values: Array) -> Loss:
    """As a function of the logarithms of the parameters, up to a constant."""

    def loss(log_parameters: pb.Tensor) -> pb.Tensor:
        factor = linalg.cholesky(covariance(log_parameters, times))
        whitened = linalg.solve(factor, values)
        return pb.sum(whitened**2) / 2 + pb.sum(pb.log(linalg.diagonal(factor)))

    return loss


def minimize(loss: Loss, start: Array) -> Any:
    """SciPy's arrays are float64 and keep their dtype, so the whole fit is in double precision."""

    def value_and_gradient(point: Array) -> tuple[float, Array]:
        value, gradient = pb.value_and_grad(loss)(point)
        return value.item(), gradient.numpy()

    def hessian_times(point: Array, direction: Array) -> Array:
        return pb.jvp(pb.grad(loss), (point,), (direction,))[1].numpy()

    return optimize.minimize(
        value_and_gradient, start, jac=True, hessp=hessian_times, method="trust-ncg"
    )


def main() -> None:
    result = minimize(negative_log_likelihood(*observations()), np.zeros(len(NAMES)))
    if not result.success:
        raise SystemExit(result.message)
    print(f"{result.nit} steps, with {result.nhev} Hessian-vector products")
    for name, found, true in zip(NAMES, np.exp(result.x), TRUTH, strict=True):
        print(f"{name:<12} {found:.3f} (true {true})")


if __name__ == "__main__":
    main()
