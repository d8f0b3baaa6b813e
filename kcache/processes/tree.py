"""The proxy of `kcache run`, as the processes below it know it."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

import msgspec

from kcache.processes import PROXY_FILE


class TreeProxy(msgspec.Struct, frozen=True, kw_only=True):
    """How to reach the proxy, and whose calls it can stand in for."""

    format: int = 1
    url: str
    token: str
    authority: str
    """A PEM certificate."""
    server: str
    token_file: str | None
    """If the proxy acts as the pod's service account: that account's token."""

    def __repr__(self) -> str:
        return f"TreeProxy({self.url})"


def tree_proxy() -> TreeProxy | None:
    path = os.environ.get(PROXY_FILE)
    return _load(path) if path else None


@functools.cache
def _load(path: str) -> TreeProxy | None:
    with contextlib.suppress(FileNotFoundError, PermissionError, msgspec.DecodeError):
        return msgspec.json.decode(Path(path).read_bytes(), type=TreeProxy)
    return None
