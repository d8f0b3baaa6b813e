"""One caller's hold on the informers of a resource, from before discovery knows its name."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from kcache.discovery.discovery import Discovery
from kcache.errors import Error, SyncTimeoutError, UnknownResourceError, UsageError
from kcache.informers.failures import Attempts, explain
from kcache.informers.pool import InformerPool
from kcache.informers.scopes import Transform, name_of
from kcache.informers.shared import Interest, SharedInformer
from kcache.informers.statistics import InformerStatistics
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.log import get_logger
from kcache.util.tasks import Signal, Tasks, cancel, clean_up

_log = get_logger("kcache.informers")


class Dependent(Protocol):
    """A subscriber, as the handle that it belongs to sees it."""

    def attach(self, informers: list[SharedInformer]) -> None: ...
    def push_error(self, error: Error) -> None: ...
    def cancel(self) -> None: ...
    async def close(self) -> None: ...
    async def wait_handled(self, timeout: float) -> None: ...


class Wanted(NamedTuple):
    """What a program has asked to have watched."""

    resource: str | type
    scopes: tuple[Query, ...]
    metadata_only: bool = False
    transform: Transform | None = None


class InformerHandle:
    """Resolves a resource's name in the background, and then holds an informer for each scope."""

    def __init__(
        self,
        wanted: Wanted,
        pool: InformerPool,
        discovery: Discovery,
        transport: Transport,
        tasks: Tasks,
        *,
        sync_timeout: float,
        on_close: Callable[[InformerHandle], object],
        prepare: Callable[[Resource], Awaitable[None]] | None = None,
    ) -> None:
        self.wanted = wanted
        self.name = name_of(wanted.resource)
        self.tasks = tasks
        self.resource: Resource | None = None
        """Set once discovery has answered, even if the resource then cannot be watched."""
        self.informers: list[SharedInformer] = []
        """One for each scope; empty until the name is resolved."""
        self.closed = False
        self.dependents: dict[Dependent, None] = {}
        self._signal = Signal()
        self.attempts = Attempts(self._signal, transport)
        self._pool = pool
        self._discovery = discovery
        self._backend = transport.backend
        self._sync_timeout = sync_timeout
        self._on_close = on_close
        self._prepare = prepare
        self._when_resolved: list[Callable[[], None]] = []
        self._late_error: Error | None = None
        """From a call that could not be checked when it was made. Every later use raises it."""
        self._task: asyncio.Task[None] | None = None
        self.keep_running()

    def __str__(self) -> str:
        namespaced = self.resource is None or self.resource.namespaced
        where = " and ".join(each.describe(namespaced=namespaced) for each in self.wanted.scopes)
        return f"{self.resource or self.name} {where}"

    def keep_running(self) -> None:
        """Raises UsageError if this is closed, or used from the wrong event loop."""
        self.tasks.check_usable()
        if self.closed:
            raise UsageError(f"the informer for {self} is closed")
        if self._late_error is not None:
            raise self._late_error.copy()
        if not self.informers and (self._task is None or self._task.done()):
            self._task = self.tasks.spawn(self._resolve(), f"resolve {self.name}")
        for informer in self.informers:
            informer.keep_running()

    def when_resolved(self, callback: Callable[[], None]) -> None:
        if self.informers:
            callback()
        else:
            self._when_resolved.append(callback)

    def countdown(self, timeout: float | None) -> Callable[[], float]:
        return clock.countdown(self._sync_timeout if timeout is None else timeout)

    async def wait_first_attempt(self, timeout: float) -> None:
        self.keep_running()
        attempts = self.attempts
        await self._signal.until(
            lambda: self.informers or attempts.failures or self.closed, timeout
        )

    async def wait_resolved(self, timeout: float) -> None:
        self.keep_running()
        await self.attempts.wait_for(lambda: self.informers or self.closed, timeout)
        self.keep_running()
        if not self.informers:
            cause = self.attempts.error or "the server has not answered discovery"
            raise SyncTimeoutError(f"{self} did not sync in time: {cause}")

    async def wait_synced(self, timeout: float | None = None) -> None:
        left = self.countdown(timeout)
        await self.wait_resolved(left())
        for informer in self.informers:
            await informer.wait_synced(left())

    async def close(self) -> None:
        if self.closed:
            return
        self.tasks.check_caller()
        self.closed = True
        self._on_close(self)
        self._signal.notify()
        if self._task is not None:
            self._task.cancel()
        dependents = list(self.dependents)
        for dependent in dependents:
            dependent.cancel()  # All at once, or one could run on and find its informer closed.
        try:
            await clean_up(*(dependent.close for dependent in dependents))
        finally:
            informers, self.informers = self.informers, []
            await self._pool.release(self, *informers)
        await cancel(self._task)

    def unresolved_statistics(self) -> list[InformerStatistics]:
        error = self.attempts.error
        return [
            InformerStatistics(
                resource=str(self.resource or self.name),
                scope=scope.describe(),
                last_error=None if error is None else str(error),
                errors=self.attempts.failures,
            )
            for scope in (() if self.informers else self.wanted.scopes)
        ]

    async def _resolve(self) -> None:
        """Keeps trying, since an operator may start before its CRD is installed."""
        while not self.informers:
            try:
                resource = await self._discovery.resolve(self.wanted.resource)
                if self._prepare is not None:
                    await self._prepare(resource)
                self._acquire(resource)
            except Exception as cause:
                await self._failed(explain(cause, str(self), self._backend))
        self.attempts.succeeded()
        for callback in self._when_resolved:
            try:
                callback()
            except Error as error:
                self._late_error = error
        self._when_resolved.clear()
        for dependent in list(self.dependents):
            dependent.attach(self.informers)
        self._signal.notify()

    async def _failed(self, error: Error) -> None:
        if isinstance(error, UnknownResourceError):
            error = UnknownResourceError(f"cannot list and watch {self}: {error}")
        if str(error) != str(self.attempts.error):
            _log.warning("informer cannot start", error=str(error))
        self.attempts.failed(error)
        for dependent in list(self.dependents):
            dependent.push_error(error)
        # A resource that is known but cannot be watched is tried again only when asked.
        await self.attempts.back_off(at_least=math.inf if self.resource else 0)

    def _acquire(self, resource: Resource) -> None:
        self.resource, wanted = resource, self.wanted
        self.informers = [
            self._pool.acquire(
                self,
                Interest(wanted.resource),
                resource,
                scope,
                metadata_only=wanted.metadata_only,
                transform=wanted.transform,
            )
            for scope in wanted.scopes
        ]
