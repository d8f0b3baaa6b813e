"""Credits the live reads of one resource to scopes, and tells which has earned a cache. No I/O.

This is the problem of renting or buying. A scope's credit is what a cache of it would have saved
lately: the weight of the reads that it would have answered, less its upkeep meanwhile. A cache is
bought once that equals the price of its list.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache

from kcache.engine.automatic.ledger import Ledger
from kcache.engine.options import Auto
from kcache.informers.checkpoints import LONGEST_WATCH
from kcache.objects.queries import Query
from kcache.transport.traffic import REQUEST_WEIGHT, weight

# Different reads are a weaker sign than repeats, so it takes this many times `after_reads`.
_DIFFERENT_READS = 6
# A cache may take this much memory, plus so many times what the program reads of it.
_BASE_BYTES = 16 * 1024 * 1024
_OVERFETCH_FACTOR = 50
_MOST_QUERIES = 20_000
# Few programs may list the whole cluster, and a refusal shows in its audit log.
_NAMESPACES_FOR_CLUSTER = 5
# How long a measured upkeep is believed. It doubles with each loss, so that caches do not flap.
_FIRST_MEMORY = 120.0


class Answer(NamedTuple):
    """The size of a reply."""

    objects: int = 0
    json_bytes: int = 0
    wire_bytes: int = 0
    total: int | None = None
    """How many objects the whole list has, if this is a page that says so."""


class _Reads:
    """The different reads within one scope, with their sums. One read may count as several."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.count = self.objects = self.json_bytes = self.wire_bytes = 0
        self._each: dict[Query, tuple[int, Answer]] = {}

    def note(self, query: Query, count: int = 1, answer: Answer | None = None) -> None:
        old_count, old = self._each.get(query, (0, Answer()))
        if old_count or len(self._each) < _MOST_QUERIES:
            self.forget(query)
            # The largest answer counts, since a list and its watch have one query.
            largest = max(old, answer or old, key=lambda each: each.json_bytes)
            entry = self._each[query] = max(count, old_count), largest
            self._add(*entry, sign=1)

    def forget(self, query: Query) -> None:
        self._add(*self._each.pop(query, (0, Answer())), sign=-1)

    def _add(self, count: int, answer: Answer, *, sign: int) -> None:
        self.count += sign * count
        self.objects += sign * answer.objects
        self.json_bytes += sign * answer.json_bytes
        self.wire_bytes += sign * answer.wire_bytes


@dataclass(slots=True, eq=False)
class Account:
    """What is known of one scope: a query as it was read, a namespace, or the cluster."""

    updated: float
    reads: _Reads
    credit: float = 0.0
    repeats: int = 0
    """The reads of exactly this scope that have not failed, with those that are under way."""
    has_succeeded: bool = False
    last_answer: Answer | None = None
    counts_as: int = 1
    """How many different reads one of exactly this scope is worth."""
    list_bytes: float | None = None
    """On the wire, if a list has shown it."""
    measured_upkeep: float = 0.0
    """For each second, when its cache last ran out of budget."""
    measured_until: float = -math.inf
    losses: int = 0
    parts: set[Query] = field(default_factory=set)
    """A few of the next narrower scopes. With only one, this has no advantage over it."""
    earlier_reads: _Reads = field(default_factory=lambda: _Reads(0))
    """Those of the `idle_timeout` before, so that old reads drop out, but not all at once."""

    @property
    def price(self) -> float:
        """A list and a watch. Until a list has shown more, a scope holds what was read of it."""
        return weight(2, 0) + (
            self.reads.wire_bytes if self.list_bytes is None else self.list_bytes
        )

    @property
    def memory_limit(self) -> int:
        read = max(self.reads.json_bytes, self.earlier_reads.json_bytes)
        return _BASE_BYTES + _OVERFETCH_FACTOR * read


