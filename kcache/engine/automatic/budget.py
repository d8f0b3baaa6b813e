"""What one automatic cache may spend, from its first list until it stops. No I/O."""

from __future__ import annotations

import math

from cachetools import TTLCache

from kcache.engine.automatic.demand import Answer, Demand
from kcache.errors import ResponseTooLargeError
from kcache.informers.failures import TooCostlyError
from kcache.informers.list_fetcher import PAGE_SIZE
from kcache.objects.queries import Query
from kcache.transport.traffic import weight

# The rest of a list may cost this many times the credit, since its price was only a guess.
_OVERDRAFT = 2
# The objects on the page that shows a price.
_FIRST_PAGE = 3
# Savings older than about this no longer excuse a cache that has turned costly.
_RECENT_SECONDS = 60.0
# Narrow caches have events too, and must first be listed.
_NARROWING_MARGIN = 4


class CacheBudget:
    """The first list draws on the scope's credit. Then hits add to a balance, and all else takes.

    The balance starts at about what it would cost to stop and to start again, and holds little more
    than that. When it runs out, keeping the cache has cost as much as dropping it would have.
    """

    def __init__(self, demand: Demand, scope: Query) -> None:
        self.scope = scope
        self.is_exhausted = False
        self._demand = demand
        self._ledger = demand.ledger
        self._account = demand.account(scope)
        self._is_price_a_guess = self._account.list_bytes is None
        self._spent = self._saved = self._list_bytes = self._memory_limit = 0
        self.balance: float | None = None
        """None until the first list is complete."""
        self._reserve = self._recent = 0.0
        settings = demand.settings
        self._read_at: TTLCache[Query, float] = TTLCache(
            settings.max_watches // 2 + 1, settings.idle_timeout, timer=demand.now
        )
        self._last_hit = demand.now()
        self._last_full = (demand.now(), 0)
        """When the balance was last at its most, and what had been spent by then."""

    @property
    def max_list_bytes(self) -> int:
        """It never falls, since a served watch goes on using what was listed long ago."""
        self._memory_limit = max(self._memory_limit, self._account.memory_limit)
        return min(self._memory_limit, self._demand.settings.max_bytes)

    def next_page(self, fetched: int, total: int | None, shrinks_to: float = 1) -> int:
        """How many objects to ask for. Raises if the rest of the list is beyond the budget.

        Objects that the program has not read may be of any size, and a reply that is abandoned is
        already on its way. So the first list begins with a small page, which shows the price. That
        page is too short to be compressed, and `shrinks_to` says what compression will do.
        """
        if max(fetched, total or 0) > self._demand.settings.max_objects:
            raise ResponseTooLargeError("the list has too many objects to cache unasked")
        if self.balance is not None:
            return PAGE_SIZE
        account = self._account
        if not fetched:
            return _FIRST_PAGE if self._is_price_a_guess else PAGE_SIZE
        left = (total or 2 * fetched) - fetched
        each = max(self._list_bytes / fetched, account.reads.wire_bytes / (total or math.inf))
        rest = weight(math.ceil(left / PAGE_SIZE), int(each * left * shrinks_to))
        account.list_bytes = self._list_bytes + rest
        self.is_exhausted |= rest > _OVERDRAFT * account.credit
        self._require(rest)
        return PAGE_SIZE

    def charge(self, requests: int, size: int) -> None:
        """The cache's `Meter`. Raises TooCostlyError in place of a request, or after bytes."""
        amount = weight(requests, size)
        if requests:
            self._require(amount)
        self._spent += amount
        self._ledger.spent += amount
        if self.balance is None:
            self._list_bytes += size
        else:
            self.balance -= amount
        if requests:
            self._demand.credit_wider(self.scope, weight(requests, 0))
        self._require(0)

    def listed(self) -> None:
        """A list is complete. The first has used up the credit."""
        if self.balance is not None:
            return
        account = self._account = self._demand.account(self.scope)
        self._demand.credit_wider(self.scope, -account.credit)
        account.list_bytes, account.credit = self._list_bytes, 0
        self.balance = self._reserve = 2 * account.price + weight(4, 0)
        self._last_full = self._demand.now(), self._spent

    def earn(
        self, query: Query, requests: int, answer: Answer, *, is_next_page: bool = False
    ) -> None:
        """The cache has answered a read, or passed events on to a watch."""
        saved, now = weight(requests, answer.wire_bytes), self._demand.now()
        self._saved += saved
        self._ledger.saved += saved
        amount: float = saved
        if requests:
            self._account.reads.note(query, answer=answer)
            if not is_next_page:
                amount = min(amount, self._cost_if_narrowed(query, now))
        self._recent = self._recent * math.exp((self._last_hit - now) / _RECENT_SECONDS) + amount
        self._last_hit = now
        if self.balance is not None:
            self.balance += amount
            if self.balance >= self._reserve + self._recent:
                self.balance, self._last_full = self._reserve + self._recent, (now, self._spent)

    def close(self) -> None:
        """Keep what the cache has shown, for the next decision about its scope."""
        account, loss = self._demand.account(self.scope), max(0, self._spent - self._saved)
        self._ledger.note_loss(loss)
        if self.balance is None:
            account.credit = max(0, account.credit - self._spent)
            if self.is_exhausted:
                # The next try must be able to afford twice as much, so that there are few tries.
                account.list_bytes = max(account.list_bytes or 0, 2 * self._list_bytes)
        elif self.is_exhausted:
            since, spent = self._last_full
            upkeep = (self._spent - spent) / max(1, self._demand.now() - since)
            self._demand.note_upkeep(self.scope, upkeep)
        account.losses = account.losses + 1 if loss else 0

    def _cost_if_narrowed(self, query: Query, now: float) -> float:
        """What a cache of just this query would have cost since its last read, with a margin.

        A wide cache that costs more than narrow ones would is not worth keeping, even if it pays.
        """
        last, self._read_at[query] = self._read_at.get(query, -math.inf), now
        if query == self.scope or len(self._read_at) == self._read_at.maxsize:
            return math.inf  # It is narrow, or has more queries than could have caches.
        return _NARROWING_MARGIN * self._demand.least_upkeep * (now - last)

    def _require(self, amount: float) -> None:
        has_paid = self._saved > self._spent
        left = self._ledger.headroom if has_paid else self._ledger.for_new_caches
        if self.balance is not None:
            left = min(left, self.balance)
        self.is_exhausted |= amount > left
        if self.is_exhausted:
            raise TooCostlyError("the cache costs more than it saves")
