"""Where credentials that change come from, and when they are fetched again."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from kcache.config.entries import read_file
from kcache.config.pem import PemFile
from kcache.errors import ConfigurationError
from kcache.util.log import get_logger

_log = get_logger(__name__)

# Renewal starts this long before expiry, while requests go on with the old credential.
_RENEW_EARLY = 60.0
# A credential is no longer sent this long before expiry, which allows for clocks and transit.
_RETIRE_EARLY = 5.0
# One that arrives expired means that a clock is wrong, so the server is left to judge it a while.
_TRUST_EXPIRED = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
# A server that rejects every credential must not cause one run for each request.
_REJECTIONS, _REJECTION_WINDOW = 5, 30.0


@dataclass(frozen=True, repr=False)
class Credential:
    """A token, a client certificate or both, as one fetch gave them."""

    token: str = ""
    key_pair: PemFile | None = None
    expires: float | None = None
    """On the wall clock, which unlike the monotonic one goes on while a laptop sleeps."""

    def same_as(self, other: Credential) -> bool:
        digests = [pair and pair.digest for pair in (self.key_pair, other.key_pair)]
        return self.token == other.token and digests[0] == digests[1]


def token_problem(token: str) -> str | None:
    if not token:
        return "is empty"
    if not (token.isascii() and token.isprintable()):
        return "holds a line break or another character that a header cannot carry"
    return None


class Source:
    """Gives the latest credential to all copies of a Configuration, on any thread or event loop."""

    latest = Credential()

    def renewal(self, *, rejected: bool = False) -> Future[None] | None:
        """Renew if it is time, or `latest` was rejected. Wait for any future before `check`."""
        return None

    def check(self, *, rejected: bool = False) -> None:
        """Raise ConfigurationError if there is nothing fit to send."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Unpickled(Source):
    """Takes the place of the real source in a pickle, which must hold no credentials."""

    def check(self, *, rejected: bool = False) -> None:
        raise ConfigurationError(
            "this configuration was pickled, which leaves its credentials behind;"
            " call kcache.load_configuration in the process that uses it"
        )


class TokenFile(Source):
    """A token in a file. It is read for every request, so a replaced token is never sent."""

    def __init__(self, path: str, where: str, fallback: str = "") -> None:
        self._path = path
        self._where = where
        self.latest = Credential(fallback)
        self._problem = self._read()
        if self._problem and not fallback:
            raise ConfigurationError(self._problem)

    def renewal(self, *, rejected: bool = False) -> None:
        # A file that is being rewritten is briefly missing or empty; the last token still serves.
        problem = self._read()
        if problem and not self._problem:
            _log.warning("keeping the last token", cause=problem)
        self._problem = problem

    def check(self, *, rejected: bool = False) -> None:
        if rejected and self._problem:
            raise ConfigurationError(f"{self._problem}, and the server rejected the last token")

    def _read(self) -> str | None:
        try:
            token = read_file(self._path).decode("utf-8-sig", errors="replace").strip()
        except OSError as error:
            return f"{self._where}: cannot read the token file {self._path}: {error.strerror}"
        if problem := token_problem(token):
            return f"{self._where}: the token file {self._path} {problem}"
        self.latest = Credential(token)
        return None


class Expiring(Source):
    """Credentials that are slow to fetch. One fetch serves every caller.

    The fetch has a thread of its own, so that it belongs to no caller or event loop, and so that
    kubernetes-asyncio 32, which cannot await credentials, can still wait for it.
    """

    def __init__(self, fetch: Callable[[], Credential]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._running: Future[None] | None = None
        self._process = os.getpid()
        self._renew_at = self._retire_at = -float("inf")
        self._error: ConfigurationError | None = None
        self._pause = 0.0
        self._paused_until = -float("inf")
        self._rejections = deque([-float("inf")] * _REJECTIONS, maxlen=_REJECTIONS)

    def renewal(self, *, rejected: bool = False) -> Future[None] | None:
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._process, self._lock, self._running = os.getpid(), threading.Lock(), None
        with self._lock:
            if self._running is None and self._may_start(rejected):
                running: Future[None] = Future()
                running.set_running_or_notify_cancel()  # From here on no waiter can cancel it.
                threading.Thread(
                    target=self._run, args=(running,), name="kcache credentials", daemon=True
                ).start()
                self._running = running
            return self._running if rejected or time.time() >= self._retire_at else None

    def check(self, *, rejected: bool = False) -> None:
        error = self._error
        if error is not None and (rejected or time.time() >= self._retire_at):
            raise error.copy()

    def _may_start(self, rejected: bool) -> bool:
        now = time.monotonic()
        if now < self._paused_until and (self._error or time.time() < self._retire_at):
            return False
        if time.time() >= self._renew_at:
            return True
        if rejected and now >= self._rejections[0] + _REJECTION_WINDOW:
            self._rejections.append(now)
            return True
        return False

    def _run(self, running: Future[None]) -> None:
        outcome: Credential | ConfigurationError
        try:
            outcome = self._fetch()
        except ConfigurationError as error:
            outcome = ConfigurationError(str(error))  # Its traceback's frames hold the output.
        except Exception as error:
            outcome = ConfigurationError(f"cannot get credentials: {type(error).__name__}")
        if isinstance(outcome, ConfigurationError) and (self.latest.token or self.latest.key_pair):
            _log.warning("cannot renew the credentials", cause=str(outcome))
        with self._lock:
            if isinstance(outcome, ConfigurationError):
                self._error = outcome
                self._pause_longer()
            else:
                self._accept(outcome)
            self._running = None
        running.set_result(None)

    def _accept(self, credential: Credential) -> None:
        if credential.same_as(self.latest) and credential.expires == self.latest.expires:
            self._pause_longer()  # Many plugins answer from a cache of their own.
        else:
            self._pause, self._paused_until = 0.0, -float("inf")
        now = time.time()
        left = float("inf") if credential.expires is None else credential.expires - now
        if left <= 0:
            self._renew_at = self._retire_at = now + _TRUST_EXPIRED
        else:
            self._renew_at = now + left - min(_RENEW_EARLY, left / 2)
            self._retire_at = now + left - min(_RETIRE_EARLY, left / 10)
        self.latest, self._error = credential, None

    def _pause_longer(self) -> None:
        self._pause = min(_LONGEST_PAUSE, self._pause * 2 or _FIRST_PAUSE)
        self._paused_until = time.monotonic() + self._pause
