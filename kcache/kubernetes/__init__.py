"""Cache-backed clients for the official `kubernetes` package."""

import importlib
from typing import TYPE_CHECKING

try:
    import kubernetes  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("kcache.kubernetes needs the official client: pip install kubernetes")
    raise

from kcache.adapters.kubernetes.api_client import ApiClient
from kcache.adapters.kubernetes.blocking import Events, Informer, Lister, Subscription
from kcache.adapters.kubernetes.blocking_discovery import Discovery

__all__ = ["ApiClient", "Discovery", "Events", "Informer", "Lister", "Subscription"]

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for Any.

    def __getattr__(name: str) -> object:
        if name == "aio":  # On first use, since it imports aiohttp.
            return importlib.import_module("kcache.kubernetes.aio")
        raise AttributeError(f"module 'kcache.kubernetes' has no attribute {name!r}")
