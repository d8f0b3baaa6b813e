"""The log line that says why requests are waiting in the client."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable
from typing import NamedTuple

from kcache.util import clock
from kcache.util.log import get_logger

LONG_WAIT = 1.0
"""Seconds from which a wait is worth a line."""
_QUIET_SECONDS = 60.0

_log = get_logger("kcache.transport")


class Cause(NamedTuple):
    """Why a request waits."""

    topic: Hashable
    """Waits with one topic share one line a minute."""
    text: str
    level: int = logging.WARNING


class LongWaitLogger:
    """Logs each cause of long waits at most once a minute."""

    def __init__(self) -> None:
        self._logged_at: dict[Hashable, float] = {}

    def log(self, cause: Cause) -> None:
        now = clock.now()
        if now - self._logged_at.get(cause.topic, -math.inf) >= _QUIET_SECONDS:
            self._logged_at[cause.topic] = now
            _log.log(cause.level, "requests are waiting", cause=cause.text)
