"""Cache-backed Kubernetes clients for kubernetes-asyncio."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kcache.client.api_client import ApiClient
    from kcache.client.options import Auto, Cached, live
    from kcache.client.shared import shared
    from kcache.client.statistics import Statistics
    from kcache.discovery.discovery import Discovery
    from kcache.discovery.errors import UnavailableResourceError
    from kcache.errors import (
        AmbiguousResourceError,
        ApiError,
        ConfigurationError,
        Error,
        EventTooLargeError,
        SelectorError,
        SyncError,
        SyncTimeoutError,
        UnknownResourceError,
        UsageError,
    )
    from kcache.informers.informer import Informer
    from kcache.informers.lister import Lister
    from kcache.informers.statistics import InformerStatistics
    from kcache.informers.subscriptions import Event, Events, Subscription
    from kcache.objects.resources import Resource
    from kcache.transport.budgets import WriteBudget, WriteBudgetError, WriteQueueFullError
    from kcache.transport.configuration import load_configuration
    from kcache.transport.throttle import Throttle

__all__ = [
    "AmbiguousResourceError",
    "ApiClient",
    "ApiError",
    "Auto",
    "Cached",
    "ConfigurationError",
    "Discovery",
    "Error",
    "Event",
    "EventTooLargeError",
    "Events",
    "Informer",
    "InformerStatistics",
    "Lister",
    "Resource",
    "SelectorError",
    "Statistics",
    "Subscription",
    "SyncError",
    "SyncTimeoutError",
    "Throttle",
    "UnavailableResourceError",
    "UnknownResourceError",
    "UsageError",
    "WriteBudget",
    "WriteBudgetError",
    "WriteQueueFullError",
    "live",
    "load_configuration",
    "shared",
]

_MODULES = {
    "client.api_client": ["ApiClient"],
    "client.options": ["Auto", "Cached", "live"],
    "client.shared": ["shared"],
    "client.statistics": ["Statistics"],
    "discovery.discovery": ["Discovery"],
    "discovery.errors": ["UnavailableResourceError"],
    "informers.informer": ["Informer"],
    "informers.lister": ["Lister"],
    "informers.statistics": ["InformerStatistics"],
    "informers.subscriptions": ["Event", "Events", "Subscription"],
    "objects.resources": ["Resource"],
    "transport.budgets": ["WriteBudget", "WriteBudgetError", "WriteQueueFullError"],
    "transport.configuration": ["load_configuration"],
    "transport.throttle": ["Throttle"],
}
_SUBPACKAGES = ("controller", "drain", "fleet", "metrics", "program", "testing")


if not TYPE_CHECKING:  # Type checkers would take any misspelt name for Any.

    def __getattr__(name: str) -> Any:
        # Imported on first use: pytest loads this package, for its plugin, in every project that
        # has kcache installed, and importing kubernetes-asyncio takes half a second.
        if name in _SUBPACKAGES:
            return importlib.import_module(f"kcache.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'kcache' has no attribute {name!r}")
        module = next((m for m, names in _MODULES.items() if name in names), "errors")
        value = globals()[name] = getattr(importlib.import_module(f"kcache.{module}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
