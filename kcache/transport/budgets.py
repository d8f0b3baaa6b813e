"""Write budgets: ceilings on what a client asks etcd to store."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass

from aiolimiter import AsyncLimiter

from kcache.objects.errors import Error
from kcache.objects.resources import Resource, version_and_kind
from kcache.transport.messages import Request
from kcache.transport.options import check_burst, check_count, check_rate
from kcache.transport.throttle import bucket
from kcache.transport.waits import Cause, WaitLog

Resolve = Callable[[str | type], Awaitable[Resource]]

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
# Writes here may be what makes a budget's resource exist.
_DEFINING_GROUPS = ("apiextensions.k8s.io", "apiregistration.k8s.io")


class WriteBudgetError(Error):
    """A write was not sent, because a write budget cannot be applied to it."""


class WriteQueueFullError(WriteBudgetError):
    """A write was not sent, because too many already wait for a write budget."""


@dataclass(frozen=True, slots=True)
class WriteBudget:
    """A ceiling on writes: all of a client's, or those to one resource, one namespace or both.

    `burst` and `burst_bytes` may go at once; one second's worth by default. The excess waits in
    order, and beyond `max_queued` waiting writes the next raises WriteQueueFullError.
    These are only settings: each client that is given them keeps its own count.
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
            isinstance(self.namespace, str) and _NAMESPACE.fullmatch(self.namespace)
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


class Account:
    """One client's use of one budget."""

    def __init__(self, budget: WriteBudget) -> None:
        self.budget = budget
        self.storage: tuple[str, str] | None = None
        self.queued = 0
        writes, size = budget.writes_per_second, budget.bytes_per_second
        self._writes = bucket(writes, budget.burst) if writes else None
        self._bytes = bucket(size, budget.burst_bytes) if size else None
        # The limiter serves the smallest amount first, which would starve a large write.
        self._turn = asyncio.Lock()

    async def resolve(self, resolve: Resolve | None) -> None:
        if self.budget.resource is None or self.storage is not None:
            return
        if resolve is None:
            raise WriteBudgetError("there is no discovery to find its resource")
        resource = await resolve(self.budget.resource)
        if self.budget.namespace and not resource.namespaced:
            raise WriteBudgetError(f"{resource} are not in any namespace")
        self.storage = _storage(resource.group, resource.plural)

    def covers(self, request: Request) -> bool:
        budget, target = self.budget, request.target
        if target is None:
            return budget.resource is None and budget.namespace is None
        if budget.namespace not in (None, target.namespace):
            return False
        if budget.resource is None:
            # A renewal stuck behind a batch would lose its lease.
            return not request.is_lease
        return self.storage == _storage(target.group, target.plural)

    def has_room(self, size: int) -> bool:
        return not self._turn.locked() and all(
            limiter.has_capacity(amount) for limiter, amount in self._charges(size)
        )

    async def pay(self, size: int) -> None:
        async with self._turn:
            for limiter, amount in self._charges(size):
                # A write larger than the burst pays in instalments.
                while amount > 0:
                    await limiter.acquire(min(amount, limiter.max_rate))
                    amount -= limiter.max_rate

    def _charges(self, size: int) -> list[tuple[AsyncLimiter, float]]:
        charges = ((self._bytes, size), (self._writes, 1))
        return [(limiter, amount) for limiter, amount in charges if limiter is not None]


class Budgets:
    def __init__(self, budgets: Iterable[WriteBudget], log: WaitLog) -> None:
        if not isinstance(budgets, Iterable) or isinstance(budgets, str):
            raise TypeError(f"write_budgets must be a list of WriteBudget, not {budgets!r}")
        self.accounts = []
        for budget in budgets:
            if not isinstance(budget, WriteBudget):
                raise TypeError(f"write_budgets must hold only WriteBudget, not {budget!r}")
            self.accounts.append(Account(budget))
        self.queued = self.delayed = self.rejected = 0
        self.seconds_waited = 0.0
        self._loop = asyncio.get_running_loop()
        self._log = log
        self._lanes: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._resolving = asyncio.Lock()
        self._failure: Error | None = None

    async def covering(self, request: Request, resolve: Resolve | None) -> tuple[Account, ...]:
        """The budgets that a write must pass. Raises while one names no known resource."""
        earlier = self._failure
        try:
            # Taken even when all are resolved, so that no write overtakes those that waited here.
            async with self._resolving:
                if self._failure is not None and self._failure is not earlier:
                    raise self._failure.copy()
                await self._resolve_all(resolve)
        except Error:
            target = request.target
            if not (request.is_lease or (target and target.group in _DEFINING_GROUPS)):
                raise
        return tuple(account for account in self.accounts if account.covers(request))

    @contextlib.asynccontextmanager
    async def turn(
        self, accounts: tuple[Account, ...], size: int, *, is_retry: bool
    ) -> AsyncIterator[None]:
        """Wait until the budgets allow a write. The next in line waits until the block ends.

        Writes under the same budgets share a lane, and only its head pays. So a write held by one
        budget spends no other, and paid writes cannot pile up somewhere and leave all at once.
        """
        for account in accounts:
            if account.queued >= account.budget.max_queued and not is_retry:
                self.rejected += 1
                raise WriteQueueFullError(
                    f"the write was not sent: {account.queued} others already wait for"
                    f" {account.budget}; submit fewer at once, or raise max_queued"
                )
        lane = self._lanes[accounts, is_retry]
        with self._waiting(accounts, size):
            await lane.acquire()
            try:
                for account in accounts:
                    await account.pay(size)
            except BaseException:
                lane.release()
                raise
        try:
            yield
        finally:
            lane.release()

    @contextlib.contextmanager
    def _waiting(self, accounts: tuple[Account, ...], size: int) -> Iterator[None]:
        if all(not account.queued and account.has_room(size) for account in accounts):
            holder = None
        else:
            holder = next((each for each in accounts if not each.has_room(size)), accounts[0])
        began = self._loop.time()
        notice = holder and self._log.tell_if_long(lambda: Cause(holder, str(holder.budget)))
        self.queued += 1
        self.delayed += holder is not None
        for account in accounts:
            account.queued += 1
        try:
            yield
        finally:
            self.queued -= 1
            for account in accounts:
                account.queued -= 1
            if notice:
                notice.cancel()
                self.seconds_waited += self._loop.time() - began

    async def _resolve_all(self, resolve: Resolve | None) -> None:
        failure = None
        for account in self.accounts:
            try:
                await account.resolve(resolve)
            except Error as error:  # The other budgets must still hold for the writes that go.
                failure = failure or _about(account.budget, error)
        if failure is not None:
            self._failure = failure
            raise failure.copy()


def _about(budget: WriteBudget, error: Error) -> Error:
    message = f"the write was not sent: cannot apply {budget}: {error}"
    # Never a 404, which callers of a delete take for success.
    if isinstance(error, LookupError) or getattr(error, "status", None) == 404:
        return WriteBudgetError(message)
    twin = error.copy()
    twin.args = (message,)
    return twin


def _storage(group: str, plural: str) -> tuple[str, str]:
    """Two groups serve the same stored events."""
    return ("" if group == "events.k8s.io" else group), plural
