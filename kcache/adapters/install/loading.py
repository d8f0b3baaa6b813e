"""Imports the engine and an adapter, which takes as long as fifty requests to a nearby server."""

from __future__ import annotations

import contextlib
import gc
import importlib
import mmap
from collections.abc import Iterable
from types import ModuleType


class Loader:
    """Imports late, and for a program that forks for each task only once, not in every child."""

    def __init__(self, packages: Iterable[str]) -> None:
        self._packages = list(packages)
        self._needed = mmap.mmap(-1, len(self._packages))
        """A flag for each package. Forked children share this memory with their parent."""

    def adapter(self, package: str) -> ModuleType:
        """The module that patches this client library."""
        self._needed[self._packages.index(package)] = True
        # So many new objects would set off a collection of the whole heap, which doubles the time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            importlib.import_module("kcache.adapters.install.router")
            return importlib.import_module(f"kcache.adapters.{package.replace('.', '_')}.patch")
        finally:
            if was_collecting:
                gc.enable()

    def preload(self, packages: Iterable[str]) -> None:
        """Import those that a child has needed, so that later children inherit them.

        Call it after a fork. Before one, a module could register a fork handler and miss its first
        half.
        """
        for package in packages:
            if self._needed[self._packages.index(package)]:
                with contextlib.suppress(ImportError):  # The child has reported it.
                    self.adapter(package)
