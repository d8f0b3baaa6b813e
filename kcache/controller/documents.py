"""Objects as models or as dicts, and requests about them that work for any resource."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from kcache import ApiClient, Resource
from kcache.clients.models import codec_for
from kcache.objects.resources import custom_name

Document = dict[str, Any]
"""An object as the server's JSON has it."""

MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"


def field(item: Any, *path: str) -> Any:
    """The value at a path of JSON names in a model or a dict, or None where the path ends."""
    for name in path:
        if item is None:
            break
        item = item.get(name) if isinstance(item, dict) else getattr(item, _attribute(name), None)
    return item


@functools.cache
def _attribute(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)


def required(item: Any, name: str) -> str:
    """A field of the metadata that must be there, such as the UID of a stored object."""
    if not (value := field(item, "metadata", name)):
        raise ValueError(f"the object, a {type(item).__name__}, has no metadata.{name}")
    return cast(str, value)


def timestamp(moment: datetime.datetime | None = None) -> str:
    """A time, by default the present, as the API writes it."""
    moment = moment or datetime.datetime.now(datetime.UTC)
    return moment.astimezone(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def resource_of(api: ApiClient, item: Any) -> Resource:
    """An object's resource. A model's class tells it, since the items of a list have no kind."""
    kind, api_version = field(item, "kind"), field(item, "apiVersion")
    if kind and api_version:
        return await api.discovery.resolve(kind, api_version=api_version)
    if not hasattr(item, "openapi_types"):
        raise ValueError(f"the object, a {type(item).__name__}, has no apiVersion and kind")
    return await api.discovery.resolve(type(item))


@functools.lru_cache(maxsize=1024)  # A reconcile asks for the same few paths again and again.
def path_of(resource: Resource, name: str, namespace: str | None) -> str:
    if resource.namespaced and not namespace:
        raise ValueError(f"{resource} are namespaced, so {name!r} needs a namespace")
    return resource.path(namespace if resource.namespaced else None, name)


def as_model(api: ApiClient, resource: Resource, document: Document, named_by: Any) -> Any:
    """An instance of the `CustomResource` class that named the resource, or a built-in model.

    Other custom resources have no model, and stay dicts.
    """
    if custom_name(named_by):
        return named_by.from_dict(document)
    codec = codec_for(api._library)
    model = codec.model_for(resource.group, resource.version, resource.kind)
    return (
        document if model is None else codec.decode(model.__name__, msgspec.json.encode(document))
    )


async def send(
    api: ApiClient,
    method: str,
    path: str,
    body: Document | None = None,
    *,
    query: Mapping[str, str] | None = None,
    content_type: str = "application/json",
) -> Document:
    """Make a request as the generated API classes do, so caches and budgets apply to it."""
    reply = await cast(Any, api).call_api(
        path,
        method,
        query_params=list((query or {}).items()),
        header_params={"Accept": "application/json", "Content-Type": content_type},
        body=body,
        auth_settings=["BearerToken"],
        response_types_map={200: "object", 201: "object"},
        _return_http_data_only=True,
    )
    return cast(Document, reply)
