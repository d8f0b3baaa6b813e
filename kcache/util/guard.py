"""Lets a higher layer forbid the writes of work that it cannot stop, such as a thread's."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

write_guard: ContextVar[Callable[[], None]] = ContextVar("kcache.guard", default=lambda: None)
"""Called just before each attempt to send a write. It raises if the caller may not."""
