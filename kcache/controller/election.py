"""Lets one of several replicas work at a time."""

from __future__ import annotations

import asyncio
import random
import socket
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient, ApiError, UsageError
from kcache.controller.failures import describe
from kcache.controller.lease import Lease
from kcache.controller.statistics import ElectionStatistics
from kcache.controller.stopping import Term, current_term, is_cancelled_twice, stop
from kcache.controller.threads import StoppedError, Threads, call, collecting, guard_writes
from kcache.util import clock
from kcache.util.checks import check_function, check_seconds, check_text
from kcache.util.log import get_logger
from kcache.util.tasks import start

T = TypeVar("T")

# Candidates that started together should not keep asking together.
_JITTER = 1.2
# Answers that mean a wrong name, namespace or role.
_REFUSALS = (400, 401, 403, 404, 422)


class LeaderElection:
    """One candidate for a Lease, which candidates written with client-go may share.

    It takes a `kcache.ApiClient` or a stock one. The Lease is renewed until the work has ended, and
    then released. `renew_deadline` must be at least 1 below `lease_duration`. A refusal of the very
    first attempt raises `kcache.ApiError`, and later failures are retried. Two replicas that are
    given one identity still do not both lead.

    It stands in for `kubernetes_asyncio.leaderelection`, which as of 37.3.0 lets work go on after a
    renewal hangs or its `run` has ended, measures with the wall clock, and never releases the
    Lease.

    Args:
        namespace: By default, that of a configuration from `kcache.load_configuration`.
        identity: By default, the host's name and a random suffix.
        lease_duration: How long others wait for a silent leader, in whole seconds.
        renew_deadline: How long the leader works on without a renewal.
        retry_period: The time between renewals, and between a standby's looks.
    """

    def __init__(
        self,
        api: client.ApiClient,
        name: str,
        *,
        namespace: str | None = None,
        identity: str | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
    ) -> None:
        if not isinstance(api, client.ApiClient):
            raise TypeError(f"an election needs an ApiClient, not a {type(api).__name__}")
        if namespace is None:
            namespace = getattr(api.configuration, "namespace", None)
        if namespace is None:
            raise ValueError("give the Lease's namespace: this configuration names none")
        if identity is None:
            identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        for option, text in ("name", name), ("namespace", namespace), ("identity", identity):
            check_text(option, text)
        if {name, namespace} & {".", ".."}:
            raise ValueError(f"{namespace}/{name} cannot name a Lease")
        _check_timing(lease_duration, renew_deadline, retry_period)
        self._api = api
        self._name = name
        self._path = f"{namespace}/{name}"
        self._identity = identity
        self._lease = Lease(api, name, namespace, identity, int(lease_duration))
        self._renew_deadline = renew_deadline
        self._retry_period = retry_period
        self._margin = lease_duration - renew_deadline
        # Half the deadline, so that a request that hangs leaves time for another.
        self._request_timeout = renew_deadline / 2
        self._term: Term | None = None
        self._terms = 0
        self._threads: Threads = set()
        self._last_error: str | None = None
        self._running = self._answered = self._overdue = False
        self._log = get_logger(__name__, lease=self._path, identity=identity)

    @property
    def identity(self) -> str:
        """The name under which this candidate holds the Lease."""
        return self._identity

    @property
    def is_leader(self) -> bool:
        """Whether the last renewal is recent enough for work to go on."""
        term = self._term
        return term is not None and term.held

    @property
    def healthy(self) -> bool:
        """For a liveness probe: false while work goes on though the Lease may have passed."""
        return not self._overdue and (self._running or not self._threads)

    def statistics(self) -> ElectionStatistics:
        """A frozen snapshot, which may be taken from any thread."""
        return ElectionStatistics(
            name=self._name,
            is_leader=self.is_leader,
            leader=self._lease.holder,
            terms=self._terms,
            last_error=self._last_error,
        )

    @overload
    async def run(self, work: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def run(self, work: Callable[[], T]) -> T: ...
    async def run(self, work: Callable[[], Any]) -> Any:
        """Wait to lead, then call `work()`, give the Lease up, and return the result.

        The client's caches catch up with the last leader first. If the Lease is lost, the work is
        cancelled, and is started afresh when it is won again. A plain function runs in a thread.

        Raises:
            StoppedError: The Lease was lost, and a thread of the work has not ended in time. Let
                the process exit, which is the only way to stop it.
        """
        check_function("work", work)
        if self._running:
            raise UsageError(f"this candidate for Lease {self._path} is already running")
        if self._threads:
            raise UsageError(f"a thread of the last work under Lease {self._path} is still running")
        self._running = True
        try:
            while True:
                if finished := await self._lead(await self._acquire(), work):
                    return finished.result()
        finally:
            try:
                await self._release()
            finally:
                self._running = False

    async def _acquire(self) -> Term:
        reported = None
        while True:
            # The term starts before the request: others may see the write before its reply comes.
            until = clock.now() + self._renew_deadline
            try:
                async with asyncio.timeout(self._request_timeout):
                    won = await self._lease.acquire()
            except UsageError:
                raise
            except Exception as error:
                self._note_failure(error)
                # Only the first attempt is fatal, since a restarting server briefly answers 403.
                status = error.status if isinstance(error, ApiException) else None
                if status in _REFUSALS and not self._answered:
                    message = f"cannot stand for Lease {self._path}: {self._last_error}"
                    raise ApiError(message, status=status) from error
            else:
                self._answered, self._last_error = True, None
                if won and clock.now() < until:
                    return Term(until, lambda: self.is_leader)
                if reported != self._lease.holder:
                    reported = self._lease.holder
                    self._log.info("standing by", leader=reported)
            pause = self._retry_period * random.uniform(1, _JITTER)
            left = self._lease.free_at - clock.now()
            await asyncio.sleep(left if 0 < left < pause else pause)

    async def _lead(self, term: Term, work: Callable[[], Any]) -> asyncio.Task[Any] | None:
        """Run the work for one term. Returns its task, or None if losing the Lease ended it."""
        self._term, self._terms = term, self._terms + 1
        self._log.info("leading")
        interrupted = False

        async def lead() -> Any:
            current_term.set(term)
            guard_writes(None)
            if isinstance(self._api, ApiClient):
                await term.catch_up(self._api)
            return await call(work)

        def interrupt(_: object) -> None:
            nonlocal interrupted
            if interrupted := working.cancel():
                self._log.warning("no longer leading, so the work is cancelled")

        with collecting(self._threads):
            working = start(lead(), f"{self._path} leader")
        term.ended.add_done_callback(interrupt)
        renewing = start(self._keep_renewing(term, working), f"{self._path} renew")
        try:
            await asyncio.wait([working])
        finally:
            try:
                await stop(working)  # Renewals go on meanwhile, however long it takes.
                was_lost = not term.held
                await self._wait_for_threads(term)
            finally:
                term.ended.remove_done_callback(interrupt)
                term.end()
                self._overdue = False
                await stop(renewing)
        failure = None if working.cancelled() else working.exception()
        # A write may be refused for the loss of the Lease before the cancellation arrives.
        if isinstance(failure, StoppedError) and was_lost:
            return None
        return working if failure or not interrupted else None

    async def _wait_for_threads(self, term: Term) -> None:
        """Keep the Lease for threads that are still running. If it is lost, they must end soon."""
        while self._threads and term.held and not is_cancelled_twice():
            await asyncio.wait([*self._threads, term.ended], return_when=asyncio.FIRST_COMPLETED)
        if self._threads and not is_cancelled_twice():
            # Half the margin, which leaves the process the other half to exit in.
            left = min(term.until, clock.now()) + self._margin / 2 - clock.now()
            if (await asyncio.wait(self._threads, timeout=max(left, 0)))[1]:
                self._log.critical("a thread outlives the Lease, so this process must exit")
                raise StoppedError(f"Lease {self._path} is lost, and a thread of its work runs on")

    async def _keep_renewing(self, term: Term, working: asyncio.Task[T]) -> None:
        began = term.until - self._renew_deadline
        while True:
            await asyncio.wait([term.ended], timeout=began + self._retry_period - clock.now())
            if not term.held:
                break
            began = clock.now()
            try:
                async with asyncio.timeout(min(self._request_timeout, term.until - began)):
                    renewed = await self._lease.renew()
            except Exception as error:
                self._note_failure(error)
                continue
            self._last_error = None
            if not renewed:
                break
            term.extend(began + self._renew_deadline)
        term.end()
        await self._keep_cancelling(working)

    async def _keep_cancelling(self, working: asyncio.Task[T]) -> None:
        """Cancel work that outlives its term again and again. `_lead` ends this with the work."""
        await asyncio.sleep(self._margin / 2)
        working.cancel()
        await asyncio.sleep(self._margin / 2)
        self._overdue = not working.done()
        while working.cancel():
            self._log.critical("the work ignores cancellation, and another replica may be leading")
            await asyncio.sleep(self._retry_period)

    async def _release(self) -> None:
        # While a thread runs on, the Lease is left to expire, which gives the process time to exit.
        if self._threads or not self._lease.may_hold:
            return
        try:
            async with asyncio.timeout(self._request_timeout):
                await self._lease.release()
        except Exception as error:
            self._log.warning("cannot release the Lease, so it will expire", error=describe(error))

    def _note_failure(self, error: Exception) -> None:
        before, self._last_error = self._last_error, describe(error)
        if self._last_error != before:
            self._log.warning("cannot read or write the Lease", error=self._last_error)


def _check_timing(lease_duration: float, renew_deadline: float, retry_period: float) -> None:
    check_seconds("lease_duration", lease_duration)
    check_seconds("renew_deadline", renew_deadline)
    check_seconds("retry_period", retry_period)
    if lease_duration % 1 or lease_duration >= 2**31:
        raise ValueError(f"a Lease holds whole seconds in 32 bits, not {lease_duration}")
    # client-go compares renewals to the second, so it may start counting that much early.
    if renew_deadline > lease_duration - 1:
        raise ValueError(
            f"renew_deadline ({renew_deadline}) must be at least 1 s below"
            f" lease_duration ({lease_duration}), to leave the work time to stop"
        )
    if retry_period * _JITTER >= renew_deadline:
        raise ValueError(
            f"renew_deadline ({renew_deadline}) must be over {_JITTER} times"
            f" retry_period ({retry_period})"
        )
