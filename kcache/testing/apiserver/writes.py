"""Create, update and apply."""

from __future__ import annotations

import random
import re
import uuid
from typing import Any

from kcache.objects.documents import dig
from kcache.testing.apiserver import admission
from kcache.testing.apiserver.custom_validation import check_custom
from kcache.testing.apiserver.decoding import Undecodable
from kcache.testing.apiserver.messages import Document, clone, encode, timestamp, without
from kcache.testing.apiserver.ownership import Manager, Ownership
from kcache.testing.apiserver.pod_rules import with_part_of
from kcache.testing.apiserver.resources import NAMESPACES, PODS, Resource
from kcache.testing.apiserver.rules import check_built_in
from kcache.testing.apiserver.schemas import schema_of
from kcache.testing.apiserver.settings import Settings
from kcache.testing.apiserver.status import (
    NOT_ENFORCED,
    Cause,
    StatusError,
    bad_value,
    conflict,
    identify,
    invalid,
    not_found,
    quote,
)
from kcache.testing.apiserver.store import Store
from kcache.testing.apiserver.unenforced import Unenforced
from kcache.testing.apiserver.validation import check_metadata
from kcache.testing.apiserver.write_decoding import (
    Write,
    decode_applied,
    decode_body,
    undecodable,
    with_defaults,
)

_ETCD_LIMIT = 1536 * 1024
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_STALE = (
    "the object has been modified; please apply your changes to the latest version and try again"
)
_PARTS_OF_PODS = ("ephemeralcontainers", "resize")
_FIXED_UNDER_STATUS = {"Pod": ["ownerReferences"], "Deployment": ["labels"]}
# Its own generator, so that a test's `random.seed` neither fixes names nor is disturbed by them.
_random = random.Random()


