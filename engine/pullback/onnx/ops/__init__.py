"""The functions in the table, a file for each family.

Attributes are named as in ONNX's spec. An input that was an attribute in older opsets is `given`.
"""

from pullback.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolutions,
    creation,
    indexing,
    losses,
    norms,
    pools,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    scatter,
    selection,
    sequences,
    shapes,
    signal,
)
