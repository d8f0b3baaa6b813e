"""Sends requests: within budgets and the throttle, with current credentials and safe retries."""

from __future__ import annotations

import dataclasses
import io
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from kcache.errors import ResponseTooLargeError, UsageError
from kcache.objects.paths import parse_path
from kcache.transport.backend import Backend
from kcache.transport.budget_queues import BudgetQueues
from kcache.transport.budget_scopes import Resolve, Scope, Scopes
from kcache.transport.budgets import WriteBudget
from kcache.transport.calls import Call, summary
from kcache.transport.counters import Counters
from kcache.transport.messages import Request, Response
from kcache.transport.quotas import OpenInformer, Quota
from kcache.transport.retries import Reason, delay_before, reason_in_failure, reason_in_response
from kcache.transport.statistics import ThrottleStatistics, TransportStatistics
from kcache.transport.throttle import AdmissionQueue, Flow, Throttle
from kcache.transport.waits import LONG_WAIT, Cause, LongWaitLogger
from kcache.util import clock
from kcache.util.guard import write_guard
from kcache.util.runtime import Runtime, Timeout

# The backend has a timer for the same deadline, and timers can be this much early.
_TIMER_ERROR = 0.02
_NO_THROTTLE = ThrottleStatistics(
    limit=None, rate=None, in_flight=0, queued=0, refusals=0, cuts=0, delayed=0, seconds_waited=0.0
)


