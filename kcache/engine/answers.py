"""Answers from a cache, shaped as the server would shape them."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from multidict import CIMultiDict, CIMultiDictProxy

from kcache.informers.converter import Converter
from kcache.objects.packing import Packed
from kcache.objects.resources import Resource
from kcache.objects.wire import only_metadata
from kcache.transport.messages import Response

HEADERS = CIMultiDictProxy(
    CIMultiDict({"Content-Type": "application/json", "X-Kcache-Source": "cache"})
)
METADATA_ONLY = {"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1"}

_METADATA_PREFIX = msgspec.json.encode(METADATA_ONLY)[:-1] + b","


def object_json(packed: Packed, *, metadata_only: bool) -> bytes:
    """One object, as a get or a watch event has it."""
    document = packed.json()
    return _METADATA_PREFIX + only_metadata(document)[1:] if metadata_only else document


def get_answer(packed: Packed, *, metadata_only: bool) -> Response:
    return Response(200, HEADERS, body=object_json(packed, metadata_only=metadata_only) + b"\n")


def list_answer(
    converter: Converter,
    items: list[Packed],
    metadata: dict[str, str | int],
    *,
    metadata_only: bool,
) -> Response:
    """The reply to a list, or one page of it."""
    documents: Iterable[bytes] = (object_json(each, metadata_only=metadata_only) for each in items)
    if converter.bare_items and not metadata_only:
        documents = map(converter.packer.untyped, documents)
    raw = list(map(msgspec.Raw, documents))
    envelope: dict[str, object] = {
        "kind": converter.list_kind,
        "apiVersion": converter.resource.api_version,
        "metadata": metadata,
        "items": raw,
    }
    if metadata_only:
        envelope |= METADATA_ONLY | {"kind": "PartialObjectMetadataList", "items": raw or None}
    elif not converter.bare_items:
        envelope["metadata"] = {"continue": ""} | metadata
    return Response(200, HEADERS, body=msgspec.json.encode(envelope) + b"\n")


def not_found(resource: Resource, name: str) -> Response:
    details = {"name": name, "group": resource.group, "kind": resource.plural}
    message = f"{resource} {msgspec.json.encode(name).decode()} not found"
    return failure(404, "NotFound", message, details={k: v for k, v in details.items() if v})


def failure(code: int, reason: str, message: str, **more: object) -> Response:
    status = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
    status |= {"message": message, "reason": reason}
    return Response(code, HEADERS, body=msgspec.json.encode(status | more | {"code": code}) + b"\n")
