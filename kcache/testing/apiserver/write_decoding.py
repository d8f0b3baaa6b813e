"""What a write is aimed at, and the decoding of its body into an object of that resource."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from kcache.objects.documents import dig
from kcache.testing.apiserver.decoding import Decoder, Undecodable
from kcache.testing.apiserver.messages import Document, clone
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.schemas import schema_of
from kcache.testing.apiserver.status import StatusError, bad_value, invalid, quote


@dataclass
class Write:
    """What one write is aimed at, and its options."""

    resource: Resource
    namespace: str | None = None
    name: str | None = None
    subresource: str = ""
    manager: str = "kcache"
    user: Document = field(default_factory=dict)
    """Who makes it: `username`, `uid` and `groups`."""
    dry_run: bool = False
    validation: str = "Warn"
    patching: bool = False
    warnings: list[str] = field(default_factory=list)


def decode_body(write: Write, body: Any, old: Document | None) -> Document:
    """The object of a create or an update, with its defaults and without unknown fields."""
    resource = write.resource
    if not isinstance(body, dict):
        raise undecodable(write, "the body is not a JSON object")
    if resource.custom and not body.get("kind"):
        raise undecodable(write, "Object 'Kind' is missing")
    envelope = {"apiVersion": resource.api_version, "kind": resource.kind}
    version = body.get("apiVersion") or ("" if resource.custom else resource.api_version)
    if version != resource.api_version:
        problem = f"does not match the expected API version ({resource.api_version})"
        raise StatusError(400, f"the API version in the data ({version}) {problem}")
    if (body.get("kind") or resource.kind) != resource.kind:
        if resource.custom:
            cause = bad_value("kind", body["kind"], f"must be {resource.kind}")
            name = str(dig(body, "metadata", "name") or "")
            raise invalid(resource.group, resource.kind, name, [cause])
        raise undecodable(write, f"its kind is {body['kind']}")
    decoder = Decoder()
    try:
        new = _run(decoder, resource, body | envelope, old)
    except Undecodable as error:
        raise undecodable(write, str(error)) from None
    unknown = [f"unknown field {quote(path)}" for path in sorted(decoder.unknown)]
    if unknown and write.validation == "Strict":
        raise undecodable(write, f"strict decoding error: {', '.join(unknown)}")
    if write.validation == "Warn":
        write.warnings += unknown
    _check_name_and_namespace(write, new.setdefault("metadata", {}))
    if owners := new["metadata"].get("ownerReferences"):
        owners[:] = [each for n, each in enumerate(owners) if each not in owners[:n]]
    return new


def decode_applied(resource: Resource, body: Document, old: Document | None) -> Document:
    """The object of an apply. It gets no defaults, since its manager would come to own them."""
    decoder = Decoder(defaults=False)
    failure = "failed to create typed patch object"
    try:
        wanted = _run(decoder, resource, body, old)
    except Undecodable as error:
        raise StatusError(500, f"{failure}: {error}", reason="") from None
    if decoder.unknown:
        message = f"{failure}: .{decoder.unknown[0]}: field not declared in schema"
        raise StatusError(500, message, reason="")
    return wanted


def with_defaults(resource: Resource, stored: Document) -> Document:
    try:
        return _run(Decoder(), resource, clone(stored), stored)
    except Undecodable:
        return stored


def _run(decoder: Decoder, resource: Resource, body: Document, old: Document | None) -> Document:
    schema = schema_of(resource)
    result: Document = (
        decoder.custom(body, schema) if resource.custom else decoder.built_in(body, schema, old=old)
    )
    return result


def undecodable(write: Write, problem: str) -> StatusError:
    if write.patching:
        return invalid("", "", "", [bad_value("patch", "", problem)])
    kind, version = write.resource.kind, quote(write.resource.version)
    return StatusError(400, f"{kind} in version {version} cannot be handled as a {kind}: {problem}")


def _check_name_and_namespace(write: Write, metadata: Document) -> None:
    if write.name is not None and metadata.get("name") != write.name:
        name = metadata.get("name", "")
        problem = f"does not match the name on the URL ({write.name})"
        raise StatusError(400, f"the name of the object ({name}) {problem}")
    if not write.resource.namespaced:
        metadata.pop("namespace", None)
    elif metadata.setdefault("namespace", write.namespace) != write.namespace:
        problem = "does not match the namespace sent on the request"
        raise StatusError(400, f"the namespace of the provided object {problem}")
