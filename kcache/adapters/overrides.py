"""Tells whether a program has put code of its own in place of the stock client's."""

from __future__ import annotations

import functools
from operator import attrgetter
from types import FunctionType
from typing import Any

_STOCK_MODULES = (
    "kubernetes.client.",
    "kubernetes.aio.client.",
    "kubernetes_asyncio.client.",
    "kcache.",
)


class MethodSet:
    """Methods that kcache takes a short cut around, unless the program changed one."""

    def __init__(self, *names: str) -> None:
        self._names = frozenset(names)
        # With a single name, attrgetter would give no tuple.
        self._functions_of = attrgetter(*names, names[0])

    def are_stock(self, instance: Any) -> bool:
        if not vars(instance).keys().isdisjoint(self._names):
            return False
        # Looked up for each call, since a class can be patched at any time.
        return _are_stock(self._functions_of(type(instance)))


@functools.lru_cache(maxsize=64)
def is_stock(function: object) -> bool:
    """Whether it is the library's or kcache's, and so is everything that it wraps."""
    # Not by `__module__`, which a wrapper copies from what it wraps.
    return (
        type(function) is FunctionType
        and function.__globals__.get("__name__", "").startswith(_STOCK_MODULES)
        and (not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__))
    )


@functools.lru_cache(maxsize=64)
def _are_stock(functions: tuple[object, ...]) -> bool:
    return all(map(is_stock, functions))
