"""What goes wrong with a model."""


class ModelError(ValueError):
    """A file that is not a valid ONNX model, or a model that passes one of the limits."""


class UnsupportedError(ModelError, NotImplementedError):
    """A model with ops, attributes or dtypes that Pullback lacks. `missing` lists them all."""

    missing: tuple[str, ...] = ()
