"""May this cache answer this read now?"""

from __future__ import annotations

from typing import Literal

from kcache.consistency.barrier import ReadBarrier
from kcache.consistency.freshness import Freshness
from kcache.objects.queries import Query


def why_not(
    query: Query, freshness: Freshness, barrier: ReadBarrier, *, now: float, up_to: int
) -> Literal["stale", "behind"] | None:
    """Why a cache whose scope covers the query may not answer it; None if it may.

    `up_to` is the sequence that the resource's observation log had when the read began.
    """
    if freshness.seconds_left(now) <= 0:
        return "stale"  # It may lack others' changes that are older than `max_staleness`.
    if not barrier.is_open(query, up_to):
        return "behind"  # It lacks something that this program wrote or has been shown.
    return None
