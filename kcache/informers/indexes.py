"""The indexes that a program defines with functions of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from kcache.errors import UsageError
from kcache.informers.failures import CallbackErrors
from kcache.objects.indexed import Index
from kcache.objects.packing import Packed

Indexer = Callable[[Packed], tuple[str, ...]]
IndexFunction = Callable[[Any], str | Iterable[str] | None]

BUILT_IN_INDEXES = ("namespace", "label", "spec.nodeName", "owner")


class UserIndex(Index[Packed]):
    """Remembers each object's values, since a program's function may not repeat its answer."""

    def __init__(self, indexer: Indexer, objects: Iterable[Packed]) -> None:
        self._values: dict[str, tuple[str, ...]] = {}
        super().__init__(indexer, objects)

    def _filed_under(self, old: Packed) -> tuple[str, ...]:
        return self._values.pop(old.key, ())

    def _to_file_under(self, new: Packed) -> tuple[str, ...]:
        if values := self.indexer(new):
            self._values[new.key] = values
        return values


class _Definition(NamedTuple):
    """One index function, and the holders that have added it."""

    function: IndexFunction
    raw: bool
    owners: set[object]


class IndexFunctions:
    """The indexes that the holders of one informer have added. Each lasts while its holder does.

    All holders can use them, except one with a built-in name, which only its own holder sees.
    """

    def __init__(self, view: Callable[[Packed, bool], Any], errors: CallbackErrors) -> None:
        self.indexers: dict[Hashable, Indexer] = {}
        self._view = view
        self._errors = errors
        self._definitions: dict[Hashable, _Definition] = {}

    @property
    def shared_names(self) -> list[str]:
        return [name for name in self.indexers if isinstance(name, str)]

    @staticmethod
    def identify(owner: object, name: str) -> Hashable:
        return (owner, name) if name in BUILT_IN_INDEXES else name

    def add(self, owner: object, name: str, function: IndexFunction, raw: bool) -> None:
        identity = self.identify(owner, name)
        known = self._definitions.setdefault(identity, _Definition(function, raw, set()))
        if (known.function, known.raw) != (function, raw):
            raise UsageError(f"this informer already has another index named {name!r}")
        known.owners.add(owner)

        def indexer(packed: Packed) -> tuple[str, ...]:
            try:
                return _index_values(function(self._view(packed, raw)))
            except Exception:
                self._errors.note(f"index {name!r} failed, so it omits the object", packed.key)
                return ()

        self.indexers.setdefault(identity, indexer)

    def remove(self, owner: object) -> None:
        for identity, definition in list(self._definitions.items()):
            definition.owners.discard(owner)
            if not definition.owners:
                del self._definitions[identity], self.indexers[identity]


def _index_values(result: str | Iterable[str] | None) -> tuple[str, ...]:
    values = {result} if isinstance(result, str) else set(result or ()) - {None}
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"an index function must give strings, not {type(value).__name__}")
    return tuple(values)
