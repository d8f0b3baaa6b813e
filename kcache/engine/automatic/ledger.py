"""Bounds how much heavier than the stock client automatic caching can make a process."""

from __future__ import annotations

import functools
import os

# The guarantee is 500 kB and 5%. The margins are for bytes in flight, and for estimates.
ALLOWANCE = 400_000
_SHARE_AFTER_LOSSES = 0.04


class Ledger:
    """Totals, as weights. The process weighs `stock - saved + spent`."""

    def __init__(self) -> None:
        self.stock = 0
        """What the program's calls would have weighed without kcache."""
        self.saved = 0
        self.spent = 0
        self._lost = self._largest_loss = 0

    @property
    def headroom(self) -> int:
        """What may be spent before the process weighs twice the stock client, and the allowance."""
        return self.stock + ALLOWANCE + self.saved - self.spent

    @property
    def for_new_caches(self) -> float:
        """What may be risked on a new cache. Losses that repeat must stay a small share."""
        if self._lost <= ALLOWANCE:
            return self.headroom
        # The largest loss need not be earned back first. It is a fixed sum, which a long run
        # dwarfs, and without this one mistake would keep every cache away for long.
        share = self.stock * _SHARE_AFTER_LOSSES + self._largest_loss
        return self.headroom - max(0, self.stock - share)

    def note_loss(self, weight: int) -> None:
        """Some of what was spent will not come back."""
        self._lost += weight
        self._largest_loss = max(self._largest_loss, weight)

    def spend_on_overhead(self, weight: int) -> None:
        self.spent += weight
        self._lost += weight


def ledger_for(host: str) -> Ledger:
    """It outlives clients, or a program that makes one for each task would lose again and again."""
    return _ledger(os.getpid(), host)


@functools.lru_cache(maxsize=1024)
def _ledger(process: int, host: str) -> Ledger:
    return Ledger()
