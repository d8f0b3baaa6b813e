"""The one clock. Call it as `clock.now()`, so that a test can replace it everywhere at once."""

import time
from collections.abc import Callable

now = time.monotonic
"""Seconds since an arbitrary start. Readings from different threads and event loops compare."""


def countdown(seconds: float) -> Callable[[], float]:
    """A function that gives what is left of these seconds, for waits that share one timeout."""
    deadline = now() + seconds
    return lambda: max(deadline - now(), 0)
