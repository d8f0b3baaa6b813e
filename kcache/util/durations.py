"""Histograms of how long things took."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

# From a reconcile that only reads a cache, to one that drains a node.
_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, math.inf)


@dataclass(frozen=True, slots=True, kw_only=True)
class Durations:
    count: int
    seconds: float
    """Their sum."""
    at_most: Mapping[float, int]
    """How many took no longer than each bound."""


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * len(_BOUNDS)
        self._seconds = 0.0

    def note(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._seconds += seconds

    def snapshot(self) -> Durations:
        at_most = dict(zip(_BOUNDS, itertools.accumulate(list(self._counts)), strict=True))
        return Durations(count=at_most[math.inf], seconds=self._seconds, at_most=at_most)