class Writer:
    """Takes a write through decoding, defaulting, admission and validation to the store."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.settings = settings
        self.unenforced = Unenforced(allowed=settings.allow_unenforced)

    def existing(self, write: Write) -> Document:
        document = self.store.get(write.resource, write.namespace, write.name or "")
        if document is None:
            raise not_found(write.resource, write.name or "")
        return document

    def create(self, write: Write, body: Any, ownership: Ownership | None = None) -> Document:
        resource = write.resource
        new = decode_body(write, body, None)
        metadata = new["metadata"]
        if resource.namespaced:
            shown = metadata.get("name") or metadata.get("generateName")
            admission.check_namespace(self.store, resource, metadata["namespace"], shown)
        if resource.custom:
            admission.check_definition(self.store, resource, metadata.get("name"))
        if "status" in resource.subresources and resource.kind != "Node":
            new.pop("status", None)
        if ownership is None:
            ownership = Ownership(schema_of(resource), metadata.get("managedFields", ()))
            ownership.update(Manager(write.manager, "Update"), {}, new)
        ownership.write(new)
        if not metadata.get("name") and metadata.get("generateName"):
            metadata["name"] = self._generate_name(resource, metadata)
        for key in ("deletionTimestamp", "deletionGracePeriodSeconds", "selfLink"):
            metadata.pop(key, None)
        metadata |= {"uid": str(uuid.uuid4()), "creationTimestamp": timestamp()}
        if self._counts_generations(resource):
            metadata["generation"] = 1
        if not resource.custom:
            admission.admit(self.store, resource, new, None)
            if resource.kind == "CertificateSigningRequest":
                new.setdefault("spec", {}).update(write.user)
        unenforced = self._validate(write, new, None)
        if resource.custom:
            new = with_defaults(resource, new)  # The status that was dropped may have one.
        # The check is the storage's, which a dry run does not reach.
        if re.fullmatch(r"0*[1-9]\d*", metadata.pop("resourceVersion", "")) and not write.dry_run:
            message = "resourceVersion should not be set on objects to be created"
            raise StatusError(500, message, reason="")
        if old := self.store.get(resource, metadata.get("namespace"), metadata["name"]):
            prefix = "object is being deleted: " if "deletionTimestamp" in old["metadata"] else ""
            message = f"{prefix}{resource} {quote(metadata['name'])} already exists"
            details = identify(resource.group, resource.plural, metadata["name"])
            raise StatusError(409, message, reason="AlreadyExists", details=details)
        return new if write.dry_run else self._put(write, new, unenforced)

    def update(
        self, write: Write, body: Any, old: Document, ownership: Ownership | None = None
    ) -> Document:
        resource = write.resource
        # A seeded object may lack defaults. Add them first, so that they do not count as changes.
        base = with_defaults(resource, old)
        new = decode_body(write, body, old)
        _check_preconditions(write, new["metadata"], old["metadata"])
        entries = new["metadata"].get("managedFields") or old["metadata"].get("managedFields", ())
        new = _reset_protected_fields(write, new, base)
        metadata = new["metadata"]
        _copy(["generation"], old["metadata"], metadata)
        for key in ("resourceVersion", "creationTimestamp", "deletionTimestamp"):
            if key in old["metadata"]:
                metadata[key] = old["metadata"][key]
        for key in ("uid", "deletionGracePeriodSeconds"):
            if key in old["metadata"]:
                metadata.setdefault(key, old["metadata"][key])
        if not resource.custom and write.subresource in ("", "scale"):
            admission.admit(self.store, resource, new, base)
        if ownership is None:
            ownership = Ownership(schema_of(resource), entries)
            if any(entries):
                ownership.update(Manager(write.manager, "Update", write.subresource), base, new)
        ownership.write(new)
        counts = write.subresource != "status" and self._counts_generations(resource)
        if counts and _spec(resource, new) != _spec(resource, base):
            metadata["generation"] = metadata.get("generation", 0) + 1
        unenforced = self._validate(write, new, base)
        if encode(new) == encode(base):
            return old
        if write.dry_run:
            return new
        if is_finalized(resource, new):
            self.store.remove(resource, metadata.get("namespace"), metadata["name"])
            return new
        return self._put(write, new, unenforced)

    def apply(self, write: Write, body: Any, *, force: bool) -> tuple[Document, bool]:
        """The object, and whether it is new."""
        resource = write.resource
        if not (dig(body, "apiVersion") and dig(body, "kind")):
            raise StatusError(400, "invalid object type: apiVersion and kind must be set")
        if dig(body, "metadata", "managedFields"):
            raise StatusError(400, "metadata.managedFields must be nil")
        old = self.store.get(resource, write.namespace, write.name or "")
        if old is None and write.subresource:
            raise not_found(resource, write.name or "")
        wanted = decode_applied(resource, body, old)
        wanted.setdefault("metadata", {}).setdefault("name", write.name)
        if write.subresource == "status":
            wanted.pop("spec", None)
        elif "status" in resource.subresources:
            wanted.pop("status", None)
        ownership = Ownership(schema_of(resource), dig(old, "metadata", "managedFields") or ())
        manager = Manager(write.manager, "Apply", write.subresource)
        merged = ownership.merge(manager, clone(old or {}), wanted, force=force)
        if old is None:
            if uid := merged["metadata"].get("uid"):
                problem = (
                    f"the provided object specified uid {uid}, and no existing object was found"
                )
                raise conflict(
                    resource.group, resource.plural, write.name or "", f"uid mismatch: {problem}"
                )
            merged["metadata"].pop("resourceVersion", None)
            return self.create(write, merged, ownership), True
        return self.update(write, merged, old, ownership), False

    def _validate(self, write: Write, new: Document, old: Document | None) -> list[Cause]:
        """Raise if the object is invalid. Otherwise, say what in it is not enforced."""
        resource = write.resource
        # These subresources change what an update of the pod itself may not.
        before = None if write.subresource in _PARTS_OF_PODS else old
        try:
            causes = [*check_metadata(resource, new, old), *_check_kind(resource, new, before)]
        except Undecodable as error:
            raise undecodable(write, str(error)) from None
        if faults := [cause for cause in causes if cause.reason != NOT_ENFORCED]:
            raise invalid(resource.group, resource.kind, new["metadata"].get("name", ""), faults)
        size = len(encode(new))
        if size > _ETCD_LIMIT and len(encode(old)) <= _ETCD_LIMIT:
            raise StatusError(500, "etcdserver: request is too large", reason="")
        self.unenforced.check(causes)
        return causes

    def _put(self, write: Write, document: Document, unenforced: list[Cause]) -> Document:
        write.warnings += self.unenforced.record(write.resource, document, unenforced)
        return self.store.put(write.resource, document)

    def _counts_generations(self, resource: Resource) -> bool:
        return "generation" in resource.traits and (
            resource is not PODS or self.settings.minor > 32
        )

    def _generate_name(self, resource: Resource, metadata: Document) -> str:
        while True:
            name = str(metadata["generateName"][:58]) + "".join(_random.choices(_NAME_LETTERS, k=5))
            if self.store.record(resource, metadata.get("namespace"), name) is None:
                return name


def is_finalized(resource: Resource, document: Document) -> bool:
    """Whether an object is being deleted, and has no finalizer or grace period left."""
    metadata = document["metadata"]
    held = metadata.get("finalizers") or metadata.get("deletionGracePeriodSeconds")
    held = held or (resource is NAMESPACES and dig(document, "spec", "finalizers"))
    return "deletionTimestamp" in metadata and not held


def _check_kind(resource: Resource, new: Document, old: Document | None) -> list[Cause]:
    if resource.custom:
        return list(check_custom(new, schema_of(resource), old=old))
    found = dict.fromkeys(check_built_in(resource, new, old))
    # A seeded object may be invalid already. Refuse only what this write breaks.
    known = set(check_built_in(resource, old, old)) if found and old else ()
    return [cause for cause in found if cause not in known]


def _check_preconditions(write: Write, new: Document, old: Document) -> None:
    group, plural, name = write.resource.group, write.resource.plural, old["name"]
    if not write.patching and new.get("uid", old["uid"]) != old["uid"]:
        problem = f"UID in precondition: {new['uid']}, UID in object meta: {old['uid']}"
        raise conflict(group, plural, name, f"Precondition failed: {problem}")
    version = new.get("resourceVersion", "0")
    if version == "0" and "conditional" in write.resource.traits and not write.patching:
        cause = bad_value("metadata.resourceVersion", 0, "must be specified for an update")
        raise invalid(group, plural, name, [cause])
    if version not in ("0", old["resourceVersion"]):
        raise conflict(group, plural, name, _STALE)


def _reset_protected_fields(write: Write, new: Document, old: Document) -> Document:
    """A write to `status` cannot change the spec, and other writes cannot change the status."""
    if write.subresource == "status" and write.resource.custom:
        new, source, keys = clone(old), new, ["status"]
    elif write.subresource in ("status", "approval"):
        source, keys = old, ["spec"]
        _copy(_FIXED_UNDER_STATUS.get(write.resource.kind, []), old["metadata"], new["metadata"])
    elif write.subresource in _PARTS_OF_PODS:
        return with_part_of(old, new, write.subresource)
    else:
        source, keys = old, ["status"] if "status" in write.resource.subresources else []
    _copy(keys, source, new)
    return new


def _copy(keys: list[str], source: Document, target: Document) -> None:
    for key in keys:
        target.pop(key, None)
        if key in source:
            target[key] = source[key]


def _spec(resource: Resource, document: Document) -> Document:
    """The part of an object whose changes `generation` counts."""
    ignored = ("metadata", "status") if "status" in resource.subresources else ("metadata",)
    spec = without(document, ignored)
    if str(resource) == "deployments.apps":
        spec["metadata"] = document["metadata"].get("annotations")
    return spec
