"""Makes each client library's models: lazy ones, which decode a field when it is read, or whole."""

from __future__ import annotations

import functools
from types import ModuleType

from kcache.clients.models.lazy import LazyModels
from kcache.clients.models.plain import PlainModels

__all__ = ["codec_for"]


@functools.cache
def codec_for(client: ModuleType) -> LazyModels:
    """The codec of `kubernetes_asyncio.client`, `kubernetes.client` or `kubernetes.aio.client`."""
    if hasattr(client.V1ListMeta, "model_fields"):
        # Imported here, because only the libraries with such models install pydantic.
        from kcache.clients.models.validated import PydanticModels

        return PydanticModels(client)
    return PlainModels(client)
