"""Sends requests: within budgets and the throttle, and with safe retries."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from kcache.errors import UsageError
from kcache.objects.paths import Target, parse_path
from kcache.transport.backend import Backend, Sender
from kcache.transport.budgets import BudgetQueues, Resolve, Scope, Scopes, WriteBudget
from kcache.transport.calls import Call, summary
from kcache.transport.counters import Counters
from kcache.transport.messages import Request, Response
from kcache.transport.quotas import OpenInformer, Quota
from kcache.transport.retries import (
    RetryReason,
    delay_before,
    reason_in_failure,
    reason_in_response,
)
from kcache.transport.statistics import ThrottleStatistics, TransportStatistics
from kcache.transport.throttle import AdmissionQueue, Flow, Throttle
from kcache.transport.traffic import Tally, weight
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util import clock
from kcache.util.tasks import Tasks, expire, time_limit
from kcache.util.version import VERSION

# Lets an audit log tell kcache's requests from the program's.
_AGENT = f"kcache/{VERSION}"
_NO_THROTTLE = ThrottleStatistics(
    limit=None, rate=None, in_flight=0, queued=0, refusals=0, cuts=0, delayed=0, seconds_waited=0.0
)


class Transport:
    """The one way from an engine to its server, for the program's requests and kcache's own.

    A call passes its quotas once. Each attempt then passes the write budgets and the throttle, and
    goes to its sender. The transport limits the time of these waits, and the sender that of an
    attempt.

    `resolve` and `informer` come from the layers above, and only `write_budgets` use them.
    `on_overhead` is told the weight of kcache's own requests that no cache pays for.
    """

    def __init__(
        self,
        backend: Backend,
        tasks: Tasks,
        *,
        retries: int = 10,
        throttle: Throttle | None = None,
        write_budgets: Sequence[WriteBudget | Quota] = (),
        resolve: Resolve | None = None,
        informer: OpenInformer | None = None,
        tally: Tally | None = None,
        on_overhead: Callable[[int], None] = lambda weight: None,
    ) -> None:
        self.backend = backend
        self.tally = tally or Tally()
        self._on_overhead = on_overhead
        self._tasks = tasks
        self._retries = retries
        self._logger = logger = LongWaitLogger()
        self._throttle = AdmissionQueue(throttle, backend.pool_size, logger) if throttle else None
        self._scopes = Scopes(write_budgets, resolve)
        self._budgets = BudgetQueues(self._scopes.all, informer, tasks, logger)
        self._counters = Counters()
        self._in_progress: dict[asyncio.Timeout, None] = {}
        """Each call runs under one of these, so that `close` can end it."""
        self.has_been_answered = False
        """If not, the server is more likely switched off than restarting, so failures are final."""
        self._closed = False

    async def get(
        self, path: str, *, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> Response:
        """A read on kcache's own behalf. `fields` are those of Request."""
        headers = {**self.backend.default_headers, "Accept": "application/json", **(headers or {})}
        url, target = self.backend.host + path, parse_path(path)
        request = Request(method="GET", url=url, target=target, headers=headers, **fields)
        return await self.send(request)

    def charge_overhead(self, target: Target | None, requests: int, size: int) -> None:
        self.tally.spend(target, requests, size)
        self._on_overhead(weight(requests, size))

    def metered(self, request: Request) -> Request:
        """Mark a request as kcache's own, pay for it, and have its reply counted. It may raise."""
        payer, target = request.meter, request.target

        def charge(requests: int, size: int) -> None:
            if payer is None:
                self.charge_overhead(target, requests, size)
                return
            self.tally.spend(target, 0, size)  # These have come, whatever the payer says.
            payer(requests, size)
            self.tally.spend(target, requests, 0)

        charge(1, 0)
        agent = f"{request.header('User-Agent') or ''} {_AGENT}".lstrip()
        headers = {k: v for k, v in request.headers.items() if k.lower() != "user-agent"}
        return dataclasses.replace(request, headers=headers | {"User-Agent": agent}, meter=charge)

    async def send(self, request: Request, sender: Sender | None = None) -> Response:
        """The server's last reply, whatever its status. Raises only if there was none.

        Without a `sender`, the request is kcache's own, and the backend sends it.
        """
        self._tasks.check_caller()
        if self._closed:
            raise UsageError("this kcache.ApiClient is closed")
        request = request if sender else self.metered(request)
        call, response = Call(request, sender or self.backend), None
        try:
            async with time_limit(None) as until_closed:
                self._in_progress[until_closed] = None
                try:
                    response = await self._send_with_retries(call)
                    return response
                finally:
                    del self._in_progress[until_closed]
        except Exception as error:
            if self._closed and (until_closed.expired() or call.sender.classify(error)):
                raise call.closed_error() from None
            raise
        finally:
            if self._throttle and call.slot:  # It was cancelled just as it was admitted.
                self._throttle.release(call)
            for limiter in call.admitted_by:
                limiter.finished(request, response)

    def statistics(self) -> TransportStatistics:
        return TransportStatistics(
            requests=self._counters.request_statistics(),
            retries=self._counters.retry_statistics(),
            throttle=self._throttle.statistics() if self._throttle else _NO_THROTTLE,
            writes=self._counters.write_statistics(self._budgets),
        )

    async def close(self) -> None:
        """End every call with UsageError, and close the backend."""
        self._closed = True
        for each in self._in_progress:
            expire(each)
        await self.backend.close()

    async def _send_with_retries(self, call: Call) -> Response:
        request = call.request
        allowed = self._retries if request.retries is None else min(request.retries, self._retries)
        retries, may_renew = 0, True
        while True:
            began = clock.now()
            async with _within(call, call.queue_limit):
                await self._pass_budgets_and_throttle(call)
            self._counters.note_wait(request, clock.now() - began)
            if not request.is_read:
                request.guard()
            outcome, reason = await self._attempt(call)
            if may_renew and isinstance(outcome, Response) and outcome.status == 401:
                may_renew, call.last_failure = False, outcome
                call.doing = "renewing its credentials"
                async with _within(call, None):
                    is_renewed = not request.is_relayed and await call.sender.renew(outcome)
                if is_renewed:
                    self._counters.retries["credentials"] += 1
                    continue
            if reason is None or retries >= allowed:
                self._counters.exhausted += reason is not None
                if isinstance(outcome, Exception):
                    call.fail(outcome)
                return outcome
            retries += 1
            call.last_failure = outcome
            async with _within(call, None):
                await self._back_off(call, retries, reason, outcome)

    async def _pass_budgets_and_throttle(self, call: Call) -> None:
        size, is_retry = call.stored_size, call.attempts > 0
        if self._scopes.all and size is not None and not is_retry:
            for scope in await self._scopes.covering(call.request):
                if isinstance(scope.budget, Quota):
                    await self._pass_quota(call, scope, scope.budget)
                else:
                    call.budgets += (scope,)
        if not (budgets := call.budgets):
            await self._pass_throttle(call)
            return
        call.doing = lambda: "waiting for " + " and ".join(str(each.budget) for each in budgets)
        async with self._budgets.turn(budgets, size or 0, is_retry=is_retry):
            await self._pass_throttle(call)

    async def _pass_quota(self, call: Call, scope: Scope, quota: Quota) -> None:
        limiter = self._budgets.limiter_of(scope, quota)
        if limiter.covers(call.request):
            call.doing = lambda: f"waiting for {quota}: {limiter.cause()}"
            await self._budgets.pass_quota(scope, call.request)
            call.admitted_by.append(limiter)

    async def _pass_throttle(self, call: Call) -> None:
        request, throttle = call.request, self._throttle
        if throttle is None or not request.throttled or request.streaming or request.is_relayed:
            return
        call.doing = lambda: f"queued in the client: {throttle.cause().text}"
        flow = Flow(request.is_lease, request.is_read, call.attempts > 0, bool(call.budgets))
        await throttle.enter(call, flow)

    async def _attempt(self, call: Call) -> tuple[Response | Exception, RetryReason | None]:
        """Send once. Gives what came of it, and a reason if that deserves another try."""
        request, throttle = call.request, self._throttle
        response, reason, began = None, None, clock.now()
        call.doing = "waiting for the server's reply"
        call.attempts += 1
        self.tally.add("requests", request.target)
        try:
            exceeds_pool = throttle is not None and throttle.exceeds_pool(call)
            response = await call.sender.send(call.next_attempt(exceeds_pool=exceeds_pool))
            reason = reason_in_response(request, response)
        except Exception as error:
            if (failure := call.sender.classify(error)) is None:
                raise
            return error, reason_in_failure(request, failure) if self.has_been_answered else None
        finally:
            status = 0 if response is None else response.status
            self._counters.note_attempt(request, status, clock.now() - began)
            if throttle:
                throttle.leave(call, response, is_overload=reason == "overload")
        self.has_been_answered = True
        response.attempts += call.attempts - 1
        if call.stored_size is not None and response.ok:
            self._counters.note_write(request, call.stored_size, response)
        return response, reason

    async def _back_off(
        self, call: Call, retry: int, reason: RetryReason, failure: Response | Exception
    ) -> None:
        response = failure if isinstance(failure, Response) else None
        delay = delay_before(retry, response)
        call.doing = f"waiting {delay:.1f} s to be retried"
        if delay >= LONG_WAIT:
            level = logging.INFO if reason == "initializing" else logging.WARNING
            text = f"{call.request} is {call.doing}: {summary(failure)}"
            self._logger.log(Cause(reason, text, level))
        began, limit = clock.now(), call.retry_limit
        try:
            if limit is not None and began + delay > call.began + limit:
                await asyncio.sleep(max(0, call.began + limit - began))
                call.time_out("read" if response else "connect", limit)
            await asyncio.sleep(delay)
        finally:
            self._counters.seconds_before_retries += clock.now() - began
        self._counters.retries[reason] += 1


@contextlib.asynccontextmanager
async def _within(call: Call, connect: float | None) -> AsyncIterator[None]:
    """Limit a wait by what is left of the call's total timeout, and by `connect` seconds."""
    total, left = call.request.timeouts.total, call.time_left
    try:
        async with time_limit(min(left, connect or left)) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        if connect is not None and connect < left:
            call.time_out("connect", connect)
        call.time_out("total", total or 0)
