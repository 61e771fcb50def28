"""The error of a float32 convolution on the CPU. With PULLBACK_WINOGRAD=0, that of a plain sum."""

from typing import Any

import numpy as np

import pullback as pb
from bench import harness
from pullback import nn

PASSES = "y", "dx", "dw"


def errors(channels: int, taps: int) -> harness.Row:
    """The largest against float64, as a share of the largest result, on normal random numbers."""
    rng, image = np.random.default_rng(0), (8, 16, 16, channels)
    x, w, dy = (
        rng.standard_normal(s, "f") for s in (image, (taps, taps, channels, channels), image)
    )

    def passes(which: str, dtype: str) -> list[Any]:
        with pb.kernels(which):
            y, pull = pb.vjp(
                lambda x, w: nn.conv2d(x, w, padding="same"), x.astype(dtype), w.astype(dtype)
            )
            return [each.numpy() for each in (y, *pull(dy))]

    exact = passes("reference", "float64")
    row: harness.Row = {"filter": f"{taps}×{taps}, {channels}→{channels}"}
    for name, found, wanted in zip(PASSES, passes("tuned", "float32"), exact, strict=True):
        row[name] = f"{abs(found - wanted).max() / abs(wanted).max():.1e}"
    return row


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.report([errors(*case) for case in ((32, 3), (64, 3), (256, 3), (64, 5))], options)


if __name__ == "__main__":
    main()
