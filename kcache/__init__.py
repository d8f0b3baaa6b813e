"""Cache-backed Kubernetes clients, for `kubernetes` and `kubernetes-asyncio`."""

# With KCACHE set, every Python process imports this module at its start, so it imports nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from kcache.adapters.aio.shared import shared
    from kcache.adapters.install.installation import install, statistics, uninstall
    from kcache.adapters.kubernetes_asyncio.api_client import ApiClient
    from kcache.adapters.kubernetes_asyncio.loading import load_configuration
    from kcache.adapters.kubernetes_asyncio.ws_client import WsApiClient
    from kcache.discovery.discovery import Discovery
    from kcache.discovery.errors import UnavailableResourceError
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
        UnknownResourceError,
        UsageError,
    )
    from kcache.informers.informer import Informer
    from kcache.informers.lister import Lister
    from kcache.informers.statistics import InformerStatistics
    from kcache.informers.subscriptions import Event, Events, Subscription
    from kcache.objects.resources import Resource
    from kcache.quota.settings import LoadQuota
    from kcache.transport.budgets import WriteBudget, WriteBudgetError, WriteQueueFullError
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
    "adapters.install.installation": ["install", "statistics", "uninstall"],
    "adapters.kubernetes_asyncio.api_client": ["ApiClient"],
    "adapters.kubernetes_asyncio.loading": ["load_configuration"],
    "adapters.aio.shared": ["shared"],
    "adapters.kubernetes_asyncio.ws_client": ["WsApiClient"],
    "discovery.discovery": ["Discovery"],
    "discovery.errors": ["UnavailableResourceError"],
    "engine.options": ["Auto", "Cached", "live"],
    "engine.statistics": ["Statistics"],
    "informers.informer": ["Informer"],
    "informers.lister": ["Lister"],
    "informers.statistics": ["InformerStatistics"],
    "informers.subscriptions": ["Event", "Events", "Subscription"],
    "objects.resources": ["Resource"],
    "quota.settings": ["LoadQuota"],
    "transport.budgets": ["WriteBudget", "WriteBudgetError", "WriteQueueFullError"],
    "transport.throttle": ["Throttle"],
}
# These need pydantic, so they are not in `__all__`, which must import without any extra.
_TYPED = ("Condition", "CustomResource", "Model", "ObjectMeta", "OwnerReference")
_SUBPACKAGES = ("controller", "drain", "fleet", "kubernetes", "metrics", "program", "testing")


if not TYPE_CHECKING:  # Type checkers would take any misspelt name for Any.

    def __getattr__(name: str) -> object:
        import importlib
        import sys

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
        # Programs catch an ApiError as their library's ApiException, with no client made yet.
        is_official = "kubernetes" in sys.modules and "kubernetes_asyncio" not in sys.modules
        if isinstance(value, type) and issubclass(value, Exception) and not is_official:
            from kcache.errors import ApiError

            if issubclass(value, ApiError):
                importlib.import_module("kcache.adapters.kubernetes_asyncio.errors")
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
