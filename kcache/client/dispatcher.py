"""Takes each request to the cache or to the server, and keeps the two consistent."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kcache.client.answers import Answer
from kcache.client.automatic import Automatic
from kcache.client.explicit import Explicit
from kcache.client.flights import Flights
from kcache.client.observations import ReadObservation, WriteObservation
from kcache.client.options import Auto, Cached, bypassing
from kcache.client.reader import Reader
from kcache.client.reads import Read, has_plain_headers, parse_read, total_seconds
from kcache.informers.registry import Registry
from kcache.objects.paths import Target
from kcache.transport.messages import Reply, Request

_CHANGES_DISCOVERY = frozenset(["customresourcedefinitions", "apiservices"])


@dataclass(frozen=True, slots=True)
class Shared:
    """A reply that several callers get, so that its response must not be handed out."""

    reply: Reply


class Dispatcher:
    def __init__(
        self, registry: Registry, cached: Sequence[Cached], auto: Auto | None, *, trust_misses: bool
    ) -> None:
        self.hits = 0
        self.live_reads: Counter[str] = Counter()
        self._registry = registry
        self._transport = registry.transport
        self._caching = bool(cached or auto)
        self._automatic = Automatic(registry, auto) if auto else None
        explicit = Explicit(registry, cached)
        self._reader = Reader(registry, explicit, self._automatic, trust_misses=trust_misses)
        self._flights = Flights(registry.transport.tasks, registry.max_staleness)

    async def dispatch(self, request: Request) -> Answer | Reply | Shared:
        target = request.target
        if target is None or request.streaming:
            return await self._transport.send(request)
        if not request.is_read:
            return await self._write(request, target)
        if request.method != "GET" or target.subresource is not None:
            return await self._transport.send(request)
        return await self._read(request, parse_read(request, target))

    async def discovery_document(self, request: Request, path: str) -> bytes | None:
        """The cached answer to one of DynamicClient's discovery requests, if this is one."""
        plain = request.own_credentials and has_plain_headers(request.headers)
        if not plain or request.method != "GET" or request.query or bypassing.get():
            return None
        return await self._registry.discovery._document(path)

    async def _read(self, request: Request, read: Read) -> Answer | Reply | Shared:
        began = time.monotonic()
        timeout = total_seconds(request.timeout)
        outcome = "bypassed" if bypassing.get() else await self._reader.answer(read, timeout)
        if not isinstance(outcome, str):
            self.hits += 1
            self._flights.close_boarding(read.target)
            return outcome
        self.live_reads[outcome] += 1
        request.buffered |= self._caching
        if outcome in ("stale", "syncing"):
            send = lambda: self._read_live(request, read)  # noqa: E731
            return Shared(await self._flights.share(request, read.target, send))
        if isinstance(request.timeout, int | float) and request.timeout:
            request.timeout = max(request.timeout - (time.monotonic() - began), 0.001)
        reply = await self._read_live(request, read)
        wanted = outcome in ("not_cached", "too_large")
        if self._automatic is not None and wanted and not self._transport.tasks.closed:
            self._automatic.note_live_read(read, reply)
        return reply

    async def _read_live(self, request: Request, read: Read) -> Reply:
        if not self._caching:
            return await self._transport.send(request)
        observation = ReadObservation(self._registry, read)
        reply = await self._transport.send(request)
        observation.finish(request, reply)
        self._flights.close_boarding(read.target)
        return reply

    async def _write(self, request: Request, target: Target) -> Reply:
        observation = self._caching and WriteObservation.of(self._registry, request, target)
        request.buffered |= bool(observation)
        reply = None
        try:
            reply = await self._transport.send(request)
            return reply
        finally:
            if observation:
                observation.finish(reply)
                self._flights.close_boarding(observation.target)
            if target.plural in _CHANGES_DISCOVERY:
                self._registry.discovery._invalidate()
