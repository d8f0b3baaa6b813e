"""Snapshots of queues, controllers and elections. Totals only rise; times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from kcache.util.durations import Durations, Histogram


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueStatistics:
    """What a work queue holds now, and what has passed through it."""

    name: str
    depth: int
    """Keys that are due and wait for a worker."""
    delayed: int
    """Keys that wait for a backoff or a delay to end."""
    running: int
    adds: int
    """Times that a key became due, not counting duplicates."""
    retries: int
    unfinished_seconds: float
    """The time spent so far on the keys that are running."""
    longest_running_seconds: float
    waited: Durations
    worked: Durations


@dataclass(frozen=True, slots=True, kw_only=True)
class ControllerStatistics:
    """A controller's workers, the outcomes of its reconciles, and its queue."""

    name: str
    workers: int
    """How many reconciles may run at once, over all clusters; 0 while it is not running."""
    results: Mapping[str, int]
    """Finished reconciles by `success`, `error`, `requeue` and `requeue_after`."""
    timeouts: int
    """Those of the errors that ran into the reconcile timeout."""
    queue: QueueStatistics


@dataclass(frozen=True, slots=True, kw_only=True)
class ElectionStatistics:
    """An election, as one candidate sees it."""

    name: str
    is_leader: bool
    leader: str | None
    """The holder that was last seen on the Lease."""
    terms: int
    """Times that this candidate has begun to lead."""
    last_error: str | None
    """Why the Lease cannot be read or written; None once it can."""


@dataclass(slots=True)
class QueueTotals:
    """A queue's totals, kept apart so that a controller's outlive its queues."""

    adds: int = 0
    retries: int = 0
    waited: Histogram = field(default_factory=Histogram)
    worked: Histogram = field(default_factory=Histogram)
