"""Chooses how fast one process may create, from what all processes see. It does no I/O.

There are two control loops. The slow one finds the rate of creates, by all processes together,
that would fill the quota: it scales the recent rate by the quota over the load that resulted.
The fast one shares that rate. Every create that is seen, whoever made it, adds to a debt which
the rate pays off, and a process slows down steeply as the debt grows. All processes see the same
things and forget the past alike, so they agree on the debt and take equal shares, without
knowing how many they are.
"""

from __future__ import annotations

import math
import random

from kcache.quota.backlog import Backlog

# Processes overshoot by a sixth for each tenfold rise in their number, so aim a little low.
_AIM = 0.92
# Seconds of watching before the first create, to learn what others are doing.
_WARM_UP = 1.0
# Seconds over which rates are averaged. Loads that come up to twice as late cause no oscillation.
_MEMORY = 5.0
# The load is compared with the creates of this many seconds before, which caused it.
_LAG = 4.0
# Until there is evidence, a create is taken to cause this many changes. A plain Job causes 14.
_ASSUMED_CHANGES = 30
# The power to which an overload cuts the rate. Higher yields sooner to others' load, but rings.
_BRAKE = 1.5
# A controller that is behind causes little load now and much later, which must not pass for room.
# From the first of these delays, in seconds, creates follow its speed so as to keep the second.
_BEHIND, _BACKLOG = 1.0, 2.0
# A process goes at most twice as fast as it did in the last 3 s, so a late watch causes no flood.
_GROWTH, _OWN_MEMORY = 2, 3.0
# A debt of this many seconds' creates, and at least of one, slows a process by a factor of e.
_DEBT_UNIT = 0.3
# Each unit of debt is also forgiven at this fraction of the rate. Otherwise the process with the
# lowest estimate would fall ever deeper in debt, and starve.
_FORGIVENESS = 0.12
# More units than this, a slowing by 400, are remembered only while their creates are recent.
_DEEPEST_DEBT = 6
# Seconds' worth of creates that may go at once.
_BURST = 0.2


class Pacer:
    """One process's part in holding the load at `changes_per_second`.

    Tell it of all that is seen, and call `advance` several times a second.
    """

    def __init__(self, changes_per_second: float) -> None:
        self.load = 0.0
        """The changes a second, on average."""
        self.changes_per_create: float | None = None
        """The load over the rate of creates, when there last were some."""
        self._aim = changes_per_second * _AIM
        self._age = 0.0
        self._new_changes = self._new_creates = self._new_reactions = 0
        self._recent_rate = self._lagged_rate = self._own_rate = self._reaction_rate = 0.0
        self._backlog = Backlog()
        self._debt = 0.0
        # Random, so that processes that start together do not create together.
        self._credit = random.random()

    @property
    def may_create(self) -> bool:
        return self._credit >= 1

    def see_change(self) -> None:
        self._new_changes += 1

    def see_create(self, uid: str) -> None:
        self._new_creates += 1
        self._backlog.see_create(uid, self._age)

    def see_update(self, uid: str) -> None:
        """An object of the resource that is created, as opposed to any counted one, has changed."""
        self._new_reactions += self._backlog.see_update(uid, self._age)

    def spend(self) -> None:
        """This process sends a create."""
        self._credit -= 1
        self._own_rate += 1 / _OWN_MEMORY

    def refund(self) -> None:
        """A create stored nothing, so another may take its turn."""
        self._credit += 1

    def advance(self, seconds: float) -> None:
        was_warm, self._age = self._age >= _WARM_UP, self._age + seconds
        if self._age < _WARM_UP or seconds <= 0:
            return
        changes, creates, reactions = self._new_changes, self._new_creates, self._new_reactions
        self._new_changes = self._new_creates = self._new_reactions = 0
        if not was_warm:
            self.load = changes / self._age
            self._recent_rate = creates / self._age
            # Others may have only just begun, with their load yet to come. A newcomer that took
            # their creates for cheap would crowd them out.
            self._lagged_rate = min(self._recent_rate, self.load / _ASSUMED_CHANGES)
            return
        self.load = _smooth(self.load, changes / seconds, seconds / _MEMORY)
        self._recent_rate = _smooth(self._recent_rate, creates / seconds, seconds / _LAG)
        self._lagged_rate = _smooth(self._lagged_rate, self._recent_rate, seconds / _MEMORY)
        self._reaction_rate = _smooth(self._reaction_rate, reactions / seconds, seconds / _MEMORY)
        self._own_rate = _smooth(self._own_rate, 0, seconds / _OWN_MEMORY)
        if min(self._recent_rate, self._lagged_rate) * _MEMORY >= 1 and creates:
            self.changes_per_create = self.load / self._lagged_rate
        pace = self._own_pace(self._shared_rate(), creates, seconds)
        self._credit = min(self._credit + pace * seconds, 1 + pace * _BURST)

    @property
    def _starting_rate(self) -> float:
        return self._aim / _ASSUMED_CHANGES

    def _shared_rate(self) -> float:
        """The creates a second, by all processes, that would fill the quota."""
        # With no load at all, a create is still taken to be one change.
        used = max(self.load, self._lagged_rate, math.ulp(1)) / self._aim
        scaled: float = self._lagged_rate / max(used, used**_BRAKE)
        if (delay := self._backlog.delay(self._age)) > _BEHIND:
            scaled = min(scaled, self._reaction_rate * _BACKLOG / delay)
        return max(scaled, self._starting_rate * (1 - used))

    def _own_pace(self, shared_rate: float, creates: int, seconds: float) -> float:
        """Bring the debt up to date, and give the creates a second that it leaves this process."""
        unit = max(1, shared_rate * _DEBT_UNIT)
        debt = self._debt + creates - shared_rate * seconds
        debt *= math.exp(-_FORGIVENESS * shared_rate * seconds / unit)
        self._debt = min(max(debt, -unit), _DEEPEST_DEBT * unit + self._recent_rate * _LAG)
        pace = shared_rate * math.exp(-self._debt / unit)
        return min(pace, self._starting_rate + _GROWTH * self._own_rate)


def _smooth(average: float, value: float, time_constants: float) -> float:
    """An exponential moving average, after `value` has held for that long."""
    return value + (average - value) * math.exp(-time_constants)
