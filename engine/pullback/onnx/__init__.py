"""ONNX models as ordinary Pullback ops. Only `load` and `export` need the onnx package."""

from pullback.onnx import ops  # noqa: F401 (it fills the table)
from pullback.onnx.errors import ModelError, UnsupportedError
from pullback.onnx.exporter import export
from pullback.onnx.model import Model, load
from pullback.onnx.table import OPS
from pullback.onnx.values import Host

__all__ = ["OPS", "Host", "Model", "ModelError", "UnsupportedError", "export", "load"]
