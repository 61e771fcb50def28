"""By sorting whole rows."""

from typing import Any


def top_k(x: Any, *, k: int, largest: bool) -> Any:
    if x.itemsize == 2:  # the array libraries do not sort half-precision NaNs reliably
        x = x.astype("float32")
    if not largest:
        return x.argsort(axis=-1, kind="stable")[..., :k]
    # Sorted backward and read backward, equal elements keep their order.
    backward = x[..., ::-1].argsort(axis=-1, kind="stable")
    return x.shape[-1] - 1 - backward[..., ::-1][..., :k]
