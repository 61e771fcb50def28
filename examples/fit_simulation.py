"""Fits a NumPy simulation to measurements, by the gradient through 2,000 time steps.

A population spreads along a river: du/dt = D u'' - c u' + r(x) u (1 - u). From three noisy
sensors, SciPy recovers the diffusion D, the current c, and the growth rate r at three places.
The step is plain NumPy. It makes the measurements on arrays, and is differentiated as it stands.

    python examples/fit_simulation.py
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

import pullback as pb

Array = NDArray[np.float64]

X, DX = np.linspace(0, 10, 101, retstep=True)
DT, STEPS = 0.004, 2000
START = 0.8 * np.exp(-((X - 2) ** 2))
KNOTS = [0, 5, 10]
SENSORS = [15, 42, 70]  # places in X

NAMES = ("diffusion", "current", "growth at 0", "growth at 5", "growth at 10")
TRUTH = np.array([0.3, 0.4, 0.5, 1.2, 0.8])
# Beyond these, an explicit step of this length is unstable.
BOUNDS = [(0.05, 1), (-1, 1), (0, 3), (0, 3), (0, 3)]


def stepper(parameters: Any) -> Callable[[Any], Any]:
    """The function from one state of the river to the next."""
    diffusion, current = parameters[:2]
    growth = np.interp(X, KNOTS, parameters[2:])

    def step(u: Any) -> Any:
        curvature = np.diff(np.pad(u, 1, "reflect"), 2) / DX**2
        slope = np.gradient(u, DX)
        return u + DT * (diffusion * curvature - current * slope + growth * u * (1 - u))

    return step


def simulate(parameters: Array, steps: int = STEPS) -> Array:
    """What the sensors read before each step, in NumPy alone."""
    step, u, readings = stepper(parameters), START, np.empty((steps, len(SENSORS)))
    for i in range(steps):
        u, readings[i] = step(u), u[SENSORS]
    return readings


def misfit(measured: Array) -> Callable[[Any], pb.Tensor]:
    def loss(parameters: Any) -> pb.Tensor:
        step = stepper(parameters)
        # Under `jit` a Python loop would be unrolled, while `scan` compiles one step.
        _, states = pb.scan(lambda u, _: (step(u), u), START, length=len(measured))
        return pb.sum((states[:, SENSORS] - measured) ** 2)

    return loss


def fit(measured: Array) -> Any:
    compiled = pb.jit(pb.value_and_grad(misfit(measured)))

    def for_scipy(parameters: Array) -> tuple[float, Array]:
        value, gradient = compiled(parameters)
        return value.item(), gradient.numpy()

    return optimize.minimize(for_scipy, np.full(5, 0.5), jac=True, bounds=BOUNDS, tol=1e-6)


def main() -> None:
    noise = np.random.default_rng(0).normal(0, 0.002, (STEPS, len(SENSORS)))
    result = fit(simulate(TRUTH) + noise)
    if not result.success:
        raise SystemExit(result.message)
    print(f"{result.nfev} simulations, each with its gradient")
    for name, found, true in zip(NAMES, result.x, TRUTH, strict=True):
        print(f"{name:<12} {found:.3f} (true {true})")


if __name__ == "__main__":
    main()
