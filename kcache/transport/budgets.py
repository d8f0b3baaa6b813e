"""Write budgets: ceilings on what a client asks etcd to store, and the queues that keep them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from kcache.errors import Error, WriteBudgetError, WriteQueueFullError
from kcache.objects.queries import is_namespace
from kcache.objects.resources import DEFINING_GROUPS, Resource, stored_as, version_and_kind
from kcache.transport.messages import Request
from kcache.transport.quotas import OpenInformer, Quota, QuotaLimiter
from kcache.transport.rates import Rate, RateQueue, limiter
from kcache.transport.statistics import QuotaStatistics
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util import clock
from kcache.util.checks import check_burst, check_count, check_rate
from kcache.util.tasks import Signal, Tasks


@dataclass(frozen=True, slots=True)
class WriteBudget:
    """A ceiling on writes: all of a client's, or those to one resource, one namespace or both.

    The excess waits in order. These are only settings: each client that is given them keeps its
    own count.

    Each POST, PUT, PATCH and DELETE pays, again for each retry; deleting a collection is one write.
    Dry runs, token requests, reviews and proxied calls store nothing, and are free. A write that is
    larger than the burst waits until it has paid in full.

    Args:
        resource: A model class, or a name in any of kubectl's spellings. It covers every version
            and subresource. By default, all resources but Leases.
        namespace: One namespace; by default all.
        writes_per_second: A budget needs this, `bytes_per_second`, or both.
        bytes_per_second: Counts the bodies of requests.
        burst: How many writes may go at once; one second's worth by default.
        burst_bytes: How many bytes may go at once; one second's worth by default.
        max_queued: With this many writes waiting, the next raises WriteQueueFullError.
    """

    resource: str | type | None = None
    _: KW_ONLY
    namespace: str | None = None
    writes_per_second: float | None = None
    bytes_per_second: float | None = None
    burst: int | None = None
    burst_bytes: int | None = None
    max_queued: int = 100_000

    def __post_init__(self) -> None:
        if isinstance(self.resource, type):
            version_and_kind(self.resource)
        elif not isinstance(self.resource, str | None):
            raise TypeError(
                "a write budget's resource is a model class such as V1Pod, a string such as"
                f" 'widgets.example.com', or None for all, not {self.resource!r}"
            )
        if self.resource == "":
            raise ValueError("a write budget's resource cannot be empty; None means all")
        if self.namespace is not None and not (
            isinstance(self.namespace, str) and is_namespace(self.namespace)
        ):
            raise ValueError(f"{self.namespace!r} cannot name a namespace; None means all")
        check_rate("writes_per_second", self.writes_per_second)
        check_rate("bytes_per_second", self.bytes_per_second)
        if self.writes_per_second is None and self.bytes_per_second is None:
            raise ValueError("a write budget needs writes_per_second, bytes_per_second or both")
        check_burst("burst", self.burst, "writes_per_second", self.writes_per_second)
        check_burst("burst_bytes", self.burst_bytes, "bytes_per_second", self.bytes_per_second)
        check_count("max_queued", self.max_queued)

    def __str__(self) -> str:
        rates = ((self.writes_per_second, "writes"), (self.bytes_per_second, "bytes"))
        amount = " and ".join(f"{rate:,.10g} {unit}" for rate, unit in rates if rate)
        what = getattr(self.resource, "__name__", self.resource) or "all resources"
        where = f" in namespace {self.namespace}" if self.namespace else ""
        return f"the write budget of {amount} a second for {what}{where}"


Resolve = Callable[[str | type], Awaitable[Resource]]


class Scope:
    """The writes that one budget covers."""

    def __init__(self, budget: WriteBudget | Quota) -> None:
        self.budget = budget
        self.queued = 0
        """How many of them wait now."""
        self._stored_as: tuple[str, str] | None = None

    @property
    def is_resolved(self) -> bool:
        return self.budget.resource is None or self._stored_as is not None

    async def resolve(self, resolve: Resolve | None) -> None:
        if self.budget.resource is None or self.is_resolved:
            return
        if resolve is None:
            raise WriteBudgetError("there is no discovery to find its resource")
        resource = await resolve(self.budget.resource)
        if self.budget.namespace and not resource.namespaced:
            raise WriteBudgetError(f"{resource} are not in any namespace")
        self._stored_as = stored_as(resource.group, resource.plural)

    def covers(self, request: Request) -> bool:
        budget, target = self.budget, request.target
        if target is None:
            return budget.resource is None and budget.namespace is None
        if budget.namespace not in (None, target.namespace):
            return False
        if isinstance(budget, Quota) and not request.may_create:
            return False
        if budget.resource is None:
            # A renewal that waited behind a batch of writes would lose its lease.
            return not request.is_lease
        return self._stored_as == stored_as(target.group, target.plural)


class Scopes:
    """The scopes of all budgets. The first write resolves their names, and others wait for it."""

    def __init__(self, budgets: Iterable[WriteBudget | Quota], resolve: Resolve | None) -> None:
        self.all = [Scope(budget) for budget in budgets]
        self._resolve = resolve
        self._attempt_ended = Signal()
        self._is_resolving = False
        self._attempts_ended = 0
        self._waiting = 0
        self._failure: Error | None = None

    async def covering(self, request: Request) -> tuple[Scope, ...]:
        """The budgets that a write must pass. Raises while one names no known resource."""
        try:
            await self._wait_until_resolved()
        except Error:
            # The program must keep its lease, and may be about to install the missing resource.
            target = request.target
            if not (request.is_lease or (target and target.group in DEFINING_GROUPS)):
                raise
        return tuple(scope for scope in self.all if scope.covers(request))

    async def _wait_until_resolved(self) -> None:
        earlier_failure = self._failure
        if self._waiting and not self._is_resolving:
            # Earlier writes have been woken but have not run yet, and must not be overtaken.
            await self._wait(asyncio.sleep(0))
        while not all(scope.is_resolved for scope in self.all):
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure.copy()
            if self._is_resolving:
                await self._wait(self._end_of_attempt())
            else:
                await self._resolve_all()

    async def _end_of_attempt(self) -> None:
        ended = self._attempts_ended
        await self._attempt_ended.until(lambda: self._attempts_ended > ended)

    async def _wait(self, waiting: Awaitable[object]) -> None:
        self._waiting += 1
        try:
            await waiting
        finally:
            self._waiting -= 1

    async def _resolve_all(self) -> None:
        failure, self._is_resolving = None, True
        try:
            for scope in self.all:
                try:
                    await scope.resolve(self._resolve)
                except Error as error:  # The other budgets must still hold for the writes that go.
                    failure = failure or _not_applicable(scope, error)
            self._failure = failure
        finally:
            self._is_resolving = False
            self._attempts_ended += 1
            self._attempt_ended.notify()


def _not_applicable(scope: Scope, error: Error) -> Error:
    message = f"the write was not sent: cannot apply {scope.budget}: {error}"
    # Never a 404, which callers of a delete take for success.
    if isinstance(error, LookupError) or getattr(error, "status", None) == 404:
        return WriteBudgetError(message)
    twin = error.copy()
    twin.args = (message,)
    return twin


# A quota that takes longer than this to decide has delayed the create.
_NO_DELAY = 0.001


class _StartedQuota(NamedTuple):
    """A quota's limiter, and the queue that brings it one create at a time."""

    limiter: QuotaLimiter
    queue: asyncio.Semaphore


