"""Cache-backed clients for the official `kubernetes` package."""

import importlib
from typing import TYPE_CHECKING

try:
    import kubernetes  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("kcache.kubernetes needs the official client: pip install kubernetes")
    raise

from kcache.clients.blocking import Discovery, Events, Informer, Lister, Subscription
from kcache.clients.kubernetes import ApiClient

__all__ = ["ApiClient", "Discovery", "Events", "Informer", "Lister", "Subscription"]

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for Any.

    def __getattr__(name: str) -> object:
        if name in ("aio", "controller", "drain"):  # On first use, since they import aiohttp.
            return importlib.import_module(f"kcache.kubernetes.{name}")
        raise AttributeError(f"module 'kcache.kubernetes' has no attribute {name!r}")
