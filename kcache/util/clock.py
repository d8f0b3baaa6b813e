"""The one clock. Call it as `clock.now()`, so that a test can replace it everywhere at once."""

import functools
import sys
import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
"""Seconds since an arbitrary start. Readings from different threads and event loops compare."""

if sys.platform != "win32":
    # freezegun stops `time.monotonic` in every thread, and on Linux so does a suspended machine.
    now = functools.partial(
        time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    )


def countdown(seconds: float) -> Callable[[], float]:
    """A function that gives what is left of these seconds, for waits that share one timeout."""
    deadline = now() + seconds
    return lambda: max(deadline - now(), 0)
