"""The kernels that `bench.kernels` times, each beside the PyTorch call for the same work."""

from collections.abc import Iterator

from bench.cases import arrays, dense, images, layers
from bench.cases.case import LARGE, Case, Run

__all__ = ["LARGE", "Case", "Run", "all_cases"]


def all_cases() -> Iterator[Case]:
    yield from arrays.elementwise()
    yield from arrays.reductions()
    yield from images.pooling()
    yield from layers.activations()
    yield from layers.norms()
    yield from layers.losses()
    yield from (arrays.update("SGD", 3), arrays.update("Adam", 7))
    for product in (128, 3136, 128), (1024, 256, 1024):
        yield from dense.products(*product)
    for layer in (
        (64, 32, 32, 32),
        (128, 14, 32, 64),
        (32, 32, 64, 64),
        (32, 16, 128, 128),
        (32, 8, 256, 256),
    ):
        yield from images.convolutions(*layer)
