"""The one clock. Call it as `clock.now()`, so that a test can replace it everywhere at once."""

import time

now = time.monotonic
"""Seconds since an arbitrary start. Readings from different threads and event loops compare."""
