"""A change to one object, as handlers and served watches are told of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import msgspec

from kcache.informers.store import Store
from kcache.objects.packing import Packed

ChangeType = Literal["ADDED", "MODIFIED", "DELETED"]


class Change(msgspec.Struct, gc=False):
    """Shared between all who are told of it, so it is never edited."""

    type: ChangeType
    packed: Packed
    old: Packed | None = None
    initial: bool = False
    resync: bool = False
    left_at: str | None = None
    """For an object that only left a filter: the version at which it did."""

    @property
    def version(self) -> str:
        return self.left_at or self.packed.version

    @property
    def size(self) -> int:
        """The stored bytes that it keeps in memory."""
        return len(self.packed.data) + (len(self.old.data) if self.old else 0)


def changes(old: Packed | None, new: Packed, *, initial: bool = False) -> tuple[Change, ...]:
    """What it means that `new` has taken the place of `old`."""
    if old is None:
        return (Change("ADDED", new, initial=initial),)
    if old.uid != new.uid:
        return Change("DELETED", old, old), Change("ADDED", new)
    return (Change("MODIFIED", new, old),)


def difference(old: Store, new: Store, *, initial: bool) -> Iterator[Change | None]:
    """The changes between two stores; None for each unchanged object, so callers can pause."""
    for key, packed in old.objects.items():
        yield None if key in new.objects else Change("DELETED", packed, packed)
    for key, packed in new.objects.items():
        before = old.objects.get(key)
        yield from (None,) if before is packed else changes(before, packed, initial=initial)
