"""Objects as they are stored: compressed JSON beside the few fields that queries need."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from kcache.objects.compression import Compressor, Dictionary
from kcache.objects.documents import dig
from kcache.objects.fields import Field, selectable_fields
from kcache.objects.resources import Resource
from kcache.objects.wire import decode_document

_NO_LABELS: Mapping[str, str] = {}


class Layout(dict[str, tuple[Field, slice]]):
    """Each selectable field of a resource, and its part of an object's `values`."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.paths: tuple[tuple[str, ...], ...] = ()
        """Where in an object each of `values` is from."""
        for name, field in fields.items():
            if not name.startswith("metadata."):
                self[name] = field, slice(len(self.paths), len(self.paths) + len(field.paths))
                self.paths += field.paths
        self.members: dict[str, dict[str, int]] = {}
        """The same by parent, such as `status`: its members, and their places in `values`."""
        for place, (parent, *member) in enumerate(self.paths):
            if len(member) == 1:
                self.members.setdefault(parent, {})[member[0]] = place


class Header(msgspec.Struct, gc=False):
    """What identifies an object and what selectors can ask of it."""

    key: str
    """`namespace/name`, or the name alone. The server sorts lists by this."""
    namespace: str
    uid: str
    version: str
    labels: Mapping[str, str]
    owners: tuple[str, ...]
    values: tuple[object, ...]
    layout: Layout
    """Shared by all objects of a resource."""

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def has_field(self, path: str) -> bool:
        return path in self.layout or path in ("metadata.name", "metadata.namespace")

    def field(self, path: str) -> str:
        if path == "metadata.name":
            return self.name
        if path == "metadata.namespace":
            return self.namespace
        field, part = self.layout[path]
        return field.text(self.values[part])


class Packed(Header, gc=False):
    """An immutable stored object."""

    data: bytes
    dictionary: Dictionary

    def json(self) -> bytes:
        """The object as a get returns it, with `kind` and `apiVersion`."""
        return self.dictionary.decompress(self.data)

    def document(self) -> dict[str, Any]:
        return decode_document(self.json())

    def field(self, path: str) -> str:
        if path in self.layout or path.startswith("metadata."):
            return Header.field(self, path)
        # One of a custom resource's `selectableFields`, whose name is its place in the object.
        value = dig(self.document(), *path.split("."))
        return "" if value is None else str(value).lower() if type(value) is bool else str(value)

    def __repr__(self) -> str:
        return f"<Packed {self.key} at {self.version}>"


def key_of(name: str, namespace: str | None) -> str:
    return f"{namespace}/{name}" if namespace else name


def split_key(key: str) -> tuple[str | None, str]:
    """The namespace, if any, and the name."""
    namespace, _, name = key.rpartition("/")
    return namespace or None, name


@functools.lru_cache(maxsize=1024)
def header_reader(
    group: str, plural: str, metadata_only: bool = False
) -> Callable[[bytes | msgspec.Raw], Header]:
    """A function that reads the Header of one of these objects, and builds none of the rest."""
    layout = Layout({} if metadata_only else selectable_fields(group, plural))
    read, intern = _sparse_reader(layout.paths), sys.intern
    # Interning a value that no other object has would only add 50 bytes to each.
    repeating = [n for n, path in enumerate(layout.paths) if path != ("status", "podIP")]

    def header(document: bytes | msgspec.Raw) -> Header:
        metadata, *values = read(document)
        for place in repeating:
            if type(values[place]) is str:
                values[place] = intern(values[place])
        namespace = intern(metadata.namespace or "")
        return Header(
            f"{namespace}/{metadata.name}" if namespace else metadata.name,
            namespace,
            metadata.uid or "",
            metadata.resource_version or "",
            _labels(bytes(metadata.labels)),
            _owners(bytes(metadata.owner_references)),
            tuple(values),
            layout,
        )

    return header


class Packer:
    """Reads and packs the objects of one resource."""

    def __init__(
        self, resource: Resource, compressor: Compressor, *, metadata_only: bool = False
    ) -> None:
        known = selectable_fields(resource.group, resource.plural)
        self.fields: Mapping[str, Field] = {
            path: field
            for path, field in known.items()
            if (path.startswith("metadata.") or not metadata_only)
            and (path != "metadata.namespace" or resource.namespaced)
        }
        """The fields that can be selected on without decompressing an object."""
        self.header = header_reader(resource.group, resource.plural, metadata_only)
        self._type = {"kind": resource.kind, "apiVersion": resource.api_version}
        self._prefix = msgspec.json.encode(self._type)[:-1] + b","
        self._compressor = compressor

    def pack(self, header: Header, document: bytes) -> Packed:
        data, dictionary = self._compressor.compress(document)
        return Packed(*msgspec.structs.astuple(header), data, dictionary)  # type: ignore[call-arg]

    def typed(self, item: bytes | msgspec.Raw) -> bytes:
        """A list item of a built-in kind, which lacks `kind` and `apiVersion`, with them."""
        view = memoryview(item)
        if view[:12].tobytes() == b'{"metadata":':
            return self._prefix + view[1:]
        return msgspec.json.encode(_split(item) | self._type)

    def untyped(self, document: bytes) -> bytes:
        """The reverse of `typed`."""
        if document.startswith(self._prefix):
            return b"{" + document[len(self._prefix) :]
        parts = _split(document)
        return msgspec.json.encode({key: parts[key] for key in parts if key not in self._type})


class _Metadata(msgspec.Struct, rename="camel", gc=False):
    name: str
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    labels: msgspec.Raw = msgspec.Raw(b"null")
    owner_references: msgspec.Raw = msgspec.Raw(b"null")


_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


# Replicas have the same labels and owners, so they share one decoded copy.
@functools.lru_cache(maxsize=1024)
def _labels(text: bytes) -> Mapping[str, str]:
    labels = msgspec.json.decode(text, type=dict[str, str | None] | None)
    if not labels:
        return _NO_LABELS
    return {sys.intern(key): sys.intern(value or "") for key, value in labels.items()}


@functools.lru_cache(maxsize=1024)
def _owners(text: bytes) -> tuple[str, ...]:
    references = msgspec.json.decode(text) or ()
    return tuple({sys.intern(each["uid"]) for each in references if each and each.get("uid")})


@functools.cache
def _sparse_reader(paths: tuple[tuple[str, ...], ...]) -> Callable[[Any], Sequence[Any]]:
    """Gives an object's metadata and the values at these paths, and builds none of the rest."""
    decode = msgspec.json.Decoder(_sparse_type(paths, ("metadata", _Metadata))).decode
    pick = operator.attrgetter("metadata", *map(".".join, paths))

    def read(document: Any) -> Sequence[Any]:
        found = decode(document)
        try:
            return pick(found) if paths else (found.metadata,)
        except AttributeError:  # Something on the way to a value is null or absent.
            return [found.metadata, *(functools.reduce(_member, path, found) for path in paths)]

    return read


def _member(value: Any, name: str) -> Any:
    return getattr(value, name, None)


def _sparse_type(paths: Iterable[tuple[str, ...]], *required: tuple[str, type]) -> Any:
    children: dict[str, list[tuple[str, ...]]] = {}
    for first, *rest in paths:
        children.setdefault(first, []).append(tuple(rest))
    optional = [
        (name, Any if () in below else _sparse_type(below) | None, None)
        for name, below in children.items()
    ]
    return msgspec.defstruct("Sparse", [*required, *optional], gc=False)
