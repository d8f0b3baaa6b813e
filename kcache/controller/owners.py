"""Owner references, by which the garbage collector deletes an object along with its owner."""

from __future__ import annotations

from typing import Any

from kcache import ApiClient, Resource
from kcache.controller.documents import Document, field, required, resource_of


async def owner_reference(api: ApiClient, owner: Any, *, controller: bool = True) -> Document:
    """An entry for `ownerReferences`. An object has at most one owner that is its `controller`."""
    reference = await reference_to(api, owner)
    return reference | {"controller": True, "blockOwnerDeletion": True} if controller else reference


async def reference_to(api: ApiClient, item: Any) -> Document:
    """The fields by which owner references and Events name a stored object."""
    resource = await resource_of(api, item)
    identity = {"name": required(item, "name"), "uid": required(item, "uid")}
    return {"apiVersion": resource.api_version, "kind": resource.kind} | identity


async def add_controller_reference(
    api: ApiClient, resource: Resource, metadata: Document, owner: Any
) -> None:
    """Edit the metadata of an object of `resource`, so that `owner` is its controller."""
    reference = await owner_reference(api, owner)
    namespace = field(owner, "metadata", "namespace")
    if namespace and resource.namespaced and not metadata.get("namespace"):
        metadata["namespace"] = namespace
    # The server accepts such a reference, and the garbage collector then misreads it.
    if namespace and (not resource.namespaced or metadata["namespace"] != namespace):
        raise ValueError(
            f"{reference['kind']} {namespace}/{reference['name']} can own objects only in its own"
            f" namespace, and {resource.kind} {metadata['name']} is outside it"
        )
    stated = metadata.get("ownerReferences") or ()
    others = [each for each in stated if each.get("uid") != reference["uid"]]
    metadata["ownerReferences"] = [*others, reference]
