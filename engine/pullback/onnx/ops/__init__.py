"""The functions in the table, a file for each family. Parameters are named as in ONNX's spec."""

from pullback.onnx.ops import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    indexing,
    products,
    reductions,
    shapes,
)
