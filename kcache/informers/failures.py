"""What goes wrong for an informer: how it is reported, counted and waited out."""

from __future__ import annotations

import math
from collections.abc import Callable

import msgspec

from kcache.errors import ApiError, ConfigurationError, Error, ResponseTooLargeError, SyncError
from kcache.transport.backend import Backend
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.backoff import RECONNECT
from kcache.util.log import get_logger
from kcache.util.tasks import Signal

# After this long without a failure, the backoff starts from its shortest delay again.
HEALTHY_AFTER = 120.0
# A refusal this recent is passed on to a new caller; an older one is put to the server again.
REFUSAL_LIFE = 1.0

_NETWORK = {"not_sent": "no connection could be made", "cut": "the connection was cut"}


class UnwatchableError(SyncError):
    """The API offers list and watch, but its replies cannot be kept as a cache."""


class TooCostlyError(SyncError):
    """An automatic cache has run out of budget."""


def is_refusal(error: Error | None) -> bool:
    """Whether a retry would get the same error, as opposed to a transient failure."""
    if isinstance(error, ApiError):
        return 400 <= error.status < 500 and error.status not in (408, 410, 429)
    if isinstance(error, SyncError):
        return isinstance(error, UnwatchableError | ResponseTooLargeError | TooCostlyError)
    return error is not None


def explain(error: Exception, what: str, backend: Backend) -> Error:
    """Any failure to list or watch as an error that names what it was of, and quotes no data."""
    if isinstance(error, Error):
        return error
    failure, cause = backend.classify(error), type(error).__name__
    # Other errors' texts can hold request headers or a piece of the reply.
    if isinstance(error, OSError | msgspec.DecodeError) and str(error):
        cause += f": {error}"
    elif failure in _NETWORK:
        cause = _NETWORK[failure]
    kind = ConfigurationError if failure == "tls" else SyncError
    explained = kind(f"cannot list and watch {what}: {cause}")
    explained.__cause__ = error if failure else None
    return explained


class Attempts:
    """The failures of something that is tried until it works, and the pauses between them."""

    def __init__(self, signal: Signal, transport: Transport) -> None:
        self.error: Error | None = None
        """The latest failure, until an attempt succeeds."""
        self.failures = 0
        self._signal = signal
        self._transport = transport
        self._failed_at = -math.inf
        self._recent_failures = 0
        self._hurried = False

    @property
    def refused(self) -> bool:
        return is_refusal(self.error)

    @property
    def is_final(self) -> bool:
        """Whether a caller should get the latest failure now, and not wait for more attempts."""
        return self.refused or not (self.error is None or self._transport.has_been_answered)

    def succeeded(self) -> None:
        self.error = None

    def failed(self, error: Error) -> None:
        now = clock.now()
        if now - self._failed_at > HEALTHY_AFTER:
            self._recent_failures = 0
        self.error, self._failed_at, self._hurried = error, now, False
        self.failures += 1
        self._recent_failures += 1
        self._signal.notify()

    async def back_off(self, *, at_least: float = 0.0) -> None:
        delay = RECONNECT.delay(self._recent_failures, at_least=at_least)
        await self._signal.until(lambda: self._hurried, delay)

    def hurry(self) -> None:
        """End the current pause."""
        self._hurried = True
        self._signal.notify()

    async def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        """As `Signal.until`, but raises a final failure as soon as there is a current one."""
        outdated = -1
        if self.is_final and not condition() and clock.now() - self._failed_at > REFUSAL_LIFE:
            outdated = self.failures
            self.hurry()

        def has_failed() -> bool:
            return self.is_final and self.failures > outdated

        await self._signal.until(lambda: condition() or has_failed(), timeout)
        if condition():
            return True
        if self.error is not None and has_failed():
            raise self.error.copy()
        return False


class CallbackErrors:
    """Logs and counts the exceptions of the program's handlers, index functions and transforms."""

    def __init__(self, watching: str) -> None:
        self.count = 0
        self._log = get_logger("kcache.informers", watching=watching)

    def note(self, what: str, key: str) -> None:
        """Call while handling the exception."""
        self.count += 1
        self._log.exception(what, object=key)
