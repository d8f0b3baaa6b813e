"""Snapshots of what a client has sent. Totals only rise; times are in seconds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kcache.util.durations import Durations


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestStatistics:
    """What the client has sent, and how long it took."""

    total: int
    """Attempts made, retries included."""
    by_method: Mapping[str, Mapping[int, int]]
    """Attempts by method, then by status. Status 0 means that no reply came."""
    latency: Mapping[str, Durations]
    """By method, the time from sending each attempt to its reply. Streams are left out."""
    held_back: Mapping[str, Durations]
    """By method, the time that each attempt first waited for budgets and the throttle."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryStatistics:
    """How often, and why, requests were sent again."""

    total: int
    by_reason: Mapping[str, int]
    """By `overload`, `rate_limit`, `initializing`, `server_error`, `connection`, `credentials`."""
    exhausted: int
    """Requests that failed with no retries left."""
    seconds_waited: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ThrottleStatistics:
    """The throttle's present limits, and how much it has held back."""

    limit: int | None
    """How many requests may be in flight now; None without a throttle."""
    rate: float | None
    """How many may start each second now; None if only `limit` holds them."""
    in_flight: int
    queued: int
    refusals: int
    """Replies that said the server is overloaded."""
    cuts: int
    """Times that the limit or the rate was lowered."""
    delayed: int
    """Attempts that had to queue."""
    seconds_waited: float


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteCost:
    """What some writes asked etcd to store."""

    writes: int
    bytes: int
    """The size of the requests' bodies, which is what budgets count."""
    object_bytes: int
    """The size of the objects that came back. etcd stores a whole object for a small patch."""


@dataclass(frozen=True, slots=True, kw_only=True)
class QuotaStatistics:
    """What one quota sees, and how many creates it holds back."""

    name: str
    waiting: int = 0
    """Creates that wait for it now."""
    changes_per_second: float = 0.0
    """The load on the counted resources, whoever causes it."""
    changes_per_create: float | None = None
    """How many changes each created object has led to; None until that is known."""
    active: int | None = None
    """Unfinished objects, if it counts them."""
    problem: str | None = None
    """Why it cannot see the load now."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteStatistics:
    """What the client has written, and how much its budgets have held back."""

    total: WriteCost
    """Writes that the server accepted, dry runs and reviews excepted."""
    by_resource: Mapping[str, WriteCost]
    """By names such as `pods` and `jobs.batch`. Beyond 1,000, the rest are under `(other)`."""
    by_namespace: Mapping[str, WriteCost]
    """Cluster-scoped writes are under the empty name."""
    queued: int
    """Writes that wait for a budget now."""
    delayed: int
    rejected: int
    """Writes that found a budget's queue full."""
    seconds_waited: float
    quotas: tuple[QuotaStatistics, ...] = ()
    """One for each quota that has met a create."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TransportStatistics:
    """The part of a client's statistics that is about requests to the server."""

    requests: RequestStatistics
    """A `RequestStatistics`."""
    retries: RetryStatistics
    """A `RetryStatistics`."""
    throttle: ThrottleStatistics
    """A `ThrottleStatistics`."""
    writes: WriteStatistics
    """A `WriteStatistics`."""
