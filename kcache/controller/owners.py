"""Owner references, by which the garbage collector deletes an object along with its owner."""

from __future__ import annotations

from typing import Any

from kcache import ApiClient, Error, Resource
from kcache.controller.documents import Document, field, required, resource_of
from kcache.objects.packing import key_of


class OwnershipError(Error):
    """An object that was to be applied for an owner exists, and is not that owner's."""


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


def controller_of(document: Document) -> Document | None:
    """The one entry of `ownerReferences` that is the object's controller, if there is one."""
    references = field(document, "metadata", "ownerReferences") or ()
    return next((each for each in references if each.get("controller")), None)


def check_owner(stored: Document, wanted: Document, *, adopt: bool) -> None:
    """Raise unless the controller that `wanted` names may have the stored object."""
    claimant, holder = controller_of(wanted) or {}, controller_of(stored)
    metadata = stored["metadata"]
    owners = [holder] if holder else metadata.get("ownerReferences") or []
    if any(each["uid"] == claimant.get("uid") for each in owners) or (adopt and not holder):
        return
    belongs = f"belongs to {' and '.join(map(_named, owners))}" if owners else "has no owner"
    subject = f"{stored['kind']} {key_of(metadata['name'], metadata.get('namespace'))}"
    advice = "" if holder else "; pass adopt=True to take it, and have it deleted with its owner"
    raise OwnershipError(
        f"{subject} exists and {belongs}, so it is not applied for {_named(claimant)}{advice}"
    )


def _named(reference: Document) -> str:
    # With the UID, since an owner that was deleted and made again is another owner.
    return f"{reference.get('kind')} {reference.get('name')} (UID {reference.get('uid')})"
