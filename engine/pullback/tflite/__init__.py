"""Runs int8 and uint8 .tflite models, with the same bits as LiteRT's reference kernels."""

from pullback.tflite.model import Model, load

__all__ = ["Model", "load"]