class BudgetQueues:
    """The queues of one client's `write_budgets`."""

    def __init__(
        self,
        scopes: Iterable[Scope],
        informer: OpenInformer | None,
        tasks: Tasks,
        logger: LongWaitLogger,
    ) -> None:
        self.queued = self.delayed = self.rejected = 0
        self.seconds_waited = 0.0
        self._informer = informer
        self._tasks = tasks
        self._logger = logger
        self._rates = {
            scope: _rate_of(scope.budget, logger)
            for scope in scopes
            if isinstance(scope.budget, WriteBudget)
        }
        self._queues: dict[tuple[tuple[Scope, ...], bool], RateQueue] = {}
        self._quotas: dict[Scope, _StartedQuota] = {}

    @contextlib.asynccontextmanager
    async def turn(
        self, scopes: tuple[Scope, ...], size: int, *, is_retry: bool
    ) -> AsyncIterator[None]:
        """Wait until these WriteBudgets allow a write. The next waits until the block ends."""
        if not is_retry:
            self._check_room(scopes)
        # Retries have a queue of their own, so that they do not start again behind a whole batch.
        if (queue := self._queues.get((scopes, is_retry))) is None:
            queue = self._queues[scopes, is_retry] = RateQueue([self._rates[s] for s in scopes])
        began, cause = clock.now(), queue.obstacle(size)
        self.delayed += cause is not None
        async with contextlib.AsyncExitStack() as turn:
            try:
                with self._queued_for(scopes):
                    await turn.enter_async_context(queue.turn(size))
            finally:
                if cause is not None:
                    self._note_wait(clock.now() - began, cause)
            yield

    def limiter_of(self, scope: Scope, quota: Quota) -> QuotaLimiter:
        """Starts the quota if need be, so a client that creates nothing watches nothing."""
        if scope not in self._quotas:
            if self._informer is None:
                raise WriteBudgetError(f"the write was not sent: {quota} needs informers")
            started = quota.start(self._informer, self._tasks)
            self._quotas[scope] = _StartedQuota(started, asyncio.Semaphore())
        return self._quotas[scope].limiter

    async def pass_quota(self, scope: Scope, request: Request) -> None:
        """Wait until a started quota allows a create."""
        self._check_room([scope])
        quota, queue = self._quotas[scope]
        began = clock.now()
        try:
            with self._queued_for([scope]):
                async with queue:
                    await quota.admit(request)
        finally:
            if (seconds := clock.now() - began) > _NO_DELAY:
                self.delayed += 1
                self._note_wait(seconds, Cause(scope, f"{scope.budget}: {quota.cause()}"))

    def quota_statistics(self) -> tuple[QuotaStatistics, ...]:
        return tuple(
            dataclasses.replace(started.limiter.statistics(), waiting=scope.queued)
            for scope, started in dict(self._quotas).items()
        )

    def _check_room(self, scopes: Sequence[Scope]) -> None:
        for scope in scopes:
            if scope.queued >= scope.budget.max_queued:
                self.rejected += 1
                raise WriteQueueFullError(
                    f"the write was not sent: {scope.queued} others already wait for"
                    f" {scope.budget}; submit fewer at once, or raise max_queued"
                )

    @contextlib.contextmanager
    def _queued_for(self, scopes: Sequence[Scope]) -> Iterator[None]:
        self.queued += 1
        for scope in scopes:
            scope.queued += 1
        try:
            yield
        finally:
            self.queued -= 1
            for scope in scopes:
                scope.queued -= 1

    def _note_wait(self, seconds: float, cause: Cause) -> None:
        self.seconds_waited += seconds
        if seconds > LONG_WAIT:
            self._logger.log(cause)


def _rate_of(budget: WriteBudget, logger: LongWaitLogger) -> Rate:
    writes = limiter(budget.writes_per_second, budget.burst)
    size = limiter(budget.bytes_per_second, budget.burst_bytes)
    return Rate(Cause(budget, str(budget)), logger, writes, size)
