"""Exponential backoff."""

from __future__ import annotations

import random
from dataclasses import dataclass

# Clients that the server refused together must not all return at the moment that it named.
_RETRY_AFTER_JITTER = 0.25


@dataclass(frozen=True, slots=True)
class Backoff:
    """Delays that double from `first` to `longest`, each lengthened by up to the share `jitter`."""

    first: float
    longest: float
    jitter: float = 0.25

    def delay(self, failures: int, *, at_least: float = 0.0) -> float:
        """Seconds to wait after this many failures in a row. `at_least` is for `Retry-After`."""
        doubled = min(self.first * 2.0 ** min(failures - 1, 64), self.longest)
        return max(_lengthen(doubled, self.jitter), _lengthen(at_least, _RETRY_AFTER_JITTER))


def _lengthen(seconds: float, share: float) -> float:
    return seconds * random.uniform(1, 1 + share)


RECONNECT = Backoff(0.4, 15.0, jitter=1.0)
"""For lists and watches. As in client-go, a long outage costs each a few requests a minute."""
