"""Lazy models for each client library: its own classes, which decode a field when it is read."""

from __future__ import annotations

import functools
from types import ModuleType

from kcache.adapters.models.plain import PlainModels
from kcache.objects.codec import ModelCodec

__all__ = ["codec_for"]


@functools.cache
def codec_for(client: ModuleType) -> ModelCodec:
    """The codec of `kubernetes_asyncio.client`, `kubernetes.client` or `kubernetes.aio.client`."""
    if hasattr(client.V1ListMeta, "model_fields"):
        # Imported here, because only the libraries with such models install pydantic.
        from kcache.adapters.models.validated import PydanticModels

        return PydanticModels(client)
    return PlainModels(client)
