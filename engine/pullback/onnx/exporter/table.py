"""The table from the name of an op to its rule, which each family fills when it is imported."""

from pullback.onnx.exporter import arrays, control, elementwise, layers, windows  # noqa: F401
from pullback.onnx.exporter.writer import TABLE

__all__ = ["TABLE"]
