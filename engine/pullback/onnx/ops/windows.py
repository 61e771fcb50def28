"""The geometry that convolutions and pools share, for any number of spatial axes."""

import math
from typing import Literal, NamedTuple

import pullback as pb
from pullback.core.tensor import Tensor
from pullback.onnx.limits import checked_shape
from pullback.onnx.values import Ints, along

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Axis(NamedTuple):
    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    # What `ceil_mode` adds to `after`.
    overhang: int = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def padding(self) -> tuple[int, int]:
        return self.before, self.after + self.overhang

    @property
    def windows(self) -> int:
        return (self.length + sum(self.padding) - self.reach) // self.stride + 1


def declared(space: Ints, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[Axis]:
    n = len(space)
    strides, dilations, pads = strides or (1,) * n, dilations or (1,) * n, pads or (0,) * 2 * n
    lengths_fit = 0 < n == len(kernel) == len(strides) == len(dilations) == len(pads) / 2
    if not lengths_fit or min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise pb.ShapeError(
            f"the kernel {kernel}, strides {strides}, dilations {dilations} and pads {pads} "
            f"do not describe a window on the sizes {space}"
        )
    return list(map(Axis, space, kernel, strides, dilations, pads[:n], pads[n:]))


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def settled(axes: list[Axis], auto_pad: str, ceil_mode: int = 0) -> list[Axis]:
    found = []
    for axis in axes:
        if auto_pad != "NOTSET":
            total = (-(-axis.length // axis.stride) - 1) * axis.stride + axis.reach - axis.length
            before, after = halves(0 if auto_pad == "VALID" else max(total, 0), auto_pad)
            axis = axis._replace(before=before, after=after)
        # One more window, unless it would start in the padding.
        elif ceil_mode and axis.windows * axis.stride < axis.length + axis.before:
            spare = axis.length + sum(axis.padding) - axis.reach
            axis = axis._replace(overhang=-spare % axis.stride)
        if axis.windows < 1:
            raise pb.ShapeError(f"a window of {axis.reach} does not fit a size of {axis.length}")
        found.append(axis)
    checked_shape(axis.length + sum(axis.padding) for axis in found)
    return found


def patches(x: Tensor, axes: list[Axis], fill: float) -> Tensor:
    """From (batch, *space, channel) to (batch, *windows, tap, channel)."""
    n = len(axes)
    padded = pb.pad(x, [(0, 0), *(axis.padding for axis in axes), (0, 0)], constant_values=fill)
    places = (
        along(pb.arange(axis.windows) * axis.stride, i, 2 * n)
        + along(pb.arange(axis.size) * axis.dilation, n + i, 2 * n)
        for i, axis in enumerate(axes)
    )
    counts, taps = (axis.windows for axis in axes), math.prod(axis.size for axis in axes)
    return padded[(slice(None), *places)].reshape((x.shape[0], *counts, taps, x.shape[-1]))


def plane(axes: list[Axis]) -> list[Axis]:
    """One axis is a plane of one row."""
    return [Axis(1, 1, 1, 1, 0, 0)] * (2 - len(axes)) + axes
