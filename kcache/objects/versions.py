"""Resource versions, which are ordered only within one resource and only as positive decimals."""

from __future__ import annotations


def ordinal(version: object) -> int | None:
    """The version as a number to compare, or None if it is opaque."""
    if isinstance(version, str) and version.isascii() and version.isdigit() and version[0] != "0":
        return int(version)
    return None
