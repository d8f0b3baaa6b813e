"""Checks on arguments, made where the mistake is and not in a task long afterwards."""

from __future__ import annotations

import math


def check_seconds(name: str, value: float, *, zero: bool = False, endless: bool = False) -> None:
    """`zero` and `endless` say whether 0 and `math.inf` are allowed."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (0 < value < math.inf or (zero and value == 0) or (endless and value == math.inf)):
        bounds = ("" if endless else "finite and ") + ("0 or more" if zero else "above 0")
        raise ValueError(f"{name} must be {bounds}, not {value!r}")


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


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not a {type(value).__name__}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not a {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must not be empty")
