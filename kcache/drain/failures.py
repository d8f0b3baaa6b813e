"""What the server's refusals mean to a drain, and which of them are worth retrying."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kcache import ApiError, Error, SyncError, UsageError
from kcache.objects.documents import status_of
from kcache.util import clock
from kcache.util.backoff import Backoff

T = TypeVar("T")

# An apiserver that has just started answers 401 or 403 until it has loaded its service accounts
# and RBAC rules. A refusal that lasts longer than this is believed.
_FORBIDDEN_FOR = 6.0
# An informer that is refused tries again at least twice in this time.
_STREAK_GAP = 60.0
_BACKOFF = Backoff(0.25, 1.5)


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of an eviction or delete. A `lost` one may have taken effect; a `failed` not."""

    kind: Literal[
        "accepted", "gone", "budget", "several_budgets", "namespace_terminating", "failed", "lost"
    ]
    message: str = ""
    retry_after: float | None = None


async def retrying(
    call: Callable[[], Awaitable[T]],
    *,
    outage: float = 0,
    on_failure: Callable[[Error], object] = lambda _: None,
    is_final: Callable[[], Awaitable[bool]] | None = None,
) -> T:
    """Repeat a call through a few seconds of 401 and 403, and `outage` seconds of no service.

    `is_final` is asked about the first 403, and can have it believed at once.
    """
    began, forbidden_since, failures = clock.now(), None, 0
    while True:
        try:
            return await call()
        except Error as error:
            if is_forbidden(error):
                is_first = forbidden_since is None and getattr(error, "status", None) == 403
                if is_first and is_final is not None and await is_final():
                    raise
                forbidden_since = forbidden_since or clock.now()
                give_up_at = forbidden_since + _FORBIDDEN_FOR
            elif _is_outage(error):
                forbidden_since, give_up_at = None, began + outage
            else:
                raise
            if clock.now() >= give_up_at:
                raise
            on_failure(error)
        failures += 1
        await asyncio.sleep(_BACKOFF.delay(failures))


class RefusalStreak:
    """The patience of `retrying`, for the refusals of an informer, which retries by itself."""

    def __init__(self) -> None:
        self._first = self._last = -math.inf

    def has_lasted(self) -> bool:
        """Call on each refusal."""
        now = clock.now()
        if now > self._last + _STREAK_GAP:
            self._first = now
        self._last = now
        return now >= self._first + _FORBIDDEN_FOR


def is_forbidden(error: Exception) -> bool:
    """Whether authentication or RBAC refused the request."""
    if not isinstance(error, ApiError) or error.status not in (401, 403):
        return False
    # A 403 also comes from admission control, and from a budget with too many disruptedPods.
    return not (
        "denied the request" in str(error)
        or "denied request" in str(error)
        or _details(error).get("kind") == "poddisruptionbudget"
        or _cause(error, "NamespaceTerminating") is not None
    )


def is_transient(error: Error) -> bool:
    """Whether a request that failed in this way is worth sending again later."""
    return not (isinstance(error, UsageError) or is_forbidden(error))


def is_missing(error: Error) -> bool:
    """Whether the object does not exist. A 404 that names no object comes from a proxy."""
    return isinstance(error, ApiError) and error.status == 404 and "name" in _details(error)


def _is_outage(error: Error) -> bool:
    if isinstance(error, ApiError):
        return error.status >= 500 or error.status == 429
    return isinstance(error, SyncError)


async def outcome_of(uid: str, call: Awaitable[object]) -> Outcome:
    """Await the eviction or delete of the object with this UID. Raises only what ends a drain."""
    try:
        await call
    except Error as error:
        if not is_transient(error):
            raise
        if not isinstance(error, ApiError):
            return Outcome("lost", str(error))
        return _explain(error, uid)
    return Outcome("accepted")


def _explain(error: ApiError, uid: str) -> Outcome:
    status, message = error.status, str(error)
    # A 409 that quotes the UID means that a new object has the name. Any other 409 means that
    # concurrent evictions raced to update the budget.
    if is_missing(error) or (status == 409 and uid in message):
        return Outcome("gone")
    if status == 429 and (cause := _cause(error, "DisruptionBudget")) is not None:
        return Outcome("budget", cause or message, _details(error).get("retryAfterSeconds"))
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return Outcome("several_budgets", message)
    if _cause(error, "NamespaceTerminating") is not None:
        return Outcome(
            "namespace_terminating", "it cannot be evicted, but will go with its namespace"
        )
    return Outcome("lost" if status >= 500 else "failed", message)


def _details(error: ApiError) -> dict[str, Any]:
    details = status_of(error.body).get("details")
    return details if isinstance(details, dict) else {}


def _cause(error: ApiError, reason: str) -> str | None:
    causes = _details(error).get("causes") or ()
    return next((c.get("message", "") for c in causes if c.get("reason") == reason), None)
