"""Ops whose kernels can apply an elementwise chain to their result as they make it."""

from collections.abc import Collection
from typing import Any

from pullback.core.op import Op


class Product(Op):
    """Its kernels of the kinds in `epilogue_on` take `then=`, the `Epilogue` of that device."""

    def __init__(self, *args: Any, epilogue_on: Collection[str], **record: Any) -> None:
        super().__init__(*args, **record)
        self.epilogue_on = frozenset(epilogue_on)
