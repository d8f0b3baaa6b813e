"""Reads KCACHE when Python starts, and installs kcache once a client library is imported.

With KCACHE set, every Python process loads this at its start, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from kcache.processes import PROXY_FILE, REPORT_TREE
from kcache.util.stderr import complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

MODULES = {
    f"{package}.client.api_client": package
    for package in ("kubernetes", "kubernetes.aio", "kubernetes_asyncio")
}
"""The modules that define a stock `ApiClient`, and their packages."""
ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

_OTHER_CLIENTS = ("kopf", "kr8s", "lightkube", "pykube")


class ImportHook:
    """A finder that leaves the finding to the others, and calls back once a client has loaded."""

    def __init__(self) -> None:
        self._callback: Callable[[], object] | None = None

    def arm(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def disarm(self) -> None:
        self._callback = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def fire(self) -> None:
        if self._callback is not None:
            self._callback()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MODULES or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec, self.fire)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._loaded()


hook = ImportHook()


_started = False
_reporter: int | None = None
"""The process that is to print the report, if it is this one or the one that forked it."""


def start(*, is_injected: bool = False) -> None:
    """`kcache.pth` calls this, and so does `bootstrap/sitecustomize.py`."""
    global _started
    # Python runs a virtual environment's .pth files twice.
    if _started or os.environ.get("KCACHE", "").strip().lower() in ("", *OFF):
        return
    _started = True

    def activate() -> None:
        try:
            if is_injected:
                from kcache.clients.requirements import check_requirements

                check_requirements()
            from kcache.clients.install import install_from_environment

            install_from_environment()
        except Exception as error:  # Whatever it is, the program must go on.
            hook.disarm()
            cause = error if isinstance(error, ValueError) else f"cannot load here: {error!r}"
            complain(f"{cause}; running uncached")

    hook.arm(activate)
    begin_report()


def begin_report() -> None:
    """With KCACHE_REPORT, the first process of a tree reports at its exit, for all of them."""
    global _reporter
    if os.environ.get("KCACHE_REPORT", "").strip().lower() in ON:
        import atexit

        atexit.unregister(end_report)
        atexit.register(end_report)
        if REPORT_TREE not in os.environ:
            os.environ[REPORT_TREE], _reporter = os.urandom(8).hex(), os.getpid()


def end_report() -> None:
    global _reporter
    unserved = [name for name in _OTHER_CLIENTS if name in sys.modules]
    if unserved and PROXY_FILE not in os.environ:
        complain(f"cannot serve {' or '.join(unserved)} inside a process; use `kcache run`")
    if _reporter == os.getpid() and sys.stderr is not None:
        _reporter = None
        try:
            from kcache.processes import board, report
        except ImportError:  # It was injected into another Python, and has said so.
            return
        tree = [each for each in board.entries() if each.tree == os.environ.get(REPORT_TREE)]
        if tree or any(module in sys.modules for module in MODULES):
            print(report.report(board.total(tree)), file=sys.stderr)
