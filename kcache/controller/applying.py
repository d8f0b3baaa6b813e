"""Server-side apply that is skipped when it would change nothing."""

from __future__ import annotations

import hashlib
import json
import weakref
from typing import Any, TypeVar, cast

from cachetools import LRUCache
from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient
from kcache.controller.documents import (
    Document,
    as_model,
    field,
    path_of,
    required,
    resource_of,
    send,
)
from kcache.controller.managed_fields import applied_fields
from kcache.controller.owners import add_controller_reference
from kcache.controller.reads import get_document
from kcache.util.checks import check_text

T = TypeVar("T")

# These name the object or are preconditions. No manager owns them.
_IDENTITY = ("name", "namespace", "uid", "resourceVersion")
_MOST_REMEMBERED = 100_000
# The server may store a value otherwise than it was sent: "0.5" CPUs as "500m", or a list with
# defaults filled in. So each client remembers a digest of its last apply and of the outcome.
_last_applied = weakref.WeakKeyDictionary[ApiClient, LRUCache[tuple[object, ...], bytes]]()


async def apply(
    api: ApiClient, wanted: T, *, field_manager: str, owner: Any = None, force: bool = True
) -> T:
    """Create or update an object by server-side apply, and return it as it is stored.

    Args:
        wanted: A model or a dict with every field that this manager cares about, and no other.
        owner: Becomes its controller in `ownerReferences`, and gives the default namespace.
        force: Take fields over from other managers, where otherwise the server answers 409.
    """
    resource = await resource_of(api, wanted)
    name = required(wanted, "name")
    body: Document = cast(Any, api).sanitize_for_serialization(wanted)
    body |= {"apiVersion": resource.api_version, "kind": resource.kind}
    if owner is not None:
        await add_controller_reference(api, resource, body["metadata"], owner)
    path = path_of(resource, name, body["metadata"].get("namespace"))
    stored = await _apply(api, path, None, body, field_manager, force)
    return cast(T, stored if isinstance(wanted, dict) else as_model(api, resource, stored))


async def apply_status(
    api: ApiClient, item: T, status: Any, *, field_manager: str, force: bool = True
) -> T:
    """As `apply`, for the status of a stored object. One that has been replaced is not touched."""
    resource = await resource_of(api, item)
    metadata = {"name": required(item, "name"), "uid": required(item, "uid")}
    body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
    body["status"] = cast(Any, api).sanitize_for_serialization(status)
    path = path_of(resource, metadata["name"], field(item, "metadata", "namespace"))
    stored = await _apply(api, path, "status", body, field_manager, force)
    return cast(T, stored if isinstance(item, dict) else as_model(api, resource, stored))


async def _apply(
    api: ApiClient, path: str, subresource: str | None, body: Document, manager: str, force: bool
) -> Document:
    check_text("field_manager", manager)
    remembered = _last_applied.setdefault(api, LRUCache(_MOST_REMEMBERED))
    key, stated = (path, subresource, manager), _without_identity(body)

    def outcome(stored: Document) -> bytes:
        # Where the owned fields are unknown, only an unchanged version proves anything.
        owned = applied_fields(stored, manager, subresource)
        return _digest(stated, owned or stored["metadata"].get("resourceVersion"))

    stored = await _read_if_allowed(api, path)
    if stored is not None and _meets_preconditions(body, stored):
        stored_as_stated = _digest(applied_fields(stored, manager, subresource)) == _digest(stated)
        if stored_as_stated or remembered.get(key) == outcome(stored):
            return stored
    stored = await send(
        api,
        "PATCH",
        f"{path}/{subresource}" if subresource else path,
        body,
        query={"fieldManager": manager, "force": "true" if force else "false"},
        content_type="application/apply-patch+yaml",
    )
    remembered[key] = outcome(stored)
    return stored


async def _read_if_allowed(api: ApiClient, path: str) -> Document | None:
    try:
        return await get_document(api, path)
    except ApiException as error:
        if error.status != 403:  # A program may have the right to patch, and not to get.
            raise
        return None


def _meets_preconditions(body: Document, stored: Document) -> bool:
    return all(
        body["metadata"].get(name) in (None, stored["metadata"].get(name))
        for name in ("uid", "resourceVersion")
    )


def _without_identity(body: Document) -> Document:
    rest = {name: body[name] for name in body.keys() - {"apiVersion", "kind", "metadata"}}
    metadata = {name: value for name, value in body["metadata"].items() if name not in _IDENTITY}
    return rest | {"metadata": metadata} if metadata else rest


def _digest(*values: object) -> bytes:
    """Compares as JSON does, where `1` is not `true`, and keeps no Secret's data in memory."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()
