"""Patches the client libraries that the process imports, and undoes it.

Importing the engine costs more than a short script could save, so this module imports it late.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kcache.adapters.aio.tls_contents import note_new_clients
from kcache.adapters.install.first_calls import FirstCalls
from kcache.adapters.install.hook import MODULES, complain, hook
from kcache.adapters.install.loading import Loader
from kcache.util.interruptions import is_from_signal_handler

if TYPE_CHECKING:
    from kcache.adapters.install.router import ProcessRouter
    from kcache.engine.statistics import Statistics

# The adapters depend on the libraries' internals, so only releases that were tested are patched.
_RELEASES = {
    "kubernetes": range(29, 38),
    "kubernetes.aio": range(36, 38),
    "kubernetes_asyncio": range(32, 38),
}

_lock = threading.RLock()
_current: _Installation | None = None


def install(**options: Any) -> None:
    """Make every stock `ApiClient` of the process share caches, whenever it was or will be made.

    Clients share only if their server and their user are the same. `KCACHE=auto` in the
    environment has the same effect. A second call replaces the first.

    Args:
        **options: Those of `kcache.ApiClient`, such as `cache` and `max_staleness`.

    Raises:
        TypeError: An option is unknown, or of the wrong type.
        ValueError: An option is out of range. Either error leaves an earlier installation as it is.
    """
    global _current
    installation = _Installation(options, patient=False)
    installation.router()  # Checks the options, while the earlier installation still stands.
    uninstall()
    _current = installation
    installation.start()


def install_from_environment(names: list[str]) -> None:
    """As `install(cache=names)`, once the program has imported a client library."""
    global _current
    with _lock:
        if _current is None:
            patient = names == ["auto"] and not _wants_report()
            _current = _Installation({"cache": names}, patient=patient)
        _current.start()


def uninstall() -> None:
    """Give stock clients their own behaviour back, and end kcache's watches and threads."""
    global _current
    with _lock:
        ending, _current = _current, None
        hook.disarm()
    if ending is not None:
        ending.stop()


def statistics() -> Statistics:
    """The totals of every installed engine, in all threads and event loops.

    All are zero without an installation. A `kcache.ApiClient` has a `statistics()` of its own.
    """
    from kcache.adapters.install.totals import add_up

    installation = _current
    return add_up([]) if installation is None else installation.router().usage().statistics


class _Installation:
    """The patches of one `install`, and the router that they lead to.

    A `patient` one leaves a program's first calls to the stock code.
    """

    def __init__(self, options: dict[str, Any], *, patient: bool) -> None:
        self._options = options
        self._first_calls = FirstCalls(patient=patient)
        self._loader = Loader(_RELEASES)
        self._router: ProcessRouter | None = None
        self._seen: set[str] = set()
        self._patched: set[str] = set()
        self._undo: list[Callable[[], object]] = []
        self._stopped = False

    def start(self) -> None:
        hook.arm(self._adopt_libraries)
        self._adopt_libraries()

    def stop(self) -> None:
        with _lock:
            self._stopped = True
            while self._undo:
                self._undo.pop()()
        if self._router is not None:
            self._router.close()

    def after_fork(self) -> None:
        self._first_calls.after_fork()
        if self._router is not None:
            self._router.after_fork()

    def after_fork_in_parent(self) -> None:
        self._loader.preload(self._seen - self._patched)

    def router(self) -> ProcessRouter:
        # No import happens under the lock: a thread that is importing a client may wait for it.
        from kcache.adapters.install.router import ProcessRouter
        from kcache.engine.options import Options

        with _lock:
            if self._router is None:
                self._router = ProcessRouter(Options(**self._options), self._first_calls.in_flight)
            return self._router

    def at_exit(self) -> None:
        if _wants_report() and sys.stderr is not None:
            from kcache.adapters.install.report import report

            print(report(self.router().usage()), file=sys.stderr)
        if self._router is not None:
            self._router.at_exit()

    def _adopt_libraries(self) -> None:
        with _lock:
            for module, package in MODULES.items():
                client = getattr(sys.modules.get(module), "ApiClient", None)
                if client is not None and package not in self._seen and not self._stopped:
                    self._seen.add(package)
                    self._adopt(package, client)

    def _adopt(self, package: str, client: type) -> None:
        version = str(getattr(sys.modules.get(package.partition(".")[0]), "__version__", "?"))
        releases = _RELEASES[package]
        if version.partition(".")[0] in map(str, releases):
            is_async = package != "kubernetes"
            if is_async:
                self._undo.append(note_new_clients(package))
            # The library may still be half imported, so the patch waits for its first call.
            undo = self._first_calls.intercept(
                client, lambda: self._patch(package), asynchronous=is_async
            )
            self._undo.append(undo)
        else:
            complain(
                f"{package} {version} is not supported, only {releases[0]} to {releases[-1]};"
                " its clients run uncached"
            )

    def _patch(self, package: str) -> None:
        try:
            adapter = self._loader.adapter(package)
            router = self.router()
            with _lock:
                if package not in self._patched and not self._stopped:
                    self._patched.add(package)
                    self._undo.append(adapter.patch(router))
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            complain(f"cannot serve {package}, so its clients run uncached: {error!r}")
            logging.getLogger(__name__).debug("the adapter failed to load", exc_info=True)


def _wants_report() -> bool:
    return os.environ.get("KCACHE_REPORT", "").strip().lower() in ("1", "true", "yes", "on")


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # A thread that the child lacks may have held the old one.
    if _current is not None:
        _current.after_fork()


def _after_fork_in_parent() -> None:
    if _current is not None:
        _current.after_fork_in_parent()


@atexit.register
def _at_exit() -> None:
    if _current is not None:
        _current.at_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork, after_in_parent=_after_fork_in_parent)
