"""The error of a float32 convolution on the CPU. With PULLBACK_WINOGRAD=0, that of a plain sum."""

from typing import Any

import numpy as np

import pullback as pb
from bench import harness
from pullback import nn

PASSES = "y", "dx", "dw"


def errors(channels: int, taps: int, spread: float) -> harness.Row:
    """The largest against float64, over epsilon times the sum of that result's own |terms|.

    The data are normal random numbers, and each pixel's are scaled by exp(`spread` × another).
    """
    rng, image = np.random.default_rng(0), (8, 16, 16, channels)
    x, dy = (rng.normal(size=image) * rng.lognormal(0, spread, (*image[:3], 1)) for _ in range(2))
    given = [a.astype("f") for a in (x, rng.normal(size=(taps, taps, channels, channels)), dy)]

    def passes(which: str, dtype: str, arrays: list[Any]) -> list[Any]:
        x, w, dy = (each.astype(dtype) for each in arrays)
        with pb.kernels(which):
            y, pull = pb.vjp(lambda x, w: nn.conv2d(x, w, padding="same"), x, w)
            return [each.numpy() for each in (y, *pull(dy))]

    found, exact = passes("tuned", "float32", given), passes("reference", "float64", given)
    sizes = passes("reference", "float64", [abs(each) for each in given])
    row: harness.Row = {"filter": f"{taps}×{taps}, {channels}→{channels}", "spread": spread}
    for name, got, wanted, size in zip(PASSES, found, exact, sizes, strict=True):
        row[name] = f"{(abs(got - wanted) / size).max() / np.finfo('f').eps:.1f}"
    return row


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    filters = (32, 3), (64, 3), (256, 3), (64, 5)
    harness.report([errors(*each, spread) for spread in (0, 3) for each in filters], options)


if __name__ == "__main__":
    main()
