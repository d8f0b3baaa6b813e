"""Tells the code of an HTTP library from code that a program has put in its place.

Below the seam, such a hook could add an identity that kcache cannot see, or be a mock or recorder
that must see every call. So a client that has one is not cached.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from types import FunctionType

HARMLESS = (
    # Tracing adds headers that say nothing about who asks.
    *("opentelemetry.", "ddtrace.", "newrelic.", "sentry_sdk."),
    # Prefect's request class only switches TCP keepalive on.
    "prefect_kubernetes.utilities",
    # These make sockets cooperative.
    *("gevent.", "eventlet."),
)
"""The modules whose hooks leave a client cached."""


def are_known(pieces: Iterable[object], *homes: str) -> bool:
    """Whether these functions and classes all come from modules in `homes` or in HARMLESS."""
    allowed = (*homes, *HARMLESS)
    for piece in pieces:
        # wrapt, which tracing libraries use, has no public name for a wrapper's own function.
        while type(piece) is not FunctionType and hasattr(type(piece), "_self_wrapper"):
            if not are_known([piece._self_wrapper], *homes):  # type: ignore[attr-defined]
                return False
            piece = piece.__wrapped__  # type: ignore[attr-defined]
        # `functools.wraps` copies the module's name, and so hides whose the wrapper is.
        if hasattr(piece, "__wrapped__") or not _module_of(piece).startswith(allowed):
            return False
    return True


def sockets_are_real() -> bool:
    """False while a test has replaced or forbidden them, which would hit kcache's own too."""
    return are_known([socket.socket], "socket")


def _module_of(piece: object) -> str:
    return str(getattr(piece, "__module__", ""))
