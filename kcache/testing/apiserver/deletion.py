"""Delete: preconditions, finalizers and grace periods."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

import msgspec

from kcache.objects.documents import dig
from kcache.testing.apiserver.messages import Document, clone, timestamp
from kcache.testing.apiserver.resources import DEFINITIONS, NAMESPACES, PODS, Resource
from kcache.testing.apiserver.status import (
    StatusError,
    bad_value,
    conflict,
    forbidden,
    identify,
    invalid_options,
    success,
    unsupported,
)
from kcache.testing.apiserver.write_decoding import Write
from kcache.testing.apiserver.writes import Writer, is_finalized

CLEANUP_FINALIZER = "customresourcecleanup.apiextensions.k8s.io"
_POLICY_FINALIZERS = {"Foreground": "foregroundDeletion", "Background": None, "Orphan": "orphan"}
_ORPHAN_BY_DEFAULT = ("jobs.batch", "replicationcontrollers")
_IMMORTAL_NAMESPACES = ("default", "kube-system", "kube-public")


class Preconditions(msgspec.Struct, rename="camel"):
    """What must be true of an object for a delete to go ahead."""

    uid: str | None = None
    resource_version: str | None = None


class DeleteOptions(msgspec.Struct, rename="camel"):
    """The options of a delete or an eviction."""

    grace_period_seconds: int | None = None
    propagation_policy: str | None = None
    orphan_dependents: bool | None = None
    preconditions: Preconditions | None = None
    dry_run: list[str] | None = None


def read_delete_options(source: Any, *, from_query: bool = False) -> DeleteOptions:
    try:
        options = msgspec.convert(source or {}, DeleteOptions, strict=not from_query)
    except msgspec.ValidationError as error:
        raise StatusError(400, f"invalid DeleteOptions: {error}") from None
    policy, field = options.propagation_policy, "propagationPolicy"
    if policy is not None and options.orphan_dependents is not None:
        detail = "orphanDependents and deletionPropagation cannot be both set"
        raise invalid_options("DeleteOptions", bad_value(field, policy, detail))
    if policy is not None and policy not in _POLICY_FINALIZERS:
        choices = [*_POLICY_FINALIZERS, "nil"]
        raise invalid_options("DeleteOptions", unsupported(field, policy, choices))
    if set(options.dry_run or ()) - {"All"}:
        raise invalid_options("DeleteOptions", unsupported("dryRun", options.dry_run, ["All"]))
    if options.orphan_dependents is not None:
        options.propagation_policy = "Orphan" if options.orphan_dependents else "Background"
    return options


def delete(writer: Writer, write: Write, options: DeleteOptions) -> Document:
    """Delete an object or begin to, and give the reply."""
    resource, store = write.resource, writer.store
    old = writer.existing(write)
    if resource is NAMESPACES and write.name in _IMMORTAL_NAMESPACES:
        raise forbidden("", "namespaces", write.name, "this namespace may not be deleted")
    check_preconditions(resource, old, options.preconditions or Preconditions())
    new: Document = clone(old)
    metadata = new["metadata"]
    if not _mark(resource, new, options):
        return old
    if write.dry_run or options.dry_run:
        result = new if resource is PODS or not is_finalized(resource, new) else old
    elif not is_finalized(resource, new):
        return old if new == old else store.put(resource, new)
    else:
        result = store.put(resource, new) if resource is PODS and new != old else old
        removed = store.remove(resource, metadata.get("namespace"), metadata["name"])
        result = removed if writer.settings.minor >= 29 else result
    if "returns" in resource.traits or not is_finalized(resource, new):
        return result
    details = identify(resource.group, resource.plural, write.name)
    return success(details=details | {"uid": metadata["uid"]})


def check_preconditions(resource: Resource, document: Document, wanted: Preconditions) -> None:
    metadata = document["metadata"]
    for label, value, key, guess in [
        ("UID", wanted.uid, "uid", "deleted and then recreated"),
        ("ResourceVersion", wanted.resource_version, "resourceVersion", "modified"),
    ]:
        if value is not None and value != metadata[key]:
            problem = (
                f"the {label} in the precondition ({value}) does not match the {label} in record"
                f" ({metadata[key]}). The object might have been {guess}"
            )
            raise conflict(resource.group, resource.kind, metadata["name"], problem)


def _mark(resource: Resource, document: Document, options: DeleteOptions) -> bool:
    """Mark an object as being deleted. False if it already is, with no longer a grace period."""
    metadata = document["metadata"]
    grace = _grace_period(document, options) if resource is PODS else 0
    if "deletionTimestamp" not in metadata:
        metadata["deletionTimestamp"] = timestamp(grace)
        if resource is NAMESPACES:
            document.setdefault("status", {})["phase"] = "Terminating"
        elif resource is DEFINITIONS:
            metadata.setdefault("finalizers", []).append(CLEANUP_FINALIZER)
        else:
            metadata["deletionGracePeriodSeconds"] = grace
            if "generation" in metadata:
                metadata["generation"] += 1
    elif pending := metadata.get("deletionGracePeriodSeconds"):
        asked = options.grace_period_seconds
        if asked is None or (grace := 1 if asked < 0 else asked) >= pending:
            return False
        due = datetime.fromisoformat(metadata["deletionTimestamp"])
        due -= timedelta(seconds=pending - grace)
        metadata["deletionTimestamp"] = due.strftime("%Y-%m-%dT%H:%M:%SZ")
        metadata["deletionGracePeriodSeconds"] = grace
    finalizers = metadata.pop("finalizers", None) or []
    policy = options.propagation_policy
    chosen = set(finalizers) & set(_POLICY_FINALIZERS.values())
    if policy is None and not chosen and str(resource) in _ORPHAN_BY_DEFAULT:
        policy = "Orphan"
    if policy is not None and resource.kind != "Event":
        wanted = _POLICY_FINALIZERS[policy]
        finalizers = [name for name in finalizers if name == wanted or name not in chosen]
        finalizers += [wanted] if wanted and wanted not in finalizers else []
    if finalizers:
        metadata["finalizers"] = finalizers
    return True


def _grace_period(pod: Document, options: DeleteOptions) -> int:
    if not dig(pod, "spec", "nodeName") or dig(pod, "status", "phase") in ("Succeeded", "Failed"):
        return 0
    grace = options.grace_period_seconds
    if grace is None:
        grace = pod["spec"].get("terminationGracePeriodSeconds", 30)
    return 1 if grace < 0 else grace
