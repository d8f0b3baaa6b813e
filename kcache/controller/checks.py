"""Checks on arguments, made where the mistake is and not in a task long afterwards."""

from __future__ import annotations

import math


def check_seconds(name: str, value: float, *, zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (0 < value < math.inf or (zero and value == 0)):
        raise ValueError(f"{name} must be finite and {'0 or more' if zero else 'above 0'}: {value}")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not a {type(value).__name__}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not a {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must not be empty")
