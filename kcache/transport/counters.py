"""Counts of what a client has sent, and of what its writes cost etcd."""

from __future__ import annotations

from collections import Counter, defaultdict

from kcache.transport.budgets import BudgetQueues
from kcache.transport.messages import Request, Response
from kcache.transport.statistics import (
    RequestStatistics,
    RetryStatistics,
    WriteCost,
    WriteStatistics,
)
from kcache.transport.traffic import resource_name
from kcache.util.durations import Histogram

# Beyond this many resources or namespaces, the rest are counted together, under an invalid name.
_MAX_NAMES = 1000
_OTHER = "(other)"


class Counters:
    """The running totals behind one client's statistics of requests, retries and writes."""

    def __init__(self) -> None:
        self.retries: Counter[str] = Counter()
        self.exhausted = 0
        self.seconds_before_retries = 0.0
        self._attempts: Counter[tuple[str, int]] = Counter()
        self._latency: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._held_back: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._total = [0, 0, 0]  # Each row holds the fields of a WriteCost.
        self._by_resource: dict[str, list[int]] = {}
        self._by_namespace: dict[str, list[int]] = {}

    def note_wait(self, request: Request, seconds: float) -> None:
        self._held_back[request.method].note(seconds)

    def note_attempt(self, request: Request, status: int, seconds: float) -> None:
        self._attempts[request.method, status] += 1
        if not request.streaming:
            self._latency[request.method].note(seconds)

    def note_write(self, request: Request, size: int, response: Response) -> None:
        resource = namespace = _OTHER
        if target := request.target:
            resource = resource_name(target)
            namespace = target.namespace or ""
        returned = _body_size(response)
        rows = self._total, _row(self._by_resource, resource), _row(self._by_namespace, namespace)
        for row in rows:
            row[0] += 1
            row[1] += size
            # A deletion stores only a marker, whatever it returns.
            row[2] += 0 if request.method == "DELETE" else returned or size

    # Snapshots may be taken from any thread, so each begins with a copy, which is atomic.

    def request_statistics(self) -> RequestStatistics:
        attempts = dict(self._attempts)
        by_method: dict[str, dict[int, int]] = {}
        for (method, status), count in sorted(attempts.items()):
            by_method.setdefault(method, {})[status] = count
        return RequestStatistics(
            total=sum(attempts.values()),
            by_method=by_method,
            latency={method: each.snapshot() for method, each in dict(self._latency).items()},
            held_back={method: each.snapshot() for method, each in dict(self._held_back).items()},
        )

    def retry_statistics(self) -> RetryStatistics:
        retries = dict(self.retries)
        return RetryStatistics(
            total=sum(retries.values()),
            by_reason=retries,
            exhausted=self.exhausted,
            seconds_waited=self.seconds_before_retries,
        )

    def write_statistics(self, budgets: BudgetQueues) -> WriteStatistics:
        return WriteStatistics(
            total=_cost(self._total),
            by_resource={name: _cost(row) for name, row in dict(self._by_resource).items()},
            by_namespace={name: _cost(row) for name, row in dict(self._by_namespace).items()},
            queued=budgets.queued,
            delayed=budgets.delayed,
            rejected=budgets.rejected,
            seconds_waited=budgets.seconds_waited,
            quotas=budgets.quota_statistics(),
        )


def _body_size(response: Response) -> int:
    if response.body is not None:
        return len(response.body)
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


def _row(table: dict[str, list[int]], name: str) -> list[int]:
    if name not in table and len(table) >= _MAX_NAMES:
        name = _OTHER
    return table.setdefault(name, [0, 0, 0])


def _cost(row: list[int]) -> WriteCost:
    return WriteCost(writes=row[0], bytes=row[1], object_bytes=row[2])
