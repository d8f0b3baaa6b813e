"""Turns the objects of lists and events into what a cache stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from kcache.informers.backlog import Change
from kcache.informers.fences import tick
from kcache.informers.source import Page, Source
from kcache.informers.store import Store
from kcache.objects.compression import Compressor
from kcache.objects.packing import Packed, Packer
from kcache.objects.resources import model_for

Transform = Callable[[dict[str, Any]], dict[str, Any]]


class _OnlyMetadata(msgspec.Struct):
    metadata: msgspec.Raw


class Intake:
    def __init__(
        self,
        source: Source,
        compressor: Compressor,
        transform: Transform | None,
        on_failure: Callable[[str, str], None],
    ) -> None:
        resource = source.resource
        self.packer = Packer(resource, compressor, metadata_only=source.metadata_only)
        self.model = model_for(resource.group, resource.version, resource.kind)
        self.is_whole = transform is None and not source.metadata_only
        self.list_kind = f"{resource.kind}List" if self.model else None
        """None until a list shows it: a CRD can choose any."""
        self.bare_items = True
        """Whether list items lack `kind` and `apiVersion`, as all but custom resources' do."""
        self._metadata_only = source.metadata_only
        self._transform = transform
        self._on_failure = on_failure

    def learn_shape(self, page: Page) -> None:
        if self.list_kind is not None:
            return
        self.list_kind = page.kind
        if page.items:
            first = msgspec.json.decode(page.items[0], type=dict[str, msgspec.Raw])
            self.bare_items = "kind" not in first
        else:
            self.bare_items = page.metadata.token is None

    def pack(self, item: msgspec.Raw, known: Store | None = None, *, from_page: bool) -> Packed:
        """Pack an object, or give the one in `known` if that is the same."""
        header = self.packer.header(item)
        if self._metadata_only:
            metadata = msgspec.json.encode(msgspec.json.decode(item, type=_OnlyMetadata))
            document = self.packer.typed(metadata)
        else:
            document = self.packer.typed(item) if from_page and self.bare_items else bytes(item)
        old = known.objects.get(header.key) if known else None
        same_version = old is not None and (old.version, old.uid) == (header.version, header.uid)
        if self._transform is not None:
            if same_version and old is not None:
                return old
            document = self._transformed(self._transform, header.key, document)
        # After an etcd restore, one version can stand for two contents.
        elif same_version and old is not None and _same_json(old.json(), document):
            return old
        return self.packer.pack(header, document)

    def _transformed(self, transform: Transform, key: str, document: bytes) -> bytes:
        try:
            result = transform(msgspec.json.decode(document))
            if not isinstance(result, dict):
                raise TypeError(f"a transform must return a dict, not {type(result).__name__}")
            return msgspec.json.encode(result)
        except Exception:
            self._on_failure("transform failed, so the object is kept whole", key)
            return document


class Filling:
    """A list in progress. It fills a store of its own, so no reader sees a part of it."""

    def __init__(self, intake: Intake, current: Store, new: Store) -> None:
        self.store = new
        self.started = tick()
        self._intake = intake
        self._current = current

    def add(self, item: msgspec.Raw, *, from_page: bool) -> None:
        self.store.put(self._intake.pack(item, self._current, from_page=from_page))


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


def _same_json(one: bytes, other: bytes) -> bool:
    return one == other or msgspec.json.decode(one) == msgspec.json.decode(other)
