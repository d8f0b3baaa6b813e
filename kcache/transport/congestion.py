"""How much load the server takes now, judged from its replies. No I/O and no clock of its own."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import cachetools

# Slow start begins here and doubles with each round trip.
_FIRST_LIMIT = 32
_CUT = 0.7
# A refusal that met few requests in flight says little about how many would fit.
_LEAST_EVIDENCE = 8
_STEP_SECONDS = 0.2
# The apiserver doubles Retry-After while it refuses three requests a second, and lowers it only
# below one a second. So probes are spaced in time, however fast the replies come.
_FIRST_HOLD, _LONGEST_HOLD = 1.0, 8.0
_LEAST_RATE = 2.0
_FORGET_SECONDS = 30.0
_LEAST_PATIENCE = 1.0
# A reply is slow if it exceeds the best of its kind both by this factor and by these seconds.
_SLOW_FACTOR, _SLOW_SECONDS = 4.0, 0.25
# Latency may have risen for reasons that no cut of ours will mend.
_LEAST_LIMIT_FOR_LATENCY = 8
_BASELINE_SECONDS = 30.0


@dataclass(slots=True, eq=False)
class Slot:
    """One attempt in flight."""

    started: float
    cuts: int
    """How many cuts preceded it. Its fate says nothing about a limit set later."""
    kind: Hashable | None
    """Equal for requests that should take about equally long; None if there is no telling."""


class Congestion:
    """A limit on requests in flight, which by itself bounds their rate too.

    When even one at a time is too many, `rate` spaces them out.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self.limit = min(_FIRST_LIMIT, most)
        self.rate: float | None = None
        self.cuts = 0
        self.cause: str | None = None
        """Why the client is holding back; None while the server is healthy."""
        self.latency: float | None = None
        """A moving average over accepted requests."""
        self._fits = most  # The most that the server is thought to take.
        self._unrefused = 0  # How many of those in flight at the last cut were not refused.
        self._survived = 1  # The limit before its last step up.
        self._hold = _FIRST_HOLD
        self._caution = 1.0  # Slows recovery.
        self._cut_at = self._stepped_at = -math.inf
        self._accepted_since_cut = False
        self._slowness = _Slowness()

    @property
    def patience(self) -> float:
        """Seconds after which a request stops counting against the limit.

        Otherwise a few calls that hang, as on a dead webhook, would stop the whole client.
        """
        if self.latency is None and self.cause is not None:
            return _LONGEST_HOLD  # The few that were let in are all there is to learn from.
        return max(_LEAST_PATIENCE, _SLOW_FACTOR * (self.latency or 0))

    def refused(self, slot: Slot, in_flight: int, retry_after: float | None, now: float) -> None:
        """The server turned an attempt away. `in_flight` includes it."""
        # Retry-After grows with the refusals of all clients, so it tells how many others probe.
        self._caution = min(max(retry_after or 1, 1), _LONGEST_HOLD)
        if slot.cuts == self.cuts:
            self._cut(min(self.limit, max(in_flight, _LEAST_EVIDENCE)), now)
            self.cause = "the server is refusing requests (429)"
        elif slot.cuts == self.cuts - 1:
            # Each further refusal from the same round is one more that did not fit.
            self._unrefused -= 1
            self._fits = max(1, min(self._fits, self._unrefused))
            self.limit = min(self.limit, self._fits)

    def accepted(self, slot: Slot, now: float) -> None:
        seconds = now - slot.started
        self.latency = seconds if self.latency is None else 0.9 * self.latency + 0.1 * seconds
        self._slowness.observe(slot, now, is_whole=True)
        if self._yield_to_latency(slot, now) or slot.cuts != self.cuts:
            return
        self._accepted_since_cut = True
        if self.cause is None:
            self.limit = min(self.limit + 1, self.most)
        elif self.rate is not None:
            self._raise_rate(self.rate, now)
        elif slot.started >= self._stepped_at and now - self._stepped_at >= _STEP_SECONDS:
            self._raise_limit(now)

    def abandoned(self, slot: Slot, now: float) -> None:
        """An attempt timed out, was cancelled or lost its connection."""
        self._slowness.observe(slot, now, is_whole=False)
        self._yield_to_latency(slot, now)

    def wake(self, now: float) -> None:
        """Called when an idle client starts again: old overload is no guide to the present."""
        if self.cause is not None and now - max(self._cut_at, self._stepped_at) > _FORGET_SECONDS:
            self._recover()
            self.limit = max(self.limit, min(_FIRST_LIMIT, self.most))

    def _cut(self, too_many: int, now: float) -> None:
        was_probe = self.cause is not None and self.limit > self._fits
        self._hold = min(2 * self._hold, _LONGEST_HOLD) if was_probe else _FIRST_HOLD
        if too_many == 1:
            rate = self.rate or 1 / max(self.latency or 0.05, 0.001)
            self.rate = max(_LEAST_RATE, rate * (_CUT if self._accepted_since_cut else 0.5))
        self._unrefused = too_many - 1
        self._fits = max(1, too_many - max(1, too_many // 10))
        if was_probe:
            self._fits = min(self._fits, self._survived)
        self.limit = max(1, int(too_many * _CUT))
        self.cuts += 1
        self._cut_at = self._stepped_at = now
        self._accepted_since_cut = False

    def _yield_to_latency(self, slot: Slot, now: float) -> bool:
        since = self._slowness.since
        if since is None or self.limit < _LEAST_LIMIT_FOR_LATENCY:
            return False
        # A second round must confirm it: a pause of our own event loop makes one round look slow.
        is_confirmed = slot.started >= since and self._slowness.was_last_slow
        if is_confirmed and slot.cuts == self.cuts and self.limit > _LEAST_LIMIT_FOR_LATENCY:
            self._cut(self.limit, now)
            self.limit = max(self.limit, _LEAST_LIMIT_FOR_LATENCY)
            self.cause = "the server's replies have become slow"
        return True

    def _raise_rate(self, rate: float, now: float) -> None:
        # Gently just after a cut, to stay near what was refused; then ever faster.
        age, elapsed = (
            (now - self._cut_at) / self._caution,
            (now - self._stepped_at) / self._caution,
        )
        self.rate = rate * math.exp(min(0.01 + 0.3 * elapsed * (1 + age * age), 2))
        self._stepped_at = now
        if self.rate * max(self.latency or 0, 0.001) > 1.5:  # One at a time is now the slower.
            self.rate, self._hold = None, _FIRST_HOLD

    def _raise_limit(self, now: float) -> None:
        self._stepped_at, self._survived = now, self.limit
        if self.limit < self._fits:
            self.limit = min(self._fits, self.limit + max(1, self.limit // 4))
        elif now - self._cut_at >= max(self._hold, self._caution):
            self.limit = min(self.most, self.limit + max(1, self.limit // 10))
            if self.limit >= min(self.most, 1.5 * self._fits + 2):
                self._recover()

    def _recover(self) -> None:
        self.cause = self.rate = None
        self._fits, self._hold, self._caution = self.most, _FIRST_HOLD, 1.0


class _Slowness:
    """Whether most replies take much longer than the recent best of their own kind."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.was_last_slow = False
        self._share = 0.0
        # For each kind: when its period began, and the best of that period and of the one before.
        self._best: cachetools.LRUCache[Hashable, list[float]] = cachetools.LRUCache(256)

    def observe(self, slot: Slot, now: float, *, is_whole: bool) -> None:
        seconds = now - slot.started
        best = self._best.get(slot.kind)
        if is_whole and slot.kind is not None:
            if best is None:
                best = self._best[slot.kind] = [now, seconds, seconds]
            elif now - best[0] > _BASELINE_SECONDS:
                best[:] = now, seconds, best[1]
            best[1] = min(best[1], seconds)
        usual = min(best[1:]) if best else math.inf
        self.was_last_slow = seconds > max(usual * _SLOW_FACTOR, usual + _SLOW_SECONDS)
        if is_whole or self.was_last_slow:
            self._share = 0.9 * self._share + 0.1 * self.was_last_slow
            if self._share <= 0.5:
                self.since = None
            elif self.since is None:
                self.since = now
