"""Cache-backed Kubernetes clients, for `kubernetes` and `kubernetes-asyncio`.

PYTEST_DONT_REWRITE: with KCACHE set this is imported before pytest is, which would warn of that.
"""

# With KCACHE set, every Python process imports this module at its start, so it imports nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from kcache.clients.install import install, statistics, uninstall
    from kcache.clients.kubernetes_asyncio import ApiClient
    from kcache.clients.loading import load_configuration
    from kcache.clients.shared import shared
    from kcache.clients.websockets import WsApiClient
    from kcache.discovery.discovery import Discovery
    from kcache.engine.options import Auto, Cached, live
    from kcache.engine.statistics import Statistics
    from kcache.errors import (
        AmbiguousResourceError,
        ApiError,
        ConfigurationError,
        Error,
        EventTooLargeError,
        InvalidObjectError,
        SelectorError,
        SyncError,
        SyncTimeoutError,
        UnavailableResourceError,
        UnknownResourceError,
        UsageError,
        WriteBudgetError,
        WriteQueueFullError,
    )
    from kcache.informers.informer import Informer
    from kcache.informers.lister import Lister
    from kcache.informers.statistics import InformerStatistics
    from kcache.informers.subscriptions import Event, Events, Subscription
    from kcache.objects.resources import Resource
    from kcache.quota.settings import LoadQuota
    from kcache.transport.budgets import WriteBudget
    from kcache.transport.throttle import Throttle
    from kcache.typed import Condition as Condition
    from kcache.typed import CustomResource as CustomResource
    from kcache.typed import Model as Model
    from kcache.typed import ObjectMeta as ObjectMeta
    from kcache.typed import OwnerReference as OwnerReference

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
    "InvalidObjectError",
    "Lister",
    "LoadQuota",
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
    "WsApiClient",
    "install",
    "live",
    "load_configuration",
    "shared",
    "statistics",
    "uninstall",
]

_MODULES = {
    "clients.install": ["install", "statistics", "uninstall"],
    "clients.kubernetes_asyncio": ["ApiClient"],
    "clients.loading": ["load_configuration"],
    "clients.shared": ["shared"],
    "clients.websockets": ["WsApiClient"],
    "discovery.discovery": ["Discovery"],
    "engine.options": ["Auto", "Cached", "live"],
    "engine.statistics": ["Statistics"],
    "informers.informer": ["Informer"],
    "informers.lister": ["Lister"],
    "informers.statistics": ["InformerStatistics"],
    "informers.subscriptions": ["Event", "Events", "Subscription"],
    "objects.resources": ["Resource"],
    "quota.settings": ["LoadQuota"],
    "transport.budgets": ["WriteBudget"],
    "transport.throttle": ["Throttle"],
}
# These need pydantic, so they are not in `__all__`, which must import without any extra.
_TYPED = ("Condition", "CustomResource", "Model", "ObjectMeta", "OwnerReference")
_SUBPACKAGES = ("controller", "drain", "fleet", "kubernetes", "metrics", "program", "testing")


if not TYPE_CHECKING:  # Type checkers would take any misspelt name for Any.

    def __getattr__(name: str) -> object:
        import importlib

        # Imported on first use: pytest loads this package, for its plugin, in every project that
        # has kcache installed, and importing kubernetes-asyncio takes half a second.
        if name in _SUBPACKAGES:
            return importlib.import_module(f"kcache.{name}")
        if name in _TYPED:
            return getattr(importlib.import_module("kcache.typed"), name)
        if name not in __all__:
            raise AttributeError(f"module 'kcache' has no attribute {name!r}")
        module = next((m for m, names in _MODULES.items() if name in names), "errors")
        value = globals()[name] = getattr(importlib.import_module(f"kcache.{module}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