class Demand:
    """The accounts of one resource's scopes."""

    def __init__(
        self, settings: Auto, max_staleness: float, ledger: Ledger, now: Callable[[], float]
    ) -> None:
        self.settings = settings
        self.ledger = ledger
        self.now = now
        # Each watch comes with a proof, and lasts some three quarters of the bound.
        self._watch_seconds = max(1, min(max_staleness, LONGEST_WATCH) * 0.75)
        self.least_upkeep = weight(2, 2000) / self._watch_seconds
        self._accounts: TTLCache[Query, Account] = TTLCache(
            _MOST_QUERIES, settings.idle_timeout, timer=now
        )

    def note_read(self, query: Query, *, is_watch: bool, is_concurrent: bool) -> None:
        """Count a read before it is sent, so that those of a burst pay for the list they await."""
        # Watches and concurrent reads suggest a long-running program, which a cache will repay.
        count = (2 if is_watch else 1) * (2 if is_concurrent else 1)
        own, *_ = chain = self._chain(query)
        own.repeats += 1
        own.counts_as = max(own.counts_as, count)
        for account in chain:
            account.credit += REQUEST_WEIGHT
            account.reads.note(query, count)

    def note_reply(self, query: Query, answer: Answer | None) -> None:
        """A read has succeeded. A watch has no `answer` yet."""
        own, *_ = chain = self._chain(query)
        own.has_succeeded = True
        if answer is not None:
            # The same answer again suggests polling. A script that checks its write gets another.
            count = own.counts_as * (2 if answer == own.last_answer else 1)
            own.last_answer = answer
            for account in chain:
                account.credit += answer.wire_bytes
                account.reads.note(query, count, answer)
            if answer.total is not None and answer.objects >= answer.total:
                own.list_bytes = answer.wire_bytes

    def note_more(self, query: Query, amount: int, so_far: Answer | None = None) -> None:
        """A read that was counted has gone on, with a watch's events or a list's next page."""
        for account in self._chain(query):
            account.credit += amount
            account.reads.note(query, answer=so_far)

    def note_failure(self, query: Query) -> None:
        """Take back a read's credit: errors come from the server, cache or not."""
        own, *_ = chain = self._chain(query)
        own.repeats = max(0, own.repeats - 1)
        for account in chain:
            account.credit = max(0, account.credit - REQUEST_WEIGHT)
            if not own.has_succeeded:
                account.reads.forget(query)

    def credit_wider(self, scope: Query, amount: float) -> None:
        """A wider cache would save a narrower one's requests, though not its bytes."""
        for account in self._chain(scope)[1:]:
            account.credit = max(0, account.credit + amount)

    def note_upkeep(self, scope: Query, upkeep: float) -> None:
        """A cache has run out of budget. The scopes around it have all its events too."""
        own, *_ = chain = self._chain(scope)
        until = self.now() + _FIRST_MEMORY * 2 ** min(own.losses, 32)
        for account in chain:
            if upkeep >= self._upkeep(account, self.now()):
                account.measured_upkeep, account.measured_until = upkeep, until

    def best_scope(
        self, query: Query, is_possible: Callable[[Query], bool], *, is_watch: bool = False
    ) -> Query | None:
        """The scope around a query that has earned the most beyond its price, if any has."""
        best, best_gain, price, is_wanted = None, -1.0, -math.inf, False
        after_reads = self.settings.after_reads
        for scope in _scopes_around(query):
            account = self.account(scope)
            # A wider scope holds all that a narrower one does, and has to be clearly better.
            price = max(account.price, price + weight(2, 0))
            # A watch that goes live stays so, and a burst of them is sent before any reply.
            is_wanted |= (account.has_succeeded or is_watch) and account.repeats >= after_reads
            is_wanted |= account.reads.count >= after_reads * _DIFFERENT_READS
            parts = 2 if scope.namespace == query.namespace else _NAMESPACES_FOR_CLUSTER
            if scope != query and len(account.parts) < parts:
                continue
            # A burst can outrun the drain of credit. So a scope that is known to be busy must also
            # have earned the events of its first watch.
            events = (self._upkeep(account, self.now()) - self.least_upkeep) * self._watch_seconds
            gain = account.credit - price - events
            is_affordable = gain >= 0 and price <= self.ledger.for_new_caches
            if is_wanted and is_affordable and gain > best_gain and is_possible(scope):
                best, best_gain = scope, gain
        return best

    def account(self, scope: Query) -> Account:
        """A scope's account, with its upkeep until now taken off."""
        now = self.now()
        account = self._accounts[scope] = self._accounts.get(scope) or Account(now, _Reads(now))
        unpaid = self._upkeep(account, now) * (now - account.updated)
        account.credit, account.updated = max(0, account.credit - unpaid), now
        if now > account.reads.began + self.settings.idle_timeout:
            account.earlier_reads, account.reads = account.reads, _Reads(now)
        return account

    def _chain(self, query: Query) -> list[Account]:
        scopes = _scopes_around(query)
        chain = [self.account(scope) for scope in scopes]
        for part, account in zip(scopes, chain[1:], strict=False):
            if len(account.parts) < _NAMESPACES_FOR_CLUSTER:
                account.parts.add(part)
        return chain

    def _upkeep(self, account: Account, now: float) -> float:
        measured = account.measured_upkeep if now < account.measured_until else 0
        return max(self.least_upkeep, measured)


def _scopes_around(query: Query) -> list[Query]:
    """The query itself, its namespace and the cluster."""
    return list(dict.fromkeys([query, Query(query.namespace), Query()]))
