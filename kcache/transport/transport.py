"""Sends requests: within budgets and the throttle, with current credentials and safe retries."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import aiohttp

from kcache.errors import UsageError
from kcache.objects.paths import parse_path
from kcache.transport.accounts import Account, Budgets, Resolve
from kcache.transport.budgets import WriteBudget
from kcache.transport.buffers import read_and_rewind
from kcache.transport.congestion import Slot
from kcache.transport.connections import Connections
from kcache.transport.credentials import credential_headers, renew_rejected, tls_identity
from kcache.transport.ledger import Ledger, stored_size
from kcache.transport.messages import Reply, Request
from kcache.transport.retries import Reason, delay_before, reason_in_error, reason_in_reply
from kcache.transport.statistics import ThrottleStatistics, TransportStatistics
from kcache.transport.throttle import Gate, Throttle
from kcache.transport.waits import LONG_WAIT, Bounds, Cause, WaitLog
from kcache.util.asyncio_runtime import AsyncioRuntime

_NO_THROTTLE = ThrottleStatistics(
    limit=None, rate=None, in_flight=0, queued=0, refusals=0, cuts=0, delayed=0, seconds_waited=0.0
)


@dataclasses.dataclass(slots=True, repr=False)
class _Call:
    """One request on its way through its attempts."""

    request: Request
    bounds: Bounds
    began: float
    size: int | None
    accounts: tuple[Account, ...] = ()
    attempts: int = 0
    credentials: Mapping[str, str] = dataclasses.field(default_factory=dict)
    identity: Hashable = None
    doing: str | Callable[[], str] = "waiting for discovery"

    def describe(self) -> str:
        return f"{self.request} was {self.doing() if callable(self.doing) else self.doing}"


class Transport:
    def __init__(
        self,
        connections: Connections,
        tasks: AsyncioRuntime,
        default_headers: Mapping[str, str],
        *,
        retries: int = 10,
        throttle: Throttle | None = None,
        write_budgets: Sequence[WriteBudget] = (),
    ) -> None:
        self.connections = connections
        self.tasks = tasks
        self.resolve: Resolve | None = None
        """Finds the resources that budgets name. Discovery lies above this layer."""
        self._default_headers = default_headers
        self._retries = retries
        self._log = WaitLog(tasks.loop)
        pool_size = connections.configuration.connection_pool_maxsize
        self._gate = Gate(throttle, pool_size, self._log) if throttle else None
        self._budgets = Budgets(write_budgets, self._log)
        self._ledger = Ledger()
        self._deadlines: dict[asyncio.Timeout, None] = {}
        self._closed = False

    @property
    def host(self) -> str:
        return str(self.connections.configuration.host)

    async def get(
        self, path: str, *, headers: Mapping[str, str] | None = None, **options: Any
    ) -> Reply:
        """A read on kcache's own behalf. `options` are fields of Request."""
        headers = {**self._default_headers, "Accept": "application/json", **(headers or {})}
        request = Request(
            method="GET", url=self.host + path, target=parse_path(path), headers=headers, **options
        )
        return await self.send(request)

    async def send(self, request: Request) -> Reply:
        """The server's last reply, whatever its status. Raises only if there was none."""
        self.tasks.check_caller()
        if self._closed:
            raise UsageError("this kcache.ApiClient is closed")
        bounds = Bounds.of(request.timeout)
        call = _Call(request, bounds, self.tasks.loop.time(), stored_size(request))
        # Every call has a deadline, if only so that `close` can bring it forward.
        deadline = asyncio.timeout(bounds.total)
        try:
            async with deadline:
                self._deadlines[deadline] = None
                return await self._send(call)
        except (TimeoutError, aiohttp.ClientError) as error:
            if self._closed:
                raise UsageError(f"this kcache.ApiClient closed while {call.describe()}") from None
            if deadline.expired():
                message = f"timed out after {bounds.total:g} s, while {call.describe()}"
                raise TimeoutError(message) from error
            raise
        finally:
            self._deadlines.pop(deadline, None)

    def statistics(self) -> TransportStatistics:
        return TransportStatistics(
            requests=self._ledger.request_statistics(),
            retries=self._ledger.retry_statistics(),
            throttle=self._gate.statistics() if self._gate else _NO_THROTTLE,
            writes=self._ledger.write_statistics(self._budgets),
        )

    async def close(self) -> None:
        """End every call with UsageError, and close the connections."""
        self._closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(self.tasks.loop.time())
        await self.connections.close()

    async def _send(self, call: _Call) -> Reply:
        request = call.request
        allowed = self._retries if request.retries is None else min(request.retries, self._retries)
        retries, may_renew = 0, request.own_credentials
        while True:
            arrived = self.tasks.loop.time()
            slot = await self._wait_for_turn(call)
            self._ledger.note_wait(request, self.tasks.loop.time() - arrived)
            outcome, reason = await self._attempt(call, slot)
            if may_renew and isinstance(outcome, Reply) and outcome.status == 401:
                may_renew, call.doing = False, "renewing its credentials"
                configuration = self.connections.configuration
                if await renew_rejected(configuration, call.credentials, call.identity):
                    self._ledger.retries["credentials"] += 1
                    continue
            if reason is None or retries >= allowed:
                self._ledger.exhausted += reason is not None
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
            retries += 1
            await self._back_off(call, retries, reason, outcome)

    async def _wait_for_turn(self, call: _Call) -> Slot | None:
        if call.bounds.queueing is None:
            return await self._queue(call)
        try:
            async with asyncio.timeout(call.bounds.queueing):
                return await self._queue(call)
        except TimeoutError as error:
            message = f"timed out after {call.bounds.queueing:g} s, while {call.describe()}"
            raise aiohttp.ConnectionTimeoutError(message) from error

    async def _queue(self, call: _Call) -> Slot | None:
        if self._budgets.accounts and call.size is not None and not call.attempts:
            call.accounts = await self._budgets.covering(call.request, self.resolve)
        if not call.accounts:
            return await self._enter_gate(call)
        call.doing = lambda: "waiting for " + " and ".join(str(a.budget) for a in call.accounts)
        async with self._budgets.turn(call.accounts, call.size or 0, is_retry=call.attempts > 0):
            return await self._enter_gate(call)

    async def _enter_gate(self, call: _Call) -> Slot | None:
        request, gate = call.request, self._gate
        if gate is None or not request.throttled or request.streaming or request.is_relayed:
            return None
        call.doing = lambda: f"queued in the client: {gate.cause().text}"
        return await gate.enter(
            request, is_retry=call.attempts > 0, is_budgeted=bool(call.accounts)
        )

    async def _attempt(
        self, call: _Call, slot: Slot | None
    ) -> tuple[Reply | Exception, Reason | None]:
        """Send once. Gives what came of it, and a reason if that deserves another try."""
        request, configuration = call.request, self.connections.configuration
        reply, reason = None, None
        try:
            # Only now, as a token can expire while a request queues.
            if request.own_credentials:
                call.doing = "waiting for credentials"
                call.credentials = await credential_headers(configuration)
            if self._closed:
                raise TimeoutError
            call.identity = tls_identity(configuration)
            call.doing = "waiting for the server's reply"
            call.attempts += 1
            began = self.tasks.loop.time()
            try:
                headers = {**request.headers, **call.credentials}
                sent = self._with_time_left(call)
                if slot is not None and self._gate is not None and slot is self._gate.spare:
                    sent = dataclasses.replace(sent, streaming=True)
                response = await self.connections.open(sent, headers)
                wanted = request.buffered or response.status >= 400
                reply = Reply(response, await read_and_rewind(response) if wanted else None)
                reason = reason_in_reply(request, reply)
            except aiohttp.ClientError as error:
                return error, reason_in_error(request, error)
            finally:
                seconds = self.tasks.loop.time() - began
                self._ledger.note_attempt(request, reply.status if reply else 0, seconds)
        finally:
            if slot is not None and self._gate is not None:
                self._gate.leave(slot, reply, is_overload=reason == "overload")
        if call.size is not None and reply.ok:
            self._ledger.note_write(request, call.size, reply)
        return reply, reason

    def _with_time_left(self, call: _Call) -> Request:
        """The caller reads an unbuffered body later, when only aiohttp's timer still runs."""
        request, total = call.request, call.bounds.total
        if request.buffered or total is None:
            return request
        timeout: Any = max(total - (self.tasks.loop.time() - call.began), 0.001)
        if isinstance(request.timeout, aiohttp.ClientTimeout):
            # A frozen class of attrs or of dataclasses, depending on aiohttp's version.
            left, timeout = timeout, copy.copy(request.timeout)
            object.__setattr__(timeout, "total", left)
        return dataclasses.replace(request, timeout=timeout)

    async def _back_off(
        self, call: _Call, retry: int, reason: Reason, outcome: Reply | Exception
    ) -> None:
        reply = outcome if isinstance(outcome, Reply) else None
        delay = delay_before(retry, reply)
        failure = f"the server answered {reply.status}" if reply else type(outcome).__name__
        call.doing = f"waiting {delay:.1f} s to be retried: {failure}"
        if delay >= LONG_WAIT:
            level = logging.INFO if reason == "initializing" else logging.WARNING
            self._log.tell(Cause(reason, call.describe().replace(" was ", " is ", 1), level))
        began, window = self.tasks.loop.time(), call.bounds.retrying
        try:
            if window is not None and began + delay > call.began + window:
                await asyncio.sleep(call.began + window - began)
                message = f"timed out after {window:g} s, while {call.describe()}"
                raise aiohttp.ServerTimeoutError(message)
            await asyncio.sleep(delay)
        finally:
            self._ledger.seconds_before_retries += self.tasks.loop.time() - began
        self._ledger.retries[reason] += 1
