"""A caller's time limits, in the same form for every HTTP library."""

from __future__ import annotations

import math
from typing import NamedTuple

# Libraries take a timeout of 0 for none at all.
_LEAST_TIMEOUT = 0.001


class Timeouts(NamedTuple):
    """A caller's limits on one request, in seconds. None means no limit."""

    total: float | None = None
    """For the whole call: queueing, every attempt, and the body."""
    connect: float | None = None
    read: float | None = None
    """For each silence of the server."""

    @classmethod
    def parse(cls, timeout: object) -> Timeouts:
        """Read a number or a `(connect, read)` pair. Stock clients ignore anything else."""
        if isinstance(timeout, tuple) and len(timeout) == 2:
            return cls(None, _limit(timeout[0]), _limit(timeout[1]))
        return cls(_limit(timeout))

    def with_total_left(self, seconds: float) -> Timeouts:
        """These limits, with only so much of `total` remaining."""
        return self._replace(total=max(seconds, _LEAST_TIMEOUT))

    @property
    def until_reply(self) -> float:
        """How long the reply may take to begin."""
        if self.total is not None:
            return self.total
        return math.inf if self.read is None else self.read + (self.connect or 0)


def _limit(seconds: object) -> float | None:
    return seconds if isinstance(seconds, int | float) and seconds > 0 else None
