"""The `format`s and `pattern`s of strings in a custom resource's schema."""

from __future__ import annotations

import base64
import functools
import ipaddress
import re
from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Any

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SECONDS |= {"d": 86400, "w": 7 * 86400}
_DURATION_PART = re.compile(rf"(\d*\.?\d+)\s*({'|'.join(_SECONDS)})", re.IGNORECASE)
_HOST_LABEL = r"[^\W_]([\w-]{0,61}[^\W_])?"
_UUID = r"(?i)[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}"

UNCHECKED_FORMATS = re.compile(
    r"bsonobjectid|uuid[345]|isbn(10|13)?|creditcard|ssn|(hex|rgb)color|k8s-(short|long)-name"
)
"""Those that a real server checks and the fake does not. Both ignore a format of any other name."""


def parse_duration(text: str) -> timedelta:
    """A duration such as `1h30m` or `3 days`, read as leniently as the apiserver reads one."""
    parts = _DURATION_PART.findall(text)
    if not parts and text != "0":
        raise ValueError(f"{text!r} is not a duration")
    seconds = sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)
    return timedelta(seconds=-seconds if text.startswith("-") else seconds)


def has_format(text: str, name: str) -> bool:
    try:
        return name not in _FORMATS or _FORMATS[name](text) is not None
    except (ValueError, OverflowError):
        return False


@functools.lru_cache(maxsize=4096)
def compile_pattern(text: str) -> Any:
    """A pattern in Go's syntax, which is RE2's. Raises ValueError. None if RE2 is not installed."""
    try:
        import re2
    except ImportError:
        return None
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(text, options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None


def _matching(pattern: str, then: Callable[[str], object] = str) -> Callable[[str], object]:
    return lambda text: re.fullmatch(pattern, text) and then(text)


_DATE = r"\d{4}-\d\d-\d\d"
_DATE_TIME = _matching(
    rf"(?i){_DATE}T\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)",
    lambda text: datetime.fromisoformat(text.upper()),
)
# Each gives None, or raises ValueError, for a text of another format.
_FORMATS: dict[str, Callable[[str], object]] = {
    "byte": lambda text: base64.b64decode(text, validate=True),
    "cidr": _matching(r".+/\d+", functools.partial(ipaddress.ip_network, strict=False)),
    "date": _matching(_DATE, date.fromisoformat),
    "date-time": _DATE_TIME,
    "datetime": _DATE_TIME,
    "duration": parse_duration,
    "email": _matching(r"([^<>@]*<)?[^\s<>@]+@[^\s<>@]+>?"),
    "hostname": _matching(rf"{_HOST_LABEL}(\.{_HOST_LABEL})*"),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "mac": _matching(r"(?i)([\da-f]{2}[:-]){5,19}[\da-f]{2}|([\da-f]{4}\.){2,9}[\da-f]{4}"),
    "uri": _matching(r"(/|[a-zA-Z][a-zA-Z\d+.-]*:).*"),
    "uuid": _matching(_UUID),
}
