"""Decides whether a cache may answer a read. No I/O and no clock: callers pass the time in.

A cache lags the server, so it may answer only when the program could not notice the lag:

- `expectations`: what one reply says about one object, and how to tell that a cache reflects it.
- `writes` and `replies`: which expectations each kind of write and of read gives.
- `departures`: which objects have left a filtered list, and so may have entered another.
- `observations`: the log of all that the program was shown or wrote, one for each resource.
- `barrier`: which entries of that log one cache has yet to reflect.
- `freshness`: the time up to which one cache is known to reflect every change, whoever made it.
- `decision`: `why_not`, which combines the barrier and the freshness into one answer.

Recording a reply costs the same however many caches there are: each cache catches up with the log
only when it is read.
"""

from kcache.consistency.barrier import ReadBarrier
from kcache.consistency.decision import Lag, why_not
from kcache.consistency.expectations import Verdict
from kcache.consistency.freshness import Checkpoint, Freshness, MaxStaleness
from kcache.consistency.observations import ObservationLog, Observations

__all__ = [
    "Checkpoint",
    "Freshness",
    "Lag",
    "MaxStaleness",
    "ObservationLog",
    "Observations",
    "ReadBarrier",
    "Verdict",
    "why_not",
]
