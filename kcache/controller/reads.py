"""Reads of one object that see the client's own writes, from a cache where there is one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, overload

from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient, Resource
from kcache.controller.documents import Document, as_model, path_of, send
from kcache.objects.queries import Query

T = TypeVar("T")

watched: ContextVar[Sequence[tuple[ApiClient, Resource, str | None]]]
watched = ContextVar("kcache.watched", default=())
"""The resources that the running controller caches whole, each in one namespace or in all."""

_parse = functools.lru_cache(maxsize=256)(Query.parse)


@overload
async def read(
    api: ApiClient,
    resource: type[T],
    name: str,
    namespace: str | None = None,
    *,
    raw: Literal[False] = False,
) -> T | None: ...
@overload
async def read(
    api: ApiClient,
    resource: str | type,
    name: str,
    namespace: str | None = None,
    *,
    raw: Literal[True],
) -> dict[str, Any] | None: ...
@overload
async def read(
    api: ApiClient,
    resource: str | type,
    name: str,
    namespace: str | None = None,
    *,
    raw: bool = False,
) -> Any: ...
async def read(
    api: ApiClient,
    resource: str | type,
    name: str,
    namespace: str | None = None,
    *,
    raw: bool = False,
) -> Any:
    """An object of any resource, or None if there is none. `raw` gives a dict for a model."""
    resolved = await api.discovery.resolve(resource)
    document = await get_document(api, path_of(resolved, name, namespace))
    return document if raw or document is None else as_model(api, resolved, document, resource)


async def read_before_write(
    api: ApiClient, resource: Resource, name: str, namespace: str | None
) -> Document | None:
    """As `get_document`, but an absence from the controller's cache costs no request to confirm."""
    if {(api, resource, None), (api, resource, namespace)}.isdisjoint(watched.get()):
        return await get_document(api, path_of(resource, name, namespace))
    return await select_document(api, resource, name, namespace)


async def get_document(api: ApiClient, path: str) -> Document | None:
    try:
        return await send(api, "GET", path)
    except ApiException as error:
        if error.status != 404:
            raise
        return None


async def select_document(
    api: ApiClient,
    resource: Resource,
    name: str,
    namespace: str | None,
    label_selector: str | None = None,
    field_selector: str | None = None,
) -> Document | None:
    """An object, if it exists and matches the selectors.

    This lists by name. Unlike a get, that applies selectors, needs no right that an informer
    lacks, and is answered from a cache when the object is absent too.
    """
    collection = path_of(resource, name, namespace).rpartition("/")[0]
    scope = _parse(namespace if resource.namespaced else None, label_selector, field_selector)
    wanted = scope.named(name)
    if (cached := await api._engine.select(resource, wanted)) is not None:
        return cached[0].document() if cached else None
    query = {"fieldSelector": str(wanted.fields)}
    if label_selector:
        query["labelSelector"] = label_selector
    items = (await send(api, "GET", collection, query=query))["items"]
    return {"apiVersion": resource.api_version, "kind": resource.kind} | items[0] if items else None
