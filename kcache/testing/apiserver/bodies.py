"""Reads the bodies and options of writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
import yaml

from kcache.testing.apiserver.decoding import Decoder, Undecodable
from kcache.testing.apiserver.deletion import DeleteOptions, read_delete_options
from kcache.testing.apiserver.messages import JSON, Document, Request, decode
from kcache.testing.apiserver.protobuf import PROTOBUF, decode_delete_options
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.schemas import model_schema
from kcache.testing.apiserver.status import StatusError, invalid_options, required, unsupported
from kcache.testing.apiserver.writes import Write
from kcache.testing.manifests import parse_yaml

JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
_OPTION_KINDS = {"POST": "CreateOptions", "PUT": "UpdateOptions", "PATCH": "PatchOptions"}
_VALIDATIONS = ("", "Ignore", "Strict", "Warn")


def media_type(request: Request) -> str:
    return (request.headers.get("Content-Type") or JSON).partition(";")[0].strip().lower()


def read_body(request: Request, accepted: Sequence[str] = (JSON, "application/yaml")) -> Any:
    if media_type(request) not in accepted:
        message = "the body of the request was in an unknown format - accepted media types include"
        message += f": {', '.join(accepted)}"
        if media_type(request) == PROTOBUF:
            message += ". kcache's fake apiserver does not read protobuf; `kubectl create -f` works"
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


def as_model(body: Any, model: str) -> Document:
    """Check the types in a body that is acted on and not stored."""
    try:
        document: Document = Decoder(defaults=False).built_in(body, model_schema(model))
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
        dry_run="dryRun" in query,
        validation=validation or "Warn",
        patching=request.method == "PATCH",
    )


def read_deletion(request: Request, write: Write) -> DeleteOptions:
    """A body, if there is one, replaces the query's options: even `dryRun`."""
    if request.body:
        write.dry_run = False
        binary = media_type(request) == PROTOBUF
        return read_delete_options(
            decode_delete_options(request.body) if binary else read_body(request)
        )
    names = ("gracePeriodSeconds", "propagationPolicy", "orphanDependents")
    given = {name: request.query[name] for name in names if name in request.query}
    return read_delete_options(given, from_query=True)
