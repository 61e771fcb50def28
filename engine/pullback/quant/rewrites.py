"""What `jit` does with a pad before a convolution, as converted models have: it joins the two."""

from collections.abc import Sequence
from typing import Any

from pullback.core.interpreter import Params
from pullback.core.op import Op
from pullback.core.tensor import Tensor
from pullback.graph.simplify import Origin, Simplifier, rewrites_readers_of
from pullback.quant.ops import conv2d_op, depthwise_conv2d_op, pad_op


@rewrites_readers_of(pad_op)
def _as_padding(
    graph: Simplifier, pad: Origin, op: Op, inputs: Sequence[Tensor], params: Params
) -> Any:
    if op not in (conv2d_op, depthwise_conv2d_op) or inputs[0]._data is not pad.outputs[0]._data:
        return None
    batch, *image, channels = pad.params["widths"]
    if any((*batch, *channels)) or pad.params["value"] != params["input_zero"]:
        return None
    window = params["window"]
    both = zip(image, window.padding, strict=True)
    padding = tuple((ours[0] + its[0], ours[1] + its[1]) for ours, its in both)
    return op(*pad.inputs, *inputs[1:], **{**params, "window": window._replace(padding=padding)})
