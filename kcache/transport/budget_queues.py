"""Makes one client's writes wait for their budgets and quotas, and counts the waits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import NamedTuple

from kcache.transport.budget_rates import RateLimiter, WriteQueue
from kcache.transport.budget_scopes import Scope
from kcache.transport.budgets import WriteBudget, WriteBudgetError, WriteQueueFullError
from kcache.transport.limiters import FairSemaphore
from kcache.transport.messages import Request
from kcache.transport.quotas import OpenInformer, Quota, QuotaLimiter
from kcache.transport.statistics import QuotaStatistics
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util import clock
from kcache.util.runtime import Runtime

# A quota that takes longer than this to decide has delayed the create.
_NO_DELAY = 0.001


class _StartedQuota(NamedTuple):
    """A quota's limiter, and the queue that brings it one create at a time."""

    limiter: QuotaLimiter
    queue: FairSemaphore


class BudgetQueues:
    """The queues of one client's `write_budgets`."""

    def __init__(
        self,
        scopes: Iterable[Scope],
        informer: OpenInformer | None,
        runtime: Runtime,
        logger: LongWaitLogger,
    ) -> None:
        self.queued = self.delayed = self.rejected = 0
        self.seconds_waited = 0.0
        self._informer = informer
        self._runtime = runtime
        self._logger = logger
        self._rates = {
            scope: RateLimiter(scope.budget, runtime, logger)
            for scope in scopes
            if isinstance(scope.budget, WriteBudget)
        }
        self._queues: dict[tuple[tuple[Scope, ...], bool], WriteQueue] = {}
        self._quotas: dict[Scope, _StartedQuota] = {}

    @contextlib.asynccontextmanager
    async def turn(
        self, scopes: tuple[Scope, ...], size: int, *, is_retry: bool
    ) -> AsyncIterator[None]:
        """Wait until these WriteBudgets allow a write. The next waits until the block ends."""
        if not is_retry:
            self._check_room(scopes)
        rates = [self._rates[scope] for scope in scopes]
        # Retries have a queue of their own, so that they do not start again behind a whole batch.
        queue = self._queues.get((scopes, is_retry))
        if queue is None:
            queue = self._queues[scopes, is_retry] = WriteQueue(rates, self._runtime)
        cause = next((each.cause for each in rates if not each.has_tokens(size)), None)
        if cause is None and any(scope.queued for scope in scopes):
            cause = rates[0].cause
        began = clock.now()
        self.delayed += cause is not None
        try:
            with self._queued_for(scopes):
                await queue.enter(size)
        finally:
            if cause is not None:
                self._note_wait(clock.now() - began, cause)
        try:
            yield
        finally:
            queue.leave()

    def limiter_of(self, scope: Scope, quota: Quota) -> QuotaLimiter:
        """Starts the quota if need be, so a client that creates nothing watches nothing."""
        if scope not in self._quotas:
            if self._informer is None:
                raise WriteBudgetError(f"the write was not sent: {quota} needs informers")
            limiter = quota.start(self._informer, self._runtime)
            self._quotas[scope] = _StartedQuota(limiter, FairSemaphore(self._runtime))
        return self._quotas[scope].limiter

    async def pass_quota(self, scope: Scope, request: Request) -> None:
        """Wait until a started quota allows a create."""
        self._check_room([scope])
        limiter, queue = self._quotas[scope]
        began = clock.now()
        try:
            with self._queued_for([scope]):
                async with queue:
                    await limiter.admit(request)
        finally:
            if (seconds := clock.now() - began) > _NO_DELAY:
                self.delayed += 1
                self._note_wait(seconds, Cause(scope, f"{scope.budget}: {limiter.cause()}"))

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
