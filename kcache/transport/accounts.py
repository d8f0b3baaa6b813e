"""Holds one client's writes to its budgets."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

from aiolimiter import AsyncLimiter

from kcache.errors import Error
from kcache.objects.resources import Resource
from kcache.transport.budgets import WriteBudget, WriteBudgetError, WriteQueueFullError
from kcache.transport.messages import Request
from kcache.transport.throttle import bucket
from kcache.transport.waits import Cause, WaitLog

Resolve = Callable[[str | type], Awaitable[Resource]]

# Writes here may be what makes a budget's resource exist.
_DEFINING_GROUPS = ("apiextensions.k8s.io", "apiregistration.k8s.io")
# The share of a burst that may be paid for but not yet sent, and so may come on top of it.
_BATCH_SHARE = 0.1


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

    @property
    def is_resolved(self) -> bool:
        return self.budget.resource is None or self.storage is not None

    async def resolve(self, resolve: Resolve | None) -> None:
        if self.budget.resource is None or self.is_resolved:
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

    def is_small(self, writes: int, size: int) -> bool:
        charges = self._charges(size, writes)
        return all(amount <= limiter.max_rate * _BATCH_SHARE for limiter, amount in charges)

    async def pay_in_turn(self, size: int) -> None:
        async with self._turn:
            await self.pay(size)

    async def pay(self, size: int) -> None:
        for limiter, amount in self._charges(size):
            # A write larger than the burst pays in instalments.
            while amount > 0:
                await limiter.acquire(min(amount, limiter.max_rate))
                amount -= limiter.max_rate

    def _charges(self, size: int, writes: int = 1) -> list[tuple[AsyncLimiter, float]]:
        charges = ((self._bytes, size), (self._writes, writes))
        return [(limiter, amount) for limiter, amount in charges if limiter is not None]


class _Lane:
    """The writes under one set of budgets. Only the first waits for them; the rest wait for it.

    So a write held by one budget spends no other, and paid writes cannot pile up further on and
    then leave all at once.
    """

    def __init__(self, accounts: tuple[Account, ...]) -> None:
        self._accounts = accounts
        self._holders = 0
        # Each future gives whether its write has been paid for.
        self._waiting: OrderedDict[asyncio.Future[bool], int] = OrderedDict()

    async def enter(self, size: int) -> None:
        if not self._holders:
            self._holders = 1
        elif await self._wait(size):
            return
        try:
            for account in self._accounts:
                await account.pay_in_turn(size)
            await self._pay_for_followers(size)
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        self._holders -= 1
        while self._waiting and not self._holders:
            self._admit(is_paid=False)

    async def _wait(self, size: int) -> bool:
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = size
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():  # Cancelled just as its turn came.
                self.leave()
            self._waiting.pop(turn, None)
            raise

    async def _pay_for_followers(self, total: int) -> None:
        """Never suspends. One write for each turn of a busy event loop would be too few."""
        while self._waiting:
            turn, size = next(iter(self._waiting.items()))
            if not turn.cancelled():
                total += size
                for account in self._accounts:
                    if not (account.has_room(size) and account.is_small(self._holders + 1, total)):
                        return
                for account in self._accounts:
                    await account.pay(size)
            self._admit(is_paid=True)

    def _admit(self, *, is_paid: bool) -> None:
        turn, _ = self._waiting.popitem(last=False)
        if not turn.cancelled():
            self._holders += 1
            turn.set_result(is_paid)


class Budgets:
    def __init__(self, budgets: Iterable[WriteBudget], log: WaitLog) -> None:
        self.accounts = [Account(budget) for budget in budgets]
        self.queued = self.delayed = self.rejected = 0
        self.seconds_waited = 0.0
        self._loop = asyncio.get_running_loop()
        self._log = log
        self._lanes: dict[tuple[tuple[Account, ...], bool], _Lane] = {}
        self._resolving: asyncio.Event | None = None
        self._followers = 0
        self._failure: Error | None = None

    async def covering(self, request: Request, resolve: Resolve | None) -> tuple[Account, ...]:
        """The budgets that a write must pass. Raises while one names no known resource."""
        try:
            await self._wait_until_resolved(resolve)
        except Error:
            target = request.target
            if not (request.is_lease or (target and target.group in _DEFINING_GROUPS)):
                raise
        return tuple(account for account in self.accounts if account.covers(request))

    @contextlib.asynccontextmanager
    async def turn(
        self, accounts: tuple[Account, ...], size: int, *, is_retry: bool
    ) -> AsyncIterator[None]:
        """Wait until the budgets allow a write. Those behind it wait until the block ends."""
        for account in accounts:
            if account.queued >= account.budget.max_queued and not is_retry:
                self.rejected += 1
                raise WriteQueueFullError(
                    f"the write was not sent: {account.queued} others already wait for"
                    f" {account.budget}; submit fewer at once, or raise max_queued"
                )
        lane = self._lanes.get((accounts, is_retry))
        if lane is None:
            lane = self._lanes[accounts, is_retry] = _Lane(accounts)
        with self._waiting(accounts, size):
            await lane.enter(size)
        try:
            yield
        finally:
            lane.leave()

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

    async def _wait_until_resolved(self, resolve: Resolve | None) -> None:
        """One write asks discovery, and those that come meanwhile share what it learns."""
        earlier = self._failure
        if self._followers and self._resolving is None:
            # They have been woken but have not run yet, and must not be overtaken.
            await self._follow(asyncio.sleep(0))
        while not all(account.is_resolved for account in self.accounts):
            if self._failure is not None and self._failure is not earlier:
                raise self._failure.copy()
            if self._resolving is not None:
                await self._follow(self._resolving.wait())
                continue
            self._resolving = done = asyncio.Event()
            try:
                await self._resolve_all(resolve)
            finally:
                self._resolving = None
                done.set()

    async def _follow(self, waiting: Awaitable[object]) -> None:
        self._followers += 1
        try:
            await waiting
        finally:
            self._followers -= 1

    async def _resolve_all(self, resolve: Resolve | None) -> None:
        failure = None
        for account in self.accounts:
            try:
                await account.resolve(resolve)
            except Error as error:  # The other budgets must still hold for the writes that go.
                failure = failure or _about(account.budget, error)
        self._failure = failure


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
