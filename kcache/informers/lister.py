"""Reads from a cache, with no request and no await."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Generic, Self, TypeVar, cast

from kcache.errors import UsageError
from kcache.informers.cache import Cache
from kcache.informers.holding import Holding
from kcache.informers.statistics import InformerStatistics
from kcache.informers.store import BUILT_IN_INDEXES
from kcache.objects.packing import Packed, key_of
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.util.checks import check_function

T = TypeVar("T")


class Lister(Generic[T]):
    """The last known state of the objects in one scope. Each result is the caller's own copy."""

    def __init__(self, holding: Holding, *, raw: bool) -> None:
        self._holding = holding
        self._raw = raw

    def __repr__(self) -> str:
        return f"<kcache.{type(self).__name__} of {self._holding}>"

    def get(self, name: str, namespace: str | None = None) -> T | None:
        """One object. `namespace` may be left out where the lister has only one."""
        resource = self._caches()[0].source.resource
        if not namespace and resource.namespaced:
            scope, *others = self._holding.scopes
            if others or scope.namespace is None:
                raise ValueError(f"{resource} are namespaced, so get({name!r}) needs a namespace")
            namespace = scope.namespace
        return self.by_key.get(key_of(name, namespace))

    def list(
        self,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
    ) -> builtins.list[T]:
        """The objects that match, in the server's order."""
        query = Query.parse(namespace or None, label_selector, field_selector)
        return self._gather(lambda cache: cache.store.select(cache.check_fields(query)))

    def by_index(self, name: str, value: str) -> builtins.list[T]:
        """The objects that an index files under `value`.

        Built in: `namespace`, `label` (by `key=value`), `spec.nodeName` and `owner` (by UID).
        """
        known = [*BUILT_IN_INDEXES, *self._caches()[0].index_names]
        if name not in known:
            raise UsageError(f"{self._holding} has no index {name!r}, only {', '.join(known)}")
        return self._gather(lambda cache: cache.store.by_index(name, value))

    @property
    def by_key(self) -> Mapping[str, T]:
        """A live, read-only view by `namespace/name`. Keys, `len` and `in` decode nothing."""
        return _ByKey(self)

    def add_index(self, name: str, function: Callable[[T], str | Iterable[str] | None]) -> None:
        """File each object under the strings that `function` gives, for all who share the watch."""
        holding = self._holding
        holding.keep_running()
        check_function(f"index {name!r}", function)

        def add() -> None:
            for cache in holding.caches:
                cache.add_index(name, function, self._raw)

        if holding.caches:
            add()
        else:
            holding.on_resolved.append(add)

    @property
    def resource(self) -> Resource:
        """What the resource's name stands for. Known once the informer has synced."""
        return self._caches()[0].source.resource

    @property
    def synced(self) -> bool:
        """Whether a whole list has come."""
        caches = self._holding.caches
        return bool(caches) and all(cache.synced for cache in caches)

    @property
    def fresh(self) -> bool:
        """Whether the server has been heard from within `max_staleness`."""
        caches = self._holding.caches
        return bool(caches) and all(cache.fresh for cache in caches)

    def statistics(self) -> tuple[InformerStatistics, ...]:
        """The health of each watch behind this: one for each namespace that was named."""
        running = [cache.statistics() for cache in self._holding.caches]
        return tuple(running or self._holding.unresolved_statistics())

    async def close(self) -> None:
        """Let go, and end this one's subscriptions. The watch ends with its last holder."""
        await self._holding.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _caches(self) -> builtins.list[Cache]:
        self._holding.keep_running()
        if not self.synced:
            raise UsageError(f"{self._holding} has not synced; await wait_synced() before reading")
        return self._holding.caches

    def _gather(self, select: Callable[[Cache], builtins.list[Packed]]) -> builtins.list[T]:
        first, *others = self._caches()
        found = select(first)
        if others:
            found = sorted(chain(found, *map(select, others)), key=attrgetter("key"))
        return [first.view(packed, self._raw) for packed in found]


class _ByKey(Mapping[str, T]):
    def __init__(self, lister: Lister[T]) -> None:
        self._lister = lister

    def __getitem__(self, key: str) -> T:
        for cache in self._lister._caches():
            if (packed := cache.store.objects.get(key)) is not None:
                return cast(T, cache.view(packed, self._lister._raw))
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in cache.store.objects for cache in self._lister._caches())

    def __len__(self) -> int:
        return sum(len(cache.store.objects) for cache in self._lister._caches())

    def __iter__(self) -> Iterator[str]:
        # A copy, and checked again at each step, since the caller may await between steps.
        keys = sorted(chain.from_iterable(cache.store.objects for cache in self._lister._caches()))
        return (key for key in keys if key in self)
