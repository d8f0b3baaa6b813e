"""The health of one list-and-watch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class InformerStatistics:
    resource: str
    """Such as `deployments.apps`."""
    scope: str
    """Such as `in namespace shop with app=web`."""
    synced: bool = False
    """Whether a whole list has come."""
    fresh: bool = False
    """Whether it heard from the server within `max_staleness`, and has not been refused since."""
    automatic: bool = False
    """Whether only automatic caching wants it, so that reads would do without it."""
    seconds_since_contact: float | None = None
    last_error: str | None = None
    """Why it is failing; None once it has heard from the server again."""
    objects: int = 0
    handler_backlog: int = 0
    """Changes that wait for handlers, or are being handled."""
    lists: int = 0
    watches: int = 0
    events: int = 0
    errors: int = 0
    callback_errors: int = 0
    """Exceptions from handlers, index functions and the transform."""
