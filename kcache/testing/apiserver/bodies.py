"""Reads the bodies and options of writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import yaml

from kcache.testing.apiserver.authorization import user_info
from kcache.testing.apiserver.decoding import Decoder, Undecodable
from kcache.testing.apiserver.deletion import DeleteOptions, read_delete_options
from kcache.testing.apiserver.messages import JSON, Document, Request, decode
from kcache.testing.apiserver.protobuf import PROTOBUF, decode_protobuf
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.schemas import Schema, model_schema
from kcache.testing.apiserver.status import StatusError, invalid_options, required, unsupported
from kcache.testing.apiserver.write_decoding import Write
from kcache.testing.go_yaml import parse_yaml

JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
_OPTION_KINDS = {"POST": "CreateOptions", "PUT": "UpdateOptions", "PATCH": "PatchOptions"}
_VALIDATIONS = ("", "Ignore", "Strict", "Warn")


def media_type(request: Request) -> str:
    return (request.headers.get("Content-Type") or JSON).partition(";")[0].strip().lower()


def read_object(request: Request, schema: Schema) -> Any:
    """The body of a create, an update or a delete."""
    if media_type(request) == PROTOBUF:
        return decode_protobuf(
            request.body, schema, with_status=request.method == "PUT" and "/" in request.resource
        )
    return read_body(request, (JSON, "application/yaml"))


def read_body(request: Request, accepted: Sequence[str]) -> Any:
    if media_type(request) not in accepted:
        message = "the body of the request was in an unknown format - accepted media types include"
        message += f": {', '.join(accepted)}"
        raise StatusError(415, message)
    try:
        try:
            return decode(request.body)
        except msgspec.DecodeError:
            if not media_type(request).endswith("yaml"):
                raise
        return next(parse_yaml(request.body.decode()), None)
    except (ValueError, msgspec.DecodeError, yaml.YAMLError, RecursionError) as error:
        raise StatusError(400, f"the body cannot be parsed: {error}") from None


def read_unstored(request: Request, schema: Schema) -> Document:
    """A body that is acted on and not stored, with its types checked."""
    body = read_object(request, schema)
    try:
        document: Document = Decoder(defaults=False).built_in(body, schema)
    except Undecodable as error:
        raise StatusError(400, f"the body cannot be handled: {error}") from None
    return document


def read_write(request: Request, resource: Resource, subresource: str) -> Write:
    query, kind = request.query, _OPTION_KINDS.get(request.method, "DeleteOptions")
    if query.get("dryRun", "All") != "All":
        raise invalid_options(kind, unsupported("dryRun", [query["dryRun"]], ["All"]))
    validation = query.get("fieldValidation", "")
    if validation not in _VALIDATIONS:
        raise invalid_options(kind, unsupported("fieldValidation", validation, _VALIDATIONS))
    applying = request.method == "PATCH" and media_type(request) == APPLY_PATCH
    if applying and not query.get("fieldManager"):
        raise invalid_options(kind, required("fieldManager", "is required for apply patch"))
    agent = request.headers.get("User-Agent", "").partition("/")[0]
    return Write(
        resource,
        request.namespace,
        request.name,
        subresource,
        manager=query.get("fieldManager") or agent or "unknown",
        user=user_info(request.user),
        dry_run="dryRun" in query,
        validation=validation or "Warn",
        patching=request.method == "PATCH",
    )


def read_deletion(request: Request, write: Write) -> DeleteOptions:
    """A body, if there is one, replaces the query's options: even `dryRun`."""
    if request.body:
        write.dry_run = False
        return read_delete_options(read_object(request, model_schema("V1DeleteOptions")))
    names = ("gracePeriodSeconds", "propagationPolicy", "orphanDependents")
    given = {name: request.query[name] for name in names if name in request.query}
    return read_delete_options(given, from_query=True)
