"""Reads decoded JSON whose shape is not to be relied on."""

from __future__ import annotations

from typing import Any

import msgspec


def dig(document: Any, *path: str) -> Any:
    """The value at a path of keys, or None where the path ends early."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def status_of(body: bytes | str | None) -> dict[str, Any]:
    """The `Status` object in a body; empty for the text and HTML that proxies send."""
    try:
        document = msgspec.json.decode(body or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}
    return document if isinstance(document, dict) and document.get("kind") == "Status" else {}
