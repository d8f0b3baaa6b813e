"""Reads decoded JSON whose shape is not to be relied on."""

from __future__ import annotations

from typing import Any


def dig(document: Any, *path: str) -> Any:
    """The value at a path of keys, or None where the path ends early."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document
