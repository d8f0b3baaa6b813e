"""Checks on the numbers that users configure."""

from __future__ import annotations

import math


def check_rate(name: str, value: float | None) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and above 0, or None for no limit, not {value!r}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_burst(name: str, value: int | None, rate_name: str, rate: float | None) -> None:
    if value is not None:
        check_count(name, value)
        if rate is None:
            raise ValueError(f"{name} means nothing without {rate_name}")
