"""May this cache answer this read now?"""

from __future__ import annotations

from typing import Literal

from kcache.consistency.barrier import ReadBarrier
from kcache.consistency.freshness import Freshness
from kcache.consistency.observations import ObservationLog, Suspicion
from kcache.objects.queries import Query

Lag = Literal["stale", "sibling", "behind"] | Suspicion


def why_not(
    query: Query,
    freshness: Freshness,
    barrier: ReadBarrier,
    log: ObservationLog,
    *,
    now: float,
    up_to: int,
) -> Lag | None:
    """Why a cache whose scope covers the query may not answer it; None if it may.

    `up_to` is the sequence that the resource's observation log had when the read began.
    """
    if freshness.seconds_left_for_reads(now) <= 0 or not freshness.is_watched(now):
        return "stale"  # It may lack changes of anyone's that are older than is allowed.
    if freshness.current_as_of <= log.suspected_at and not log.is_cleared(query, up_to):
        return log.suspicion  # Anything may have changed, and the server has not been asked since.
    if log.unfinished_writes and log.has_unfinished_write(query):
        return "sibling"  # Another process has sent a write, and its outcome is not known.
    if not barrier.is_open(query, up_to):
        return "behind"  # It lacks something that was written, or that this program was shown.
    return None
