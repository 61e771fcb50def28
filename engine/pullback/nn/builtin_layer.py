"""The base class of Pullback's own layers."""

from collections.abc import Collection

from pullback import hints
from pullback.core.fixed_names import FixedNames
from pullback.core.variable import Variable
from pullback.nn import parts
from pullback.nn.module import Module


class _Layer(FixedNames, Module):
    """Takes no misspelt setting. It can be given more variables and modules, as any module can."""

    def _uses_any(self, value: object) -> bool:
        return any(isinstance(part, Variable | Module) for _, part in parts.walk(value))

    def _advice(self, name: str, known: Collection[str]) -> str:
        return hints.MODULE.get(name) or super()._advice(name, known)
