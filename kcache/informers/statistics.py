"""The health of one list-and-watch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class InformerStatistics:
    """A snapshot of one watch's health, with totals since it started."""

    resource: str
    """Such as `deployments.apps`."""
    scope: str
    """Such as `in namespace shop with app=web`."""
    synced: bool = False
    """Whether a whole list has come."""
    fresh: bool = False
    """Whether `staleness` is within `max_staleness`, and the server has not refused it since."""
    watching: bool = False
    """Whether the server has accepted a watch since the last failure."""
    automatic: bool = False
    """Whether only automatic caching wants it, so that reads would do without it."""
    seconds_since_contact: float | None = None
    staleness: float | None = None
    """The cache is known to reflect every change that is older than this many seconds."""
    last_error: str | None = None
    """Why it is failing; None once it has heard from the server again."""
    age: float = 0.0
    """Seconds since it started."""
    balance: float | None = None
    """For an automatic cache: the weight that it may yet cost, beyond what it saves."""
    objects: int = 0
    bytes: int = 0
    """Roughly the memory that its objects and recent changes take."""
    served_watches: int = 0
    """The program's own watches that it feeds now."""
    handler_backlog: int = 0
    """Changes that wait for handlers, or are being handled."""
    lists: int = 0
    watches: int = 0
    events: int = 0
    errors: int = 0
    callback_errors: int = 0
    """Exceptions from handlers, index functions and the transform."""
