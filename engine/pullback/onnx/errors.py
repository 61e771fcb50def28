"""What goes wrong with a model."""

from collections.abc import Iterable


class ModelError(ValueError):
    """A file that is not a valid ONNX model, or a model that passes one of the limits."""


class UnsupportedError(ModelError, NotImplementedError):
    """A model with ops, attributes or dtypes that Pullback lacks. `missing` lists them all."""

    def __init__(self, missing: Iterable[str]) -> None:
        self.missing = tuple(sorted(missing))
        super().__init__(self.missing)

    def __str__(self) -> str:
        return (
            f"onnx: Pullback does not support: {'; '.join(self.missing)}. "
            "To supply an op, add a function to pb.onnx.OPS"
        )
