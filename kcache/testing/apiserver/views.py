"""The forms in which objects can be asked for: whole, as metadata, or as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import msgspec

from kcache.testing.apiserver.messages import JSON, Document, Request, decode, encode
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.status import StatusError
from kcache.testing.apiserver.store import Record
from kcache.testing.apiserver.tables import make_table

_METADATA = "PartialObjectMetadata"
_META_VERSION = "meta.k8s.io/v1"


class _MetadataOnly(msgspec.Struct):
    """Decodes an object's metadata and skips the rest."""

    metadata: msgspec.Raw


def offers(request: Request) -> Iterator[dict[str, str]]:
    """The parameters of each JSON form that the request accepts, best first."""
    found = []
    for offer in (request.headers.get("Accept") or "*/*").split(","):
        media_type, *parameters = (part.strip() for part in offer.split(";"))
        if media_type in (JSON, "*/*", "application/*"):
            found.append({k: v for k, _, v in (each.partition("=") for each in parameters)})
    return iter(sorted(found, key=lambda offer: offer.get("q", "1"), reverse=True))


def not_acceptable() -> StatusError:
    return StatusError(406, f"only the following media types are accepted: {JSON}")


class View:
    """Encodes records in the form that a request's Accept header asks for."""

    def __init__(self, request: Request, resource: Resource) -> None:
        self._resource = resource
        self._row_objects = request.query.get("includeObject", "Metadata")
        many = request.verb in ("list", "deletecollection")
        metadata = f"{_METADATA}List" if many else _METADATA
        for offer in offers(request):
            self._form = offer.get("as")
            if self._form is None:
                return
            if f"{offer.get('g')}/{offer.get('v')}" != _META_VERSION:
                continue
            if self._form in ("Table", metadata):
                return
            if self._form in (_METADATA, f"{_METADATA}List"):
                problem = "is a list" if many else "is not a list"
                raise StatusError(
                    406, f"you requested {self._form}, but the requested object {problem}"
                )
        raise not_acceptable()

    def one(self, record: Record) -> bytes:
        if self._form is None:
            return record.render(self._resource)
        if self._form == "Table":
            return self._table([record], {"resourceVersion": str(record.version)})
        return _metadata_of(record)

    def many(self, records: Sequence[Record], metadata: Document) -> bytes:
        resource = self._resource
        if self._form == "Table":
            return self._table(records, metadata)
        if self._form is None:
            head = {"kind": resource.list_kind, "apiVersion": resource.api_version}
            items = [record.render(resource, typed=resource.custom) for record in records]
            metadata = {"continue": ""} | metadata if resource.custom else metadata
        else:
            head = {"kind": self._form, "apiVersion": _META_VERSION}
            items = [_metadata_of(record) for record in records]
        opening = msgspec.json.encode(head | {"metadata": metadata})[:-1]
        if self._form is not None and not items:
            return opening + b',"items":null}'
        return b'%b,"items":[%b]}' % (opening, b",".join(items))

    def bookmark(self, metadata: Document) -> bytes:
        if self._form == "Table":
            return self._table([], metadata)
        kind, api_version = self._resource.kind, self._resource.api_version
        if self._form is not None:
            kind, api_version = _METADATA, _META_VERSION
        return msgspec.json.encode({"kind": kind, "apiVersion": api_version, "metadata": metadata})

    def _table(self, records: Sequence[Record], metadata: Document) -> bytes:
        documents = [record.read(self._resource) for record in records]
        table = make_table(self._resource, documents)
        for row, record, document in zip(table["rows"], records, documents, strict=True):
            if self._row_objects != "None":
                whole = self._row_objects == "Object"
                row["object"] = document if whole else decode(_metadata_of(record))
        return encode({"kind": "Table", "apiVersion": _META_VERSION, "metadata": metadata} | table)


def _metadata_of(record: Record) -> bytes:
    metadata = msgspec.json.decode(record.data, type=_MetadataOnly).metadata
    return msgspec.json.encode(
        {"kind": _METADATA, "apiVersion": _META_VERSION, "metadata": metadata}
    )
