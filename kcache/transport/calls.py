"""The state of one request across its attempts: how much time it has, and what it has met."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NoReturn

from kcache.errors import RequestTimeoutError, UsageError
from kcache.transport.backend import Sender
from kcache.transport.budgets import Scope
from kcache.transport.congestion import Slot
from kcache.transport.messages import Request, Response
from kcache.transport.quotas import QuotaLimiter
from kcache.util import clock


class Call:
    """One request on its way through its attempts."""

    def __init__(self, request: Request, sender: Sender) -> None:
        self.request = request
        self.sender = sender
        self.began = clock.now()
        self.stored_size = request.body_size if request.may_store else None
        """The size of a write's body; None for a request that stores nothing."""
        self.budgets: tuple[Scope, ...] = ()
        """The WriteBudgets that each attempt must pass."""
        self.admitted_by: list[QuotaLimiter] = []
        """The quotas that must be told how it ended."""
        self.slot: Slot | None = None
        """Its place in the throttle, from an attempt's admission to its end."""
        self.attempts = 0
        self.doing: str | Callable[[], str] = "waiting for discovery"
        """What it waits for now. A function is called only if someone asks."""
        self.last_failure: Response | Exception | None = None
        """What came of the latest attempt that is being retried."""

    @property
    def time_left(self) -> float:
        total = self.request.timeouts.total
        return math.inf if total is None else self.began + total - clock.now()

    @property
    def retry_limit(self) -> float | None:
        """With no total timeout: the seconds after which no further attempt may start."""
        total, connect, read = self.request.timeouts
        return None if total else (connect or 0) + (read or 0) or None

    @property
    def queue_limit(self) -> float | None:
        """The seconds that each attempt may wait to be sent, as for a connection from a pool."""
        return self.request.timeouts.connect or self.retry_limit

    def next_attempt(self, *, exceeds_pool: bool) -> Request:
        """The request with what is left of its total timeout."""
        request = self.request
        if request.timeouts.total is not None:
            left = request.timeouts.with_total_left(self.time_left)
            request = dataclasses.replace(request, timeouts=left)
        return dataclasses.replace(request, streaming=True) if exceeds_pool else request

    def time_out(self, limit: Literal["total", "connect", "read"], seconds: float) -> NoReturn:
        message = f"timed out after {seconds:g} s, while {self._describe()}"
        raise RequestTimeoutError(message, limit) from self._last_error()

    def fail(self, error: Exception) -> NoReturn:
        """Raise the library's own error. A timeout also tells of the attempts before it."""
        if self.last_failure is None or self.sender.classify(error) != "timeout":
            raise error
        error.args = (f"{str(error) or 'timed out'}, while {self._describe()}",)
        raise error from self._last_error()

    def closed_error(self) -> UsageError:
        return UsageError(f"this kcache.ApiClient closed while {self._describe()}")

    def _describe(self) -> str:
        """For errors. It tells of earlier failures, since they are why the time ran out."""
        text = f"{self.request} was {self.doing() if callable(self.doing) else self.doing}"
        if self.last_failure is None:
            return text
        detail = f": {self.last_failure}" if isinstance(self.last_failure, Exception) else ""
        return f"{text}; before that, {summary(self.last_failure)}{detail}"

    def _last_error(self) -> Exception | None:
        """`last_failure` in a form that can be the `__cause__` of an error."""
        failure = self.last_failure
        return failure.refusal(str(self.request)) if isinstance(failure, Response) else failure


def summary(failure: Response | Exception) -> str:
    """Safe to log: the text of a library's error may quote a URL."""
    if isinstance(failure, Response):
        return f"the server answered {failure.status}"
    return f"the connection failed with {type(failure).__name__}"
