"""Answers from a cache, shaped as the server would shape them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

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


class _Answer(Response, ABC):
    """Makes its JSON only if that is asked for, since models come straight from the store."""

    __slots__ = ("_converter", "_metadata_only")

    def __init__(self, converter: Converter, metadata_only: bool) -> None:
        super().__init__(200, HEADERS)
        self._converter = converter
        self._metadata_only = metadata_only

    @property
    def body(self) -> bytes:
        if self._body is None:
            self._body = self._json() + b"\n"
        return self._body

    @body.setter
    def body(self, body: bytes) -> None:
        self._body = body

    @abstractmethod
    def _json(self) -> bytes: ...


class GetAnswer(_Answer):
    """The reply to a get."""

    __slots__ = ("_packed",)

    def __init__(self, converter: Converter, packed: Packed, metadata_only: bool) -> None:
        super().__init__(converter, metadata_only)
        self._packed = packed

    def model(self, type_name: str) -> Any | None:
        model = self._converter.model
        if model is None or model.__name__ != type_name or self._metadata_only:
            return None
        return self._converter.view(self._packed, raw=False)

    def _json(self) -> bytes:
        return object_json(self._packed, metadata_only=self._metadata_only)


class ListAnswer(_Answer):
    """The reply to a list, or one page of it."""

    __slots__ = ("_items", "_metadata")

    def __init__(
        self,
        converter: Converter,
        items: list[Packed],
        metadata: dict[str, str | int],
        metadata_only: bool,
    ) -> None:
        super().__init__(converter, metadata_only)
        self._items = items
        self._metadata = metadata

    def model(self, type_name: str) -> Any | None:
        model, codec = self._converter.model, self._converter.codec
        if model is None or f"{model.__name__}List" != type_name or self._metadata_only:
            return None
        result = codec.decode(type_name, self._envelope(()))
        if result is not None:
            result.items = [codec.unpack(model, p, typed=False, as_sent=True) for p in self._items]
        return result

    def _json(self) -> bytes:
        documents = (object_json(each, metadata_only=self._metadata_only) for each in self._items)
        if self._converter.bare_items and not self._metadata_only:
            return self._envelope(map(self._converter.packer.untyped, documents))
        return self._envelope(documents)

    def _envelope(self, documents: Iterable[bytes]) -> bytes:
        converter, items = self._converter, list(map(msgspec.Raw, documents))
        envelope: dict[str, object] = {
            "kind": converter.list_kind,
            "apiVersion": converter.resource.api_version,
            "metadata": self._metadata,
            "items": items,
        }
        if self._metadata_only:
            envelope |= METADATA_ONLY | {
                "kind": "PartialObjectMetadataList",
                "items": items or None,
            }
        elif not converter.bare_items:
            envelope["metadata"] = {"continue": ""} | self._metadata
        return msgspec.json.encode(envelope)


def not_found(resource: Resource, name: str) -> Response:
    details = {"name": name, "group": resource.group, "kind": resource.plural}
    message = f"{resource} {msgspec.json.encode(name).decode()} not found"
    return failure(404, "NotFound", message, details={k: v for k, v in details.items() if v})


def failure(code: int, reason: str, message: str, **more: object) -> Response:
    status = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
    status |= {"message": message, "reason": reason}
    return Response(code, HEADERS, body=msgspec.json.encode(status | more | {"code": code}) + b"\n")
