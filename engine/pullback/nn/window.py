"""Reads the arguments that describe a sliding window, and checks it against an image."""

from typing import Any

from pullback.core.spec import Shape, Spec, as_ints
from pullback.errors import ShapeError
from pullback_kernels.window import Pair, Window


def as_window(
    name: str, image: Shape, size: Any, stride: Any, padding: Any, dilation: Any = 1
) -> Window:
    """`image` is the NHWC shape, which "same" padding depends on."""
    if len(image) != 4:
        raise ShapeError(f"{name}: x must be (batch, height, width, channels), not {image}")
    given = {"window size": size, "stride": stride, "dilation": dilation}
    size, stride, dilation = (_positive_pair(name, *item) for item in given.items())
    window = Window(size, stride, ((0, 0), (0, 0)), dilation)
    if not isinstance(padding, str):
        return window._replace(padding=_explicit_padding(name, padding))
    if padding.lower() not in ("valid", "same"):
        raise ValueError(f'{name}: padding must be "valid", "same" or numbers, not {padding!r}')
    if padding.lower() == "valid":
        return window
    return window._replace(padding=(_same(window, 0, image[1]), _same(window, 1, image[2])))


def output_image(x: Spec | Shape, window: Window) -> Pair:
    shape = x.shape if isinstance(x, Spec) else x
    if len(shape) != 4:
        raise ShapeError(f"x must be (batch, height, width, channels), not {shape}")
    positions = window.positions(*shape[1:3])
    if min(positions) < 1:
        raise ShapeError(
            f"a window that spans {window.reach(0)}×{window.reach(1)} does not fit in a "
            f"{shape[1]}×{shape[2]} image (shape {shape}, NHWC) with padding {window.padding}"
        )
    return positions


def _same(window: Window, axis: int, extent: int) -> Pair:
    """TensorFlow's rule: as many outputs as strides fit, and an odd pad goes after."""
    stride = window.stride[axis]
    total = max((-(-extent // stride) - 1) * stride + window.reach(axis) - extent, 0)
    return total // 2, total - total // 2


def _positive_pair(name: str, what: str, value: Any) -> Pair:
    numbers = (value,) if type(value) is int else as_ints(value, f"{name}: the {what}")
    if len(numbers) not in (1, 2) or min(numbers) < 1:
        raise ShapeError(f"{name}: the {what} must be a positive int or two, not {value!r}")
    return numbers[0], numbers[-1]


def _explicit_padding(name: str, padding: Any) -> tuple[Pair, Pair]:
    axes = padding if isinstance(padding, tuple | list) else (padding, padding)
    pads = [(pad,) if type(pad) is int else as_ints(pad, f"{name}: the padding") for pad in axes]
    if len(pads) != 2 or any(len(pad) not in (1, 2) or min(pad) < 0 for pad in pads):
        raise ShapeError(
            f"{name}: padding must be an int, (height, width) or two pairs of (before, after), "
            f"none negative, not {padding!r}"
        )
    return (pads[0][0], pads[0][-1]), (pads[1][0], pads[1][-1])