class Transport:
    """The one way from a client to its server, for the program's requests and kcache's own.

    A call passes its quotas once. Each attempt then passes the write budgets and the throttle,
    gets the current credentials, and goes to the backend.

    `resolve` and `informer` come from the layers above, and only `write_budgets` use them.
    """

    def __init__(
        self,
        backend: Backend,
        runtime: Runtime,
        *,
        retries: int = 10,
        throttle: Throttle | None = None,
        write_budgets: Sequence[WriteBudget | Quota] = (),
        resolve: Resolve | None = None,
        informer: OpenInformer | None = None,
    ) -> None:
        self.backend = backend
        self._runtime = runtime
        self._retries = retries
        self._logger = logger = LongWaitLogger()
        self._throttle = (
            AdmissionQueue(throttle, backend.pool_size, runtime, logger) if throttle else None
        )
        self._scopes = Scopes(write_budgets, resolve, runtime)
        self._budgets = BudgetQueues(self._scopes.all, informer, runtime, logger)
        self._counters = Counters()
        self._deadlines: dict[Timeout, None] = {}
        self._closed = False

    async def get(
        self, path: str, *, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> Response:
        """A read on kcache's own behalf. `fields` are those of Request."""
        headers = {**self.backend.default_headers, "Accept": "application/json", **(headers or {})}
        url, target = self.backend.host + path, parse_path(path)
        return await self.send(
            Request(method="GET", url=url, target=target, headers=headers, **fields)
        )

    async def send(self, request: Request, backend: Backend | None = None) -> Response:
        """The server's last reply, whatever its status. Raises only if there was none.

        With another `backend`, the request uses its connections and credentials, and still counts
        against this transport's throttle and budgets.
        """
        self._runtime.check_caller()
        if self._closed:
            raise UsageError("this kcache.ApiClient is closed")
        call, response = Call(request, backend or self.backend), None
        try:
            response = await self._send_in_time(call)
            return response
        finally:
            if self._throttle and call.slot:  # It was cancelled or interrupted outside an attempt.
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
        for deadline in self._deadlines:
            deadline.expire()
        await self.backend.close()

    async def _send_in_time(self, call: Call) -> Response:
        total = call.request.timeouts.total
        try:
            # Even a call with no timeout has a deadline, so that `close` can bring it forward.
            async with self._runtime.timeout(total) as deadline:
                self._deadlines[deadline] = None
                try:
                    return await self._send_with_retries(call)
                finally:
                    del self._deadlines[deadline]
        except Exception as error:
            failure = "timeout" if deadline.expired() else call.backend.classify(error)
            if self._closed and failure is not None:
                raise call.closed_error() from None
            is_total = deadline.expired() or call.time_left < _TIMER_ERROR
            if failure == "timeout" and is_total and total is not None:
                call.time_out("total", total, error)
            raise

    async def _send_with_retries(self, call: Call) -> Response:
        request = call.request
        allowed = self._retries if request.retries is None else min(request.retries, self._retries)
        retries, may_renew = 0, request.own_credentials
        while True:
            await self._wait_for_turn(call)
            outcome, reason = await self._attempt(call)
            if may_renew and isinstance(outcome, Response) and outcome.status == 401:
                may_renew, call.last_failure = False, outcome
                call.doing = "renewing its credentials"
                if await call.backend.renew(outcome):
                    self._counters.retries["credentials"] += 1
                    continue
            if reason is None or retries >= allowed:
                self._counters.exhausted += reason is not None
                if isinstance(outcome, Exception):
                    call.fail(outcome)
                return outcome
            retries += 1
            call.last_failure = outcome
            await self._back_off(call, retries, reason, outcome)

    async def _wait_for_turn(self, call: Call) -> None:
        began, limit = clock.now(), call.queue_limit
        if limit is None:
            await self._pass_budgets_and_throttle(call)
        else:
            try:
                async with self._runtime.timeout(limit) as deadline:
                    await self._pass_budgets_and_throttle(call)
            except TimeoutError as error:
                if deadline.expired():
                    call.time_out("connect", limit, error)
                raise
        self._counters.note_wait(call.request, clock.now() - began)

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

    async def _attempt(self, call: Call) -> tuple[Response | Exception, Reason | None]:
        """Send once. Gives what came of it, and a reason if that deserves another try."""
        request, throttle = call.request, self._throttle
        response, reason = None, None
        try:
            # Only now, as a token can expire while a request queues.
            call.doing = "waiting for credentials"
            credentials = await call.backend.credentials() if request.own_credentials else {}
            if self._closed:
                raise call.closed_error()
            if request.own_credentials and call.has_lost_its_server:
                # The credentials are now another server's, and must not be shown to this one.
                if call.last_failure is not None:
                    return call.last_failure, None
                raise UsageError(f"{request} was not sent: the client has turned to another server")
            if not request.is_read:
                write_guard.get()()
            sent = call.request_with_time_left()
            if throttle and throttle.exceeds_pool(call):
                sent = dataclasses.replace(sent, streaming=True)
            try:
                response = await self._exchange(call, sent, credentials)
            except Exception as error:
                if (failure := call.backend.classify(error)) is None:
                    raise
                return error, reason_in_failure(request, failure)
            reason = reason_in_response(request, response)
            return response, reason
        finally:
            if throttle:
                throttle.leave(call, response, is_overload=reason == "overload")

    async def _exchange(
        self, call: Call, sent: Request, credentials: Mapping[str, str]
    ) -> Response:
        call.doing = "waiting for the server's reply"
        call.attempts += 1
        began, status = clock.now(), 0
        try:
            response = await call.backend.send(sent, credentials)
            if sent.buffered or response.status >= 400:
                await _read_body(sent, response)
            status = response.status
        finally:
            self._counters.note_attempt(call.request, status, clock.now() - began)
        response.attempts = call.attempts
        if call.stored_size is not None and response.ok:
            self._counters.note_write(call.request, call.stored_size, response)
        return response

    async def _back_off(
        self, call: Call, retry: int, reason: Reason, failure: Response | Exception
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
                await self._runtime.sleep(max(0, call.began + limit - began))
                call.time_out("read" if response else "connect", limit)
            await self._runtime.sleep(delay)
        finally:
            self._counters.seconds_before_retries += clock.now() - began
        self._counters.retries[reason] += 1


async def _read_body(request: Request, response: Response) -> None:
    stream = response.stream
    if stream is None or response.body is not None:
        return
    # Grown in place: joining the chunks would hold a large list twice over.
    buffer = io.BytesIO()
    try:
        while chunk := await stream.read():
            buffer.write(chunk)
            if request.max_bytes is not None and buffer.tell() > request.max_bytes:
                raise ResponseTooLargeError(
                    f"the reply to {request} is larger than the limit of {request.max_bytes} bytes"
                )
    except BaseException:
        stream.close()
        raise
    response.body = body = buffer.getvalue()
    stream.rewind(body)
