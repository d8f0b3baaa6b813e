"""The caches of one client: one for each resource and scope, for as long as anyone holds it."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Protocol
from weakref import WeakValueDictionary

from kcache.discovery.discovery import Discovery
from kcache.errors import ApiError, Error, UnknownResourceError, UsageError
from kcache.informers.cache import Cache
from kcache.informers.gate import Gate
from kcache.informers.intake import Transform
from kcache.informers.source import Source
from kcache.informers.statistics import InformerStatistics
from kcache.objects.compression import Compressor
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport.transport import Transport
from kcache.util.tasks import clean_up


class Holder(Protocol):
    async def close(self) -> None: ...
    async def wait_synced(self, timeout: float | None = None) -> None: ...
    def unresolved_statistics(self) -> list[InformerStatistics]: ...


class Registry:
    def __init__(
        self,
        transport: Transport,
        discovery: Discovery,
        *,
        max_staleness: float,
        sync_timeout: float,
    ) -> None:
        self.transport = transport
        self.discovery = discovery
        self.max_staleness = max_staleness
        self.sync_timeout = sync_timeout
        self.holders: dict[Holder, None] = {}
        self._gates: dict[Hashable, Gate] = {}
        # Shared between scopes, since one costs as much as hundreds of objects.
        self._compressors: WeakValueDictionary[Hashable, Compressor] = WeakValueDictionary()
        self._keys: dict[Cache, Hashable] = {}
        self._whole: dict[tuple[str, str], dict[str | None, list[Gate]]] = {}
        """The caches that could answer a drop-in read, by group and plural, then namespace."""

    @staticmethod
    def check_watchable(source: Source) -> None:
        resource, scope = source.resource, source.scope
        if missing := [verb for verb in ("list", "watch") if verb not in resource.verbs]:
            verbs = " or ".join(missing)
            raise ApiError(f"cannot {verbs} {source}: the server does not offer that", status=405)
        if scope.namespace is not None and not resource.namespaced:
            raise UsageError(f"cannot watch {source}: {resource} are not namespaced")

    def acquire(
        self,
        resource: Resource,
        scope: Query,
        *,
        metadata_only: bool = False,
        transform: Transform | None = None,
        automatic: bool = False,
    ) -> Cache:
        source = Source(self.transport, resource, scope, metadata_only)
        self.check_watchable(source)
        key = (resource.group, resource.version, resource.plural, scope, metadata_only, transform)
        gate = self._gates.get(key)
        if gate is None:
            shape = (resource.group, resource.plural, metadata_only, transform)
            cache = Cache(
                source,
                self._compressors.setdefault(shape, Compressor()),
                transform=transform,
                max_staleness=self.max_staleness,
                is_gone=self._is_gone,
            )
            cache.keep_running()
            gate = self._gates[key] = Gate(cache)
            self._keys[cache] = key
            if cache.intake.is_whole:
                spaces = self._whole.setdefault((resource.group, resource.plural), {})
                spaces.setdefault(scope.namespace, []).append(gate)
        gate.cache.holders += 1
        gate.cache.automatic_holders += automatic
        return gate.cache

    async def release(self, *caches: Cache, automatic: bool = False) -> None:
        # All bookkeeping comes before the first await, so that cancellation cannot split it.
        unwanted = []
        for cache in caches:
            cache.holders -= 1
            cache.automatic_holders -= automatic
            if not cache.holders:
                unwanted.append(self._forget(cache))
        for gate in unwanted:
            await gate.cache.wait_stopped()
            await gate.close()

    def whole(self, group: str, plural: str, namespace: str | None) -> list[Gate]:
        """The unreduced caches of a resource that overlap a namespace, or all for None."""
        spaces = self._whole.get((group, plural))
        if not spaces:
            return []
        if namespace is None:
            return [gate for gates in spaces.values() for gate in gates]
        return [*spaces.get(None, ()), *spaces.get(namespace, ())]

    @property
    def gates(self) -> list[Gate]:
        return list(self._gates.values())

    def statistics(self) -> tuple[InformerStatistics, ...]:
        waiting = [each for holder in list(self.holders) for each in holder.unresolved_statistics()]
        return (*(gate.cache.statistics() for gate in self.gates), *waiting)

    async def wait_synced(self, deadline: float) -> None:
        for holder in list(self.holders):
            if holder in self.holders:
                await holder.wait_synced(max(deadline - time.monotonic(), 0))

    async def wait_caught_up(self, deadline: float) -> None:
        await self.wait_synced(deadline)
        for gate in self.gates:
            cache = gate.cache
            try:
                await gate.catch_up(max(deadline - time.monotonic(), 0))
            except Error:
                # Reads do without an automatic cache that is refused.
                if not (cache.closed or (cache.automatic and cache.attempts.refused)):
                    raise
        for subscriber in [each for gate in self.gates for each in gate.cache.subscribers]:
            await subscriber._wait_handled(max(deadline - time.monotonic(), 0))

    async def close(self) -> None:
        await clean_up(*(holder.close for holder in self.holders))

    def _forget(self, cache: Cache) -> Gate:
        gate = self._gates.pop(self._keys.pop(cache))
        cache.stop()
        if cache.intake.is_whole:
            resource, namespace = cache.source.resource, cache.source.scope.namespace
            spaces = self._whole[resource.group, resource.plural]
            spaces[namespace].remove(gate)
            if not spaces[namespace]:
                del spaces[namespace]
        return gate

    async def _is_gone(self, resource: Resource) -> bool:
        self.discovery._invalidate()
        try:
            await self.discovery.resolve(str(resource))
        except Exception as error:
            return isinstance(error, UnknownResourceError)
        return False
