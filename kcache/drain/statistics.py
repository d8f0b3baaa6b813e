"""Counts what a drainer has done, and records what its running drains wait for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kcache.drain.reports import Reason
from kcache.util import clock
from kcache.util.durations import Durations, Histogram


@dataclass(frozen=True, slots=True, kw_only=True)
class DrainStatistics:
    """A snapshot of one `Drainer`. Dry runs are not counted."""

    running: int
    results: Mapping[str, int]
    """Drains that have ended, by `drained`, `cancelled` or the code of their DrainError."""
    durations: Durations
    """How long those took."""
    evictions: Mapping[str, int]
    """Evictions and deletes of pods, by `accepted`, `gone` (already), `budget`, `several_budgets`,
    `namespace_terminating`, `failed`, or `lost` if the request may have taken effect."""
    blocked: Mapping[str, Mapping[str, Reason]]
    """For each node that is being drained, the pods that it waits for, and why."""


@dataclass(slots=True, eq=False)
class DrainRecord:
    """What one drain reports to its drainer's statistics."""

    node: str
    evictions: Counter[str]
    blocked: Mapping[str, Reason]
    """Replaced whole and never edited, since another thread may be reading it."""
    result: str = "cancelled"


class Recorder:
    """The counters behind `Drainer.statistics`."""

    def __init__(self) -> None:
        self._running: list[DrainRecord] = []
        self._results = Counter[str]()
        self._evictions = Counter[str]()
        self._durations = Histogram()

    @contextlib.contextmanager
    def recording(self, node: str) -> Iterator[DrainRecord]:
        began, record = clock.now(), DrainRecord(node, self._evictions, {})
        self._running.append(record)
        try:
            yield record
        finally:
            self._running.remove(record)
            self._results[record.result] += 1
            self._durations.note(clock.now() - began)

    def snapshot(self) -> DrainStatistics:
        running = list(self._running)
        return DrainStatistics(
            running=len(running),
            results=dict(self._results),
            durations=self._durations.snapshot(),
            evictions=dict(self._evictions),
            blocked={record.node: dict(record.blocked) for record in running},
        )
