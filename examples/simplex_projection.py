"""Projects scores onto the probability simplex, in the geometry of a potential that you choose.

The projection of `y` is `x = max(0, potential(inverse(y) + shift))`, with the one shift that
makes it sum to 1. The identity gives the Euclidean projection, and `exp` plain normalization.
Both functions are ordinary Python on scalars; `pb.vectorize` makes kernels of them.
"""

import math
from collections.abc import Callable
from typing import Any

import pullback as pb

Scalar = Callable[[float], float]

BISECTIONS = 60


def projection(potential: Scalar, inverse: Scalar) -> Callable[[Any], pb.Tensor]:
    """For an increasing `potential`. The result projects the last axis, and is differentiable."""
    to_primal, to_dual = pb.vectorize(lambda u: max(0.0, potential(u))), pb.vectorize(inverse)

    @pb.jit
    def project(y: pb.Tensor) -> pb.Tensor:
        dual = to_dual(y)
        fixed = pb.stop_gradient(dual)

        def excess(shift: pb.Tensor, dual: pb.Tensor) -> pb.Tensor:
            return to_primal(dual + shift).sum(-1, keepdims=True) - 1

        def halve(bounds: tuple[pb.Tensor, pb.Tensor], _: None) -> Any:
            middle = (bounds[0] + bounds[1]) / 2
            over = excess(middle, fixed) > 0
            return (pb.where(over, bounds[0], middle), pb.where(over, middle, bounds[1])), None

        # The largest entry ends up between 1/n and 1.
        top = fixed.max(-1, keepdims=True)
        (shift, _), _ = pb.scan(
            halve, (inverse(1 / y.shape[-1]) - top, inverse(1.0) - top), length=BISECTIONS
        )
        # A Newton step from the root moves nothing, and gives the shift its gradient.
        slope = pb.grad(excess)(shift, fixed)
        return to_primal(dual + shift - excess(shift, dual) / slope)

    return project


def exp_then_linear(u: float) -> float:
    return math.exp(u) if u < 0 else 1 + u


def log_then_linear(x: float) -> float:
    return math.log(x) if x < 1 else x - 1


def main() -> None:
    scores = pb.asarray([1.4, 0.9, 0.2, 0.1])
    potentials: dict[str, tuple[Scalar, Scalar]] = {
        "Euclidean": (lambda u: u, lambda x: x),
        "entropic": (math.exp, math.log),
        "exp, then linear": (exp_then_linear, log_then_linear),
    }
    for name, pair in potentials.items():
        project = projection(*pair)
        print(f"{name}: {project(scores).numpy().round(3)}")
        print(f"  gradient of the first entry: {pb.jacobian(project)(scores)[0].numpy().round(3)}")


if __name__ == "__main__":
    main()
