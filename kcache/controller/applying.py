"""Server-side apply that is skipped when it would change nothing."""

from __future__ import annotations

import hashlib
import itertools
import json
import weakref
from typing import Any, TypeVar, cast

from cachetools import LRUCache
from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient, Resource, live
from kcache.controller.documents import (
    APPLY_PATCH,
    MERGE_PATCH,
    Document,
    as_model,
    field,
    path_of,
    required,
    resource_of,
    send,
)
from kcache.controller.managed_fields import applied_fields
from kcache.controller.owners import add_controller_reference, check_owner, controller_of
from kcache.controller.reads import get_document, read_before_write
from kcache.objects.plain import to_plain
from kcache.util.checks import check_text

T = TypeVar("T")

# These name the object or are preconditions. No manager owns them.
_IDENTITY = ("name", "namespace", "uid", "resourceVersion")
# An object that was read has these, and the server refuses or ignores them in an apply.
_SET_BY_SERVER = ("managedFields", "creationTimestamp", "generation")
# The server ignores the version of an apply that creates, and no object has this one. So an apply
# that states it can create an object, but cannot change one.
_ONLY_IF_ABSENT = str(2**63 - 1)
# An attempt fails when someone else writes first. Beyond this, the reconcile's backoff takes over.
_ATTEMPTS = 10
_MOST_REMEMBERED = 100_000
# The server may store a value otherwise than it was sent: "0.5" CPUs as "500m", or a list with
# defaults filled in. So each client remembers a digest of its last apply and of the outcome.
_last_applied = weakref.WeakKeyDictionary[ApiClient, LRUCache[tuple[object, ...], bytes]]()


async def apply(
    api: ApiClient,
    wanted: T,
    *,
    field_manager: str,
    owner: Any = None,
    adopt: bool = False,
    force: bool = True,
) -> T:
    """Create or update an object by server-side apply, and return it as it is stored.

    It reads the object first, and sends no write if `managedFields` show that this manager already
    owns these values. That read costs no request if the resource is watched, as through `owns`;
    Secrets must also be named in `cache`. An owner in another namespace is a ValueError, since the
    garbage collector would take it for gone.

    Args:
        wanted: A model or a dict with every field that this manager cares about, and no other.
        owner: Becomes its controller in `ownerReferences`, and gives the default namespace.
        adopt: Let `owner` take an existing object that has no controller.
        force: Take fields over from other managers, where otherwise the server answers 409.

    Raises:
        OwnershipError: The object exists, and is not the owner's. It is left as it is.
    """
    resource = await resource_of(api, wanted)
    required(wanted, "name")
    body: Document = to_plain(wanted) | {"apiVersion": resource.api_version, "kind": resource.kind}
    for name in _SET_BY_SERVER:
        body["metadata"].pop(name, None)
    if owner is not None:
        await add_controller_reference(api, resource, body["metadata"], owner)
    elif adopt and controller_of(body) is None:
        raise ValueError("adopt means nothing without an owner")
    applying = _Apply(api, resource, body, None, field_manager, force)
    stored = await (applying.as_owner(adopt) if controller_of(body) else applying.run())
    return _like(wanted, api, resource, stored)


async def apply_status(
    api: ApiClient, item: T, status: Any, *, field_manager: str, force: bool = True
) -> T:
    """As `apply`, for the status of a stored object. One that has been replaced is not touched."""
    resource = await resource_of(api, item)
    metadata = {"name": required(item, "name"), "uid": required(item, "uid")}
    if namespace := field(item, "metadata", "namespace"):
        metadata["namespace"] = namespace
    body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
    body["status"] = to_plain(status)
    stored = await _Apply(api, resource, body, "status", field_manager, force).run()
    return _like(item, api, resource, stored)


class _Apply:
    """One manager's statement about one object, or about its status."""

    def __init__(
        self,
        api: ApiClient,
        resource: Resource,
        body: Document,
        subresource: str | None,
        manager: str,
        force: bool,
    ) -> None:
        check_text("field_manager", manager)
        self._api, self._body = api, body
        self._manager, self._subresource, self._force = manager, subresource, force
        self._address = resource, body["metadata"]["name"], body["metadata"].get("namespace")
        self._path = path_of(*self._address)
        self._stated = _without_identity(body)
        self._key = self._path, subresource, manager
        if api not in _last_applied:
            _last_applied[api] = LRUCache(_MOST_REMEMBERED)

    async def run(self) -> Document:
        return await self._send_unless_so(await self._read(), self._body)

    async def as_owner(self, adopt: bool) -> Document:
        """Write only to the very version whose owner was checked, so that no race can be lost."""
        metadata = self._body["metadata"]
        stated = metadata.get("resourceVersion")
        stored = await (self._read_live() if stated else self._read())
        attempts = itertools.count(1)
        while True:
            if stored is not None:
                check_owner(stored, self._body, adopt=adopt)
            version = _version(stored)
            body = self._body | {"metadata": metadata | {"resourceVersion": stated or version}}
            try:
                return await self._send_unless_so(stored, body)
            except ApiException as error:
                if error.status != 409 or stated or next(attempts) == _ATTEMPTS:
                    raise
                if _version(stored := await self._read_live()) == version:
                    raise  # The conflict is about fields, and not about the version.

    async def _send_unless_so(self, stored: Document | None, body: Document) -> Document:
        remembered = _last_applied[self._api]
        if stored is not None and _meets_preconditions(body, stored):
            owned = applied_fields(stored, self._manager, self._subresource)
            is_as_stated = _digest(owned) == _digest(self._stated)
            if is_as_stated or remembered.get(self._key) == self._outcome(stored):
                return stored
        stored = await send(
            self._api,
            "PATCH",
            f"{self._path}/{self._subresource}" if self._subresource else self._path,
            body,
            query={"fieldManager": self._manager, "force": "true" if self._force else "false"},
            content_type=APPLY_PATCH,
        )
        remembered[self._key] = self._outcome(stored)
        return stored

    def _outcome(self, stored: Document) -> bytes:
        # Where the owned fields are unknown, only an unchanged version proves anything.
        owned = applied_fields(stored, self._manager, self._subresource)
        return _digest(self._stated, owned or stored["metadata"].get("resourceVersion"))

    async def _read(self) -> Document | None:
        try:
            return await read_before_write(self._api, *self._address)
        except ApiException as error:
            if error.status != 403:  # A program may have the right to patch, and not to get.
                raise
            return None

    async def _read_live(self) -> Document | None:
        try:
            with live():
                return await get_document(self._api, self._path)
        except ApiException as error:
            if error.status != 403:
                raise
        # Without the right to get, the reply to a patch that changes nothing shows the object.
        query = {"dryRun": "All"}
        return await send(self._api, "PATCH", self._path, {}, query=query, content_type=MERGE_PATCH)


def _like(given: T, api: ApiClient, resource: Resource, stored: Document) -> T:
    is_dict = isinstance(given, dict)
    return cast(T, stored if is_dict else as_model(api, resource, stored, type(given)))


def _version(stored: Document | None) -> str:
    return _ONLY_IF_ABSENT if stored is None else required(stored, "resourceVersion")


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
