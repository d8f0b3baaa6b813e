"""Reads KCACHE when Python starts, and installs kcache once a client library is imported.

With KCACHE set, every Python process loads this at its start, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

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


def start() -> None:
    """`kcache.pth` calls this."""
    global _started
    if _started:  # Python runs a virtual environment's .pth files twice.
        return
    _started = True
    value = os.environ["KCACHE"]
    names = [name.strip() for name in value.lower().split(",") if name.strip()]
    if names in (["off"], ["0"], ["false"], ["no"]) or not value.strip():
        return
    if not names or not all(map(_could_be_a_resource, names)):
        complain(
            f"KCACHE={value!a} is not 'auto', 'off' or a list of resources such as 'auto,-pods';"
            " running uncached"
        )
        return

    def activate() -> None:
        from kcache.clients.install import install_unless_installed

        install_unless_installed(cache=names)

    hook.arm(activate)


def _could_be_a_resource(name: str) -> bool:
    name = name.removeprefix("-")
    plain = name.replace(".", "").replace("-", "")
    is_switch = name in ("true", "yes", "on")
    return name[:1].isalpha() and plain.isascii() and plain.isalnum() and not is_switch
