"""The one class that a program has to change."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from types import EllipsisType, MappingProxyType
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from kubernetes_asyncio.client import Configuration

from kcache.client.dispatcher import Dispatcher
from kcache.client.options import CacheEntry, parse_cache_option
from kcache.client.seam import Seam
from kcache.client.statistics import Statistics
from kcache.discovery.discovery import Discovery
from kcache.discovery.disk import default_folder
from kcache.informers.holding import Holding, ScopeOptions, parse_scopes
from kcache.informers.informer import Informer
from kcache.informers.intake import Transform
from kcache.informers.lister import Lister
from kcache.informers.registry import Registry
from kcache.transport.budgets import WriteBudget
from kcache.transport.throttle import Throttle
from kcache.transport.transport import Transport
from kcache.util.asyncio_runtime import AsyncioRuntime
from kcache.util.checks import check_count, check_function, check_seconds
from kcache.util.tasks import clean_up

T = TypeVar("T")

_ADAPTIVE = Throttle()


class ApiClient(Seam):
    """A kubernetes-asyncio `ApiClient` whose gets and lists come from caches where they can.

    The first five arguments are the stock client's. Times are seconds.

    :param cache: `"auto"`, None, or a list of resources, `Cached` entries and perhaps `"auto"`.
    :param max_staleness: how long a cache may go without word from the server and still answer.
    :param trust_misses: answer 404 from the cache, without asking the server to confirm.
    :param sync_timeout: how long anything waits for a cache's first list.
    :param retries: how often a request is sent again, where that is safe.
    :param request_timeout: `_request_timeout` for calls that give none; watches and followed logs
        are exempt.
    :param throttle: how requests are held back under overload; None turns that off.
    :param write_budgets: ceilings on the rate of writes.
    :param discovery_cache: a folder; None for memory only. By default, the user's cache folder.
    """

    def __init__(
        self,
        configuration: Configuration | None = None,
        header_name: str | None = None,
        header_value: str | None = None,
        cookie: str | None = None,
        pool_threads: int = 1,
        *,
        cache: CacheEntry | Iterable[CacheEntry] | None = "auto",
        max_staleness: float = 90,
        trust_misses: bool = False,
        sync_timeout: float = 60,
        retries: int = 10,
        request_timeout: float | None = None,
        throttle: Throttle | None = _ADAPTIVE,
        write_budgets: Sequence[WriteBudget] = (),
        discovery_cache: str | os.PathLike[str] | EllipsisType | None = ...,
    ) -> None:
        # All is checked before the stock constructor opens a session that nobody could close.
        cached, auto = parse_cache_option(cache)
        check_seconds("max_staleness", max_staleness, endless=True)
        check_seconds("sync_timeout", sync_timeout, endless=True)
        if request_timeout is not None:
            check_seconds("request_timeout", request_timeout)
        check_count("retries", retries, least=0)
        if not isinstance(throttle, Throttle | None):
            raise TypeError(f"throttle must be a kcache.Throttle or None, not {throttle!r}")
        budgets = tuple(write_budgets) if isinstance(write_budgets, Iterable) else None
        if budgets is None or not all(isinstance(budget, WriteBudget) for budget in budgets):
            raise TypeError("write_budgets must be a list of kcache.WriteBudget")
        folder = default_folder() if discovery_cache is ... else discovery_cache
        if not isinstance(folder, str | os.PathLike | None):
            raise TypeError(f"discovery_cache must be a folder's path or None, not {folder!r}")
        self._tasks = AsyncioRuntime()
        super().__init__(configuration, header_name, header_value, cookie, pool_threads)
        assert self._connections is not None
        self._request_timeout = request_timeout
        self._transport = Transport(
            self._connections,
            self._tasks,
            self.default_headers,
            retries=retries,
            throttle=throttle,
            write_budgets=budgets,
        )
        self.discovery = Discovery(self._transport, cache_folder=folder)
        self._transport.resolve = self.discovery.resolve
        self._registry = Registry(
            self._transport, self.discovery, max_staleness=max_staleness, sync_timeout=sync_timeout
        )
        self._dispatcher = Dispatcher(self._registry, cached, auto, trust_misses=trust_misses)

    @overload
    def informer(
        self, resource: type[T], *, raw: Literal[False] = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[T]: ...
    @overload
    def informer(
        self, resource: str | type, *, raw: Literal[True], **scope: Unpack[ScopeOptions]
    ) -> Informer[dict[str, Any]]: ...
    @overload
    def informer(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Informer[Any]: ...
    def informer(
        self,
        resource: str | type,
        *,
        raw: bool = False,
        namespace: str | Iterable[str] | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        metadata_only: bool = False,
        transform: Transform | None = None,
    ) -> Informer[Any]:
        """Start a list-and-watch, or share the one that has these arguments.

        :param resource: a model class, or a name in any of kubectl's spellings.
        :param raw: give camelCase dicts in place of models, as for custom resources.
        :param namespace: one, several (with a watch for each), or None for all.
        :param metadata_only: fetch and keep nothing but `metadata`.
        :param transform: takes each object as a dict and returns the dict to store.
        """
        if transform is not None:
            check_function("transform", transform)
        scopes = parse_scopes(namespace, label_selector, field_selector)
        holding = Holding(
            self._registry, resource, scopes, metadata_only=metadata_only, transform=transform
        )
        return Informer(holding, raw=raw)

    @overload
    async def lister(
        self, resource: type[T], *, raw: Literal[False] = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[T]: ...
    @overload
    async def lister(
        self, resource: str | type, *, raw: Literal[True], **scope: Unpack[ScopeOptions]
    ) -> Lister[dict[str, Any]]: ...
    @overload
    async def lister(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[Any]: ...
    async def lister(
        self, resource: str | type, *, raw: bool = False, **scope: Unpack[ScopeOptions]
    ) -> Lister[Any]:
        """A synced view of a resource. Takes the arguments of `informer`, and shares its watch."""
        return await self.informer(resource, raw=raw, **scope).__aenter__()

    async def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first list of every `cache` entry and open informer, or raise why not."""
        self._tasks.check_usable()
        await self._registry.wait_synced(self._deadline(timeout))

    async def wait_caught_up(self, timeout: float | None = None) -> None:
        """Wait until every cache holds what the server holds now, and handlers have seen it.

        Meant for tests: it costs a metadata-only list for each cache.
        """
        self._tasks.check_usable()
        await self._registry.wait_caught_up(self._deadline(timeout))

    def statistics(self) -> Statistics:
        """A frozen snapshot. Unlike all else, it may be taken from any thread."""
        sent = self._transport.statistics()
        return Statistics(
            hits=self._dispatcher.hits,
            live_reads=MappingProxyType(dict(self._dispatcher.live_reads)),
            informers=self._registry.statistics(),
            requests=sent.requests,
            retries=sent.retries,
            throttle=sent.throttle,
            writes=sent.writes,
        )

    async def close(self) -> None:
        """End every watch, task and connection, even if cancelled meanwhile. Safe to call again."""
        self._tasks.check_caller()
        await clean_up(
            self._registry.close, self._tasks.close, self._transport.close, super().close
        )
        await asyncio.sleep(0)  # Aborted sockets close on the loop's next turn.

    async def __aenter__(self) -> Self:
        self._tasks.check_usable()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await self.close()

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._registry.sync_timeout if timeout is None else timeout)
