"""The vocabulary of `constraints.py`: small checks of one value, given its path."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable
from typing import Any

from kcache.errors import SelectorError
from kcache.objects.labels import label_selector_from_spec
from kcache.testing.apiserver.decoding import amount_of, has_type
from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.status import (
    Causes,
    bad_value,
    duplicate,
    not_allowed,
    required,
    unsupported,
)
from kcache.testing.apiserver.validation import check_key, check_name

Check = Callable[[str, Any], Causes]


def holds(test: Callable[[Any], object], detail: str) -> Check:
    """A value passes if `test` gives something true and raises no ValueError."""

    def check(path: str, value: Any) -> Causes:
        try:
            passes = test(value)
        except ValueError:
            passes = False
        if not passes:
            yield bad_value(path, value, detail)

    return check


def matches(pattern: str, detail: str) -> Check:
    return holds(lambda value: re.fullmatch(pattern, value), detail)


def between(least: int, most: int) -> Check:
    return holds(lambda n: least <= n <= most, f"must be between {least} and {most}, inclusive")


def one_of(words: str) -> Check:
    def check(path: str, value: Any) -> Causes:
        if value not in words.split():
            yield unsupported(path, value, sorted(words.split()))

    return check


def named(rule: str) -> Check:
    return lambda path, value: check_name(path, value, rule)


def each(check: Check) -> Check:
    """Applies a check to every item of a list."""
    return lambda path, items: (
        cause for index, item in enumerate(items) for cause in check(f"{path}[{index}]", item)
    )


def unique(*keys: str) -> Check:
    """No two items of a list agree in all these fields. One that lacks the first is left out."""

    def check(path: str, items: list[Document]) -> Causes:
        identities = [[item.get(key) for key in keys] for item in items]
        for index, identity in enumerate(identities):
            if identity[0] is not None and identity in identities[:index]:
                yield duplicate(f"{path}[{index}].{keys[0]}", identity[0])

    return check


def needs(fields: str) -> Check:
    return lambda path, value: (
        required(f"{path}.{key}".lstrip(".")) for key in fields.split() if not value.get(key)
    )


def any_of(fields: str) -> Check:
    def check(path: str, value: Document) -> Causes:
        if not value.keys() & fields.split():
            yield required(path, f"must specify at least one of: {', '.join(fields.split())}")

    return check


def union(fields: str = "", *, other_than: str = "", optional: bool = False) -> Check:
    """An object has exactly one of some fields or, if `optional`, at most one."""

    def check(path: str, value: Document) -> Causes:
        keys = fields.split() or [key for key in value if key not in other_than.split()]
        if len(given := [key for key in keys if key in value]) > 1:
            yield not_allowed(f"{path}.{given[1]}", f"may not be specified with `{given[0]}`")
        elif not given and not optional:
            yield required(path, f"must specify one of: {', '.join(keys) or 'its types'}")

    return check


def when(key: str, words: str, check: Check) -> Check:
    """Applies a check to an object only if a field of it has one of some values."""
    return lambda path, value: check(path, value) if value.get(key) in words.split() else iter(())


def without_fields(fields: str, detail: str) -> Check:
    return lambda path, value: (
        not_allowed(f"{path}.{key}", detail) for key in fields.split() if key in value
    )


def _is_count_or_percentage(value: Any) -> object:
    return value >= 0 if has_type(value, "integer") else re.fullmatch(r"\d+%", str(value))


positive = holds(lambda n: n > 0, "must be greater than 0")
non_negative = holds(lambda n: n >= 0, "must be greater than or equal to 0")
port_number = between(1, 65535)
count_or_percentage = holds(_is_count_or_percentage, "must be a count, or a percentage such as 5%")
ip_address = holds(ipaddress.ip_address, "must be a valid IP address")
cidr = holds(
    lambda text: "/" in text and ipaddress.ip_network(text.strip(), strict=False),
    "must be a valid CIDR value",
)
relative_path = holds(
    lambda text: not text.startswith("/") and ".." not in text.split("/"),
    "must be a relative path, and must not contain '..'",
)


def port(path: str, value: Any) -> Causes:
    """A port's number or name."""
    if has_type(value, "integer"):
        return port_number(path, value)
    return check_name(path, value if isinstance(value, str) else "", "port")


def selector(path: str, value: Document) -> Causes:
    try:
        label_selector_from_spec(value)
    except (SelectorError, KeyError):
        yield bad_value(path, value, "invalid label selector")


def resource_list(path: str, amounts: Document) -> Causes:
    for name, amount in amounts.items():
        yield from check_key(f"{path}[{name}]", name)
        yield from non_negative(f"{path}[{name}]", float(amount_of(amount)))
        if not re.fullmatch(r"cpu|memory|(ephemeral-)?storage|hugepages-.+|.+/.+", name):
            detail = "must be a standard resource type or fully qualified"
            yield bad_value(f"{path}[{name}]", name, detail)
