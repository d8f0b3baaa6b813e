"""One user's hold on the caches for a resource: resolves its name, shares them, lets them go."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypedDict

from kcache.errors import Error, SyncTimeoutError, UnknownResourceError, UsageError
from kcache.informers.cache import Cache
from kcache.informers.intake import Transform
from kcache.informers.registry import Registry
from kcache.informers.source import explain, is_refusal
from kcache.informers.statistics import InformerStatistics
from kcache.informers.waiting import Attempts
from kcache.objects.queries import Query, is_namespace
from kcache.objects.resources import Resource, version_and_kind
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, cancel, clean_up

_log = get_logger(__name__)


class Dependent(Protocol):
    def _attach(self, caches: list[Cache]) -> None: ...
    def _push_error(self, error: Error) -> None: ...
    def cancel(self) -> None: ...
    async def close(self) -> None: ...


class ScopeOptions(TypedDict, total=False):
    """The options of `ApiClient.informer` that say what is watched and kept."""

    namespace: str | Iterable[str] | None
    label_selector: str | None
    field_selector: str | None
    metadata_only: bool
    transform: Transform | None


def parse_scopes(
    namespace: str | Iterable[str] | None, label_selector: str | None, field_selector: str | None
) -> tuple[Query, ...]:
    """One scope for each namespace, as a watch covers either one or all."""
    scope = Query.parse(None, label_selector, field_selector)
    if namespace is None:
        return (scope,)
    names = {namespace} if isinstance(namespace, str) else set(namespace)
    if not names:
        raise ValueError("the set of namespaces is empty; pass namespace=None for all of them")
    for name in names:
        if not (isinstance(name, str) and is_namespace(name)):
            raise ValueError(f"{name!r} is not a namespace name; pass namespace=None for all")
    return tuple(scope._replace(namespace=name) for name in sorted(names))


def name_of(resource: str | type) -> str:
    """How to speak of a resource before discovery has been asked. Rejects what cannot be one."""
    if isinstance(resource, type):
        version_and_kind(resource)
        return resource.__name__
    if not isinstance(resource, str):
        raise TypeError(
            "name a resource by a model class such as V1Pod or a string such as"
            f" 'widgets.example.com', not by a {type(resource).__name__}"
        )
    return resource


class Holding:
    def __init__(
        self,
        registry: Registry,
        resource: str | type,
        scopes: tuple[Query, ...],
        *,
        metadata_only: bool = False,
        transform: Transform | None = None,
        prepare: Callable[[Resource], Awaitable[None]] | None = None,
    ) -> None:
        self.registry = registry
        self.wanted = resource
        self.name = name_of(resource)
        self.scopes = scopes
        self.resource: Resource | None = None
        """Set once discovery has answered, even if the resource then cannot be watched."""
        self.caches: list[Cache] = []
        """One for each scope; empty until the name is resolved."""
        self.closed = False
        self.dependents: dict[Dependent, None] = {}
        self.on_resolved: list[Callable[[], None]] = []
        self._late_error: Error | None = None
        """From a call that could not be checked when it was made. Every later use raises it."""
        self._metadata_only = metadata_only
        self._transform = transform
        self._prepare = prepare
        self._signal = Signal()
        self.attempts = Attempts(self._signal)
        self._task: asyncio.Task[None] | None = None
        self.keep_running()
        registry.holders[self] = None

    def __str__(self) -> str:
        namespaced = self.resource is None or self.resource.namespaced
        where = " and ".join(scope.describe(namespaced=namespaced) for scope in self.scopes)
        return f"{self.resource or self.name} {where}"

    def keep_running(self) -> None:
        """Raises UsageError if this is closed, or used from the wrong event loop."""
        tasks = self.registry.transport.tasks
        tasks.check_usable()
        if self.closed:
            raise UsageError(f"the informer for {self} is closed")
        if self._late_error is not None:
            raise self._late_error.copy()
        if not self.caches and (self._task is None or self._task.done()):
            self._task = tasks.spawn(self._resolve(), f"resolve {self.name}")
        for cache in self.caches:
            cache.keep_running()

    async def wait_first_attempt(self, timeout: float) -> None:
        self.keep_running()
        await self._signal.until(lambda: self.caches or self.attempts.count or self.closed, timeout)

    async def wait_resolved(self, timeout: float) -> None:
        self.keep_running()
        await self.attempts.wait_for(lambda: self.caches or self.closed, timeout)
        self.keep_running()
        if not self.caches:
            cause = self.attempts.error or "the server has not answered discovery"
            raise SyncTimeoutError(f"{self} did not sync in time: {cause}")

    async def wait_synced(self, timeout: float | None = None) -> None:
        timeout = self.registry.sync_timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        await self.wait_resolved(timeout)
        for cache in self.caches:
            await cache.wait_synced(max(deadline - time.monotonic(), 0))

    async def close(self) -> None:
        if self.closed:
            return
        self.registry.transport.tasks.check_caller()
        self.closed = True
        del self.registry.holders[self]
        self._signal.notify()
        if self._task is not None:
            self._task.cancel()
        dependents = list(self.dependents)
        for dependent in dependents:
            dependent.cancel()  # All at once, or one could run on and find its informer closed.
        try:
            await clean_up(*(dependent.close for dependent in dependents))
        finally:
            caches, self.caches = self.caches, []
            await self.registry.release(*caches)
        await cancel(self._task)

    def unresolved_statistics(self) -> list[InformerStatistics]:
        error = self.attempts.error
        return [
            InformerStatistics(
                resource=str(self.resource or self.name),
                scope=scope.describe(),
                last_error=None if error is None else str(error),
                errors=self.attempts.count,
            )
            for scope in (() if self.caches else self.scopes)
        ]

    async def _resolve(self) -> None:
        """Keeps trying, since an operator may start before its CRD is installed."""
        while not self.caches:
            try:
                resource = await self.registry.discovery.resolve(self.wanted)
                if self._prepare is not None:
                    await self._prepare(resource)
                self._acquire(resource)
            except Exception as cause:
                error = explain(cause, str(self))
                if isinstance(error, UnknownResourceError):
                    error = UnknownResourceError(f"cannot list and watch {self}: {error}")
                if str(error) != str(self.attempts.error):
                    _log.warning("informer cannot start", error=str(error))
                self.attempts.failed(error, refused=is_refusal(error))
                for dependent in list(self.dependents):
                    dependent._push_error(error)
                # A resource that is known but cannot be watched is tried again only when asked.
                await self.attempts.back_off(at_least=math.inf if self.resource else 0)
        self.attempts.succeeded()
        for callback in self.on_resolved:
            try:
                callback()
            except Error as error:
                self._late_error = error
        for dependent in list(self.dependents):
            dependent._attach(self.caches)
        self._signal.notify()

    def _acquire(self, resource: Resource) -> None:
        self.resource = resource
        self.caches = [
            self.registry.acquire(
                resource, scope, metadata_only=self._metadata_only, transform=self._transform
            )
            for scope in self.scopes
        ]
