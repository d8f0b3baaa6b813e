"""How much load the server takes now, judged from its replies. No I/O and no clock of its own."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import cachetools

# As in TCP's slow start, the limit begins here and doubles with each round trip.
_FIRST_LIMIT = 32
# What a cut multiplies the limit or the rate by.
_CUT = 0.7
# A refusal that met few requests in flight says little about how many would fit.
_LEAST_EVIDENCE = 8
# After a cut, the limit rises at most this often.
_STEP_SECONDS = 0.2
# The apiserver doubles Retry-After while it refuses three requests a second, and lowers it only
# below one a second. So a probe (a limit above the one known to fit) waits this long after a cut,
# however fast the replies come.
_FIRST_PROBE_DELAY, _LONGEST_PROBE_DELAY = 1.0, 8.0
_LEAST_RATE = 2.0
# A client that has been idle for this long starts afresh.
_FORGET_SECONDS = 30.0
_LEAST_OVERDUE_SECONDS = 1.0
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
    """How many cuts preceded it. Its outcome says nothing about a limit that was set later."""
    kind: Hashable | None
    """Equal for requests that should take about equally long; None if there is no telling."""


class CongestionControl:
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
        self._previous_limit = 1  # Before the last step up.
        self._probe_delay = _FIRST_PROBE_DELAY
        self._caution = 1.0  # From Retry-After. Recovery takes this many times longer.
        self._cut_at = self._stepped_at = -math.inf
        self._accepted_since_cut = False
        self._latencies = _LatencyMonitor()

    @property
    def overdue_after(self) -> float:
        """Seconds after which a request stops counting against the limit.

        Otherwise a few calls that hang, as on a dead webhook, would stop the whole client.
        """
        if self.latency is None and self.cause is not None:
            # Only refusals so far, so the requests in flight may just be on a slow server.
            return _LONGEST_PROBE_DELAY
        return max(_LEAST_OVERDUE_SECONDS, _SLOW_FACTOR * (self.latency or 0))

    def refused(self, slot: Slot, in_flight: int, retry_after: float | None, now: float) -> None:
        """The server turned an attempt away. `in_flight` includes it."""
        # Retry-After grows with the refusals of all clients, so it tells how many others probe.
        self._caution = min(max(retry_after or 1, 1), _LONGEST_PROBE_DELAY)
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
        self._latencies.observe(slot, now, is_answered=True)
        if self._cut_if_slow(slot, now) or slot.cuts != self.cuts:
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
        self._latencies.observe(slot, now, is_answered=False)
        self._cut_if_slow(slot, now)

    def resume(self, now: float) -> None:
        """Called when an idle client starts again: old overload is no guide to the present."""
        if self.cause is not None and now - max(self._cut_at, self._stepped_at) > _FORGET_SECONDS:
            self._recover()
            self.limit = max(self.limit, min(_FIRST_LIMIT, self.most))

    def _cut(self, too_many: int, now: float) -> None:
        """Lower the limit, or else the rate, since `too_many` requests at once did not fit."""
        was_probe = self.cause is not None and self.limit > self._fits
        self._probe_delay = (
            min(2 * self._probe_delay, _LONGEST_PROBE_DELAY) if was_probe else _FIRST_PROBE_DELAY
        )
        if too_many == 1:
            rate = self.rate or 1 / max(self.latency or 0.05, 0.001)
            self.rate = max(_LEAST_RATE, rate * (_CUT if self._accepted_since_cut else 0.5))
        self._unrefused = too_many - 1
        self._fits = max(1, too_many - max(1, too_many // 10))
        if was_probe:
            self._fits = min(self._fits, self._previous_limit)
        self.limit = max(1, int(too_many * _CUT))
        self.cuts += 1
        self._cut_at = self._stepped_at = now
        self._accepted_since_cut = False

    def _cut_if_slow(self, slot: Slot, now: float) -> bool:
        """Returns whether replies are slow, in which case the limit must not rise either."""
        since = self._latencies.slow_since
        if since is None or self.limit < _LEAST_LIMIT_FOR_LATENCY:
            return False
        # A second round trip must confirm it, since a pause of this process makes one look slow.
        is_confirmed = slot.started >= since and self._latencies.was_last_slow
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
        # At this rate, sending one request at a time is already the tighter limit.
        if self.rate * max(self.latency or 0, 0.001) > 1.5:
            self.rate, self._probe_delay = None, _FIRST_PROBE_DELAY

    def _raise_limit(self, now: float) -> None:
        self._stepped_at, self._previous_limit = now, self.limit
        if self.limit < self._fits:
            self.limit = min(self._fits, self.limit + max(1, self.limit // 4))
        elif now - self._cut_at >= max(self._probe_delay, self._caution):
            self.limit = min(self.most, self.limit + max(1, self.limit // 10))
            if self.limit >= min(self.most, 1.5 * self._fits + 2):
                self._recover()

    def _recover(self) -> None:
        self.cause = self.rate = None
        self._fits, self._probe_delay, self._caution = self.most, _FIRST_PROBE_DELAY, 1.0


class _LatencyMonitor:
    """Whether most replies take much longer than the recent best of their own kind."""

    def __init__(self) -> None:
        self.slow_since: float | None = None
        self.was_last_slow = False
        self._share = 0.0  # Of slow replies, as a moving average.
        # For each kind: when its period began, and the best of that period and of the one before.
        self._best: cachetools.LRUCache[Hashable, list[float]] = cachetools.LRUCache(256)

    def observe(self, slot: Slot, now: float, *, is_answered: bool) -> None:
        seconds = now - slot.started
        best = self._best.get(slot.kind)
        if is_answered and slot.kind is not None:
            if best is None:
                best = self._best[slot.kind] = [now, seconds, seconds]
            elif now - best[0] > _BASELINE_SECONDS:
                best[:] = now, seconds, best[1]
            best[1] = min(best[1], seconds)
        usual = min(best[1:]) if best else math.inf
        self.was_last_slow = seconds > max(usual * _SLOW_FACTOR, usual + _SLOW_SECONDS)
        if is_answered or self.was_last_slow:
            self._share = 0.9 * self._share + 0.1 * self.was_last_slow
            if self._share <= 0.5:
                self.slow_since = None
            elif self.slow_since is None:
                self.slow_since = now
