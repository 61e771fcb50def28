"""Refuses to set an attribute that a built-in class would never read."""

import difflib
import inspect
from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar

from pullback import hints


class FixedNames:
    """One of Pullback's own classes takes only the public attributes that it declares.

    It declares them by annotations or descriptors. A user's subclass takes any.
    """

    _settable: ClassVar[frozenset[str] | None] = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls._settable = _declared(cls) if cls.__module__.startswith("pullback.") else None

    if not TYPE_CHECKING:  # or a type checker would pass every name

        def __setattr__(self, name: str, value: object) -> None:
            if self._settable is not None and name not in self._settable and name[:1] != "_":
                self._check_new(name, value, self._settable)
            super().__setattr__(name, value)

    def _check_new(self, name: str, value: object, known: Collection[str]) -> None:
        member = getattr(type(self), name, None)
        # A property without a setter refuses by itself, and a method may be replaced.
        if isinstance(member, property) or (callable(member) and callable(value)):
            return
        meant = [each for each in hints.SETTINGS.get(name, ()) if each in known]
        meant = meant or difflib.get_close_matches(name, known, 1, 0.8)
        if meant or member is not None or not self._uses_any(value):
            advice = f"Did you mean {meant[0]!r}?" if meant else self._advice(name, known)
            raise AttributeError(
                f"{type(self).__name__} has no setting {name!r}, so assigning it would have no "
                f"effect. {advice}"
            )

    def _uses_any(self, value: object) -> bool:
        """Whether such a value has an effect under whatever name."""
        return False

    def _advice(self, name: str, known: Collection[str]) -> str:
        return f"It has {', '.join(sorted(known))}. Only a subclass can have other attributes"


def _declared(kind: type) -> frozenset[str]:
    names: set[str] = set()
    for each in kind.__mro__:
        names.update(inspect.get_annotations(each).keys() - vars(each).keys())
        for name, member in vars(each).items():
            if member.fset if isinstance(member, property) else hasattr(member, "__set__"):
                names.add(name)
    return frozenset(name for name in names - {*hints.ASSIGNED} if not name.startswith("_"))
