"""Reads from a cache, with no request and no await."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Generic, Self, TypeVar, cast

from kcache.errors import UsageError
from kcache.informers.cache import Cache
from kcache.informers.handle import InformerHandle
from kcache.informers.indexes import BUILT_IN_INDEXES
from kcache.informers.shared import SharedInformer
from kcache.informers.statistics import InformerStatistics
from kcache.objects.packing import Packed, key_of
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.objects.terms import Attribute
from kcache.util.checks import check_function

T = TypeVar("T")


class Lister(Generic[T]):
    """The last known state of the objects in one scope. Each result is the caller's own copy."""

    def __init__(self, handle: InformerHandle, *, raw: bool, client: object) -> None:
        self._client = client
        """Only kept alive, since a client that nobody holds lets go of its watches."""
        self._handle = handle
        self._raw = raw
        self._by_key: _ByKey[T] = _ByKey(handle, raw)

    def __repr__(self) -> str:
        return f"<kcache.{type(self).__name__} of {self._handle}>"

    def get(self, name: str, namespace: str | None = None) -> T | None:
        """One object. `namespace` may be left out where the lister has only one."""
        if not namespace and (resource := self.resource).namespaced:
            scope, *others = self._handle.wanted.scopes
            if others or scope.namespace is None:
                raise ValueError(f"{resource} are namespaced, so get({name!r}) needs a namespace")
            namespace = scope.namespace
        return self._by_key.get(key_of(name, namespace))

    def list(
        self,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> builtins.list[T]:
        """The objects that match, in the server's order."""
        query = Query.parse(namespace or None, label_selector, field_selector)
        return self._gather(lambda each: each.cache.select(each.cache.check_fields(query)))

    def by_index(self, name: str, value: str) -> builtins.list[T]:
        """The objects that an index files under `value`.

        Built in: `namespace`, `label` (by `key=value`), `spec.nodeName` and `owner` (by UID).
        """
        return self._gather(lambda informer: self._look_up(informer, name, value))

    @property
    def by_key(self) -> Mapping[str, T]:
        """A live, read-only view by `namespace/name`. Keys, `len` and `in` decode nothing."""
        return self._by_key

    def add_index(self, name: str, function: Callable[[T], str | Iterable[str] | None]) -> None:
        """File each object under the strings that `function` gives, until this lister closes.

        All who share the watch can use the index, unless it has the name of a built-in one.
        """
        handle = self._handle
        handle.keep_running()
        check_function(f"index {name!r}", function)

        def add() -> None:
            for informer in handle.informers:
                informer.add_index(handle, name, function, self._raw)

        handle.when_resolved(add)

    @property
    def resource(self) -> Resource:
        """What the resource's name stands for. Known once the informer has synced."""
        return _synced_caches(self._handle)[0].converter.resource

    @property
    def synced(self) -> bool:
        """Whether a whole list has come."""
        informers = self._handle.informers
        return bool(informers) and all(informer.cache.synced for informer in informers)

    @property
    def fresh(self) -> bool:
        """Whether it is known to reflect every change that is older than `max_staleness`."""
        informers = self._handle.informers
        return bool(informers) and all(informer.fresh for informer in informers)

    def statistics(self) -> tuple[InformerStatistics, ...]:
        """The health of each watch behind this: one for each namespace that was named."""
        running = [informer.statistics() for informer in self._handle.informers]
        return tuple(running or self._handle.unresolved_statistics())

    async def close(self) -> None:
        """Let go, and end this one's subscriptions. The watch ends with its last holder."""
        await self._handle.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _gather(
        self, select: Callable[[SharedInformer], builtins.list[Packed]]
    ) -> builtins.list[T]:
        view = _synced_caches(self._handle)[0].converter.view
        found, *more = map(select, self._handle.informers)
        if more:
            found = sorted(chain(found, *more), key=attrgetter("key"))
        return [view(packed, self._raw) for packed in found]

    def _look_up(self, informer: SharedInformer, name: str, value: str) -> builtins.list[Packed]:
        store, indexes = informer.cache.store, informer.indexes
        if (identity := indexes.identify(self._handle, name)) in indexes.indexers:
            return store.by_user_index(identity, value)
        match name:
            case "label":
                label, _, value = value.partition("=")
                return store.by_attribute(Attribute("label", label), value)
            case "owner":
                return store.by_attribute(Attribute("owner"), value)
            case "namespace":
                return store.by_attribute(Attribute("field", "metadata.namespace"), value)
            case "spec.nodeName":
                is_known = name in informer.cache.converter.packer.fields
                return store.by_attribute(Attribute("field", name), value) if is_known else []
        known = ", ".join([*BUILT_IN_INDEXES, *indexes.shared_names])
        raise UsageError(f"{self._handle} has no index {name!r}, only {known}")


class _ByKey(Mapping[str, T]):
    """The objects of a lister as a mapping."""

    def __init__(self, handle: InformerHandle, raw: bool) -> None:
        self._handle = handle
        self._raw = raw

    def __getitem__(self, key: str) -> T:
        for cache in _synced_caches(self._handle):
            if (packed := cache.get(key)) is not None:
                return cast(T, cache.converter.view(packed, self._raw))
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in cache.store.objects for cache in _synced_caches(self._handle))

    def __len__(self) -> int:
        return sum(len(cache.store.objects) for cache in _synced_caches(self._handle))

    def __iter__(self) -> Iterator[str]:
        # A copy, and checked again at each step, since the cache may change between steps.
        caches = _synced_caches(self._handle)
        keys = sorted(chain.from_iterable(cache.store.objects for cache in caches))
        return (key for key in keys if key in self)


def _synced_caches(handle: InformerHandle) -> builtins.list[Cache]:
    handle.keep_running()
    caches = [informer.cache for informer in handle.informers if informer.cache.synced]
    if len(caches) < len(handle.wanted.scopes):
        raise UsageError(f"{handle} has not synced; call wait_synced() before reading")
    return caches
