"""Turns the server's JSON into what a cache stores, and that into what a program is handed."""

from __future__ import annotations

from typing import Any

import msgspec

from kcache.informers.failures import CallbackErrors
from kcache.informers.scopes import Transform
from kcache.objects.codec import ModelCodec
from kcache.objects.compression import Compressor
from kcache.objects.packing import Packed, Packer
from kcache.objects.resources import Resource, is_built_in
from kcache.objects.wire import Page, only_metadata

_IDENTITY = ("name", "namespace", "uid", "resourceVersion")


class Converter:
    """Knows the shape of one resource's objects and lists."""

    def __init__(
        self,
        resource: Resource,
        codec: ModelCodec | None,
        compressor: Compressor,
        errors: CallbackErrors,
        *,
        metadata_only: bool,
        transform: Transform | None,
    ) -> None:
        self.codec = codec
        self.metadata_only = metadata_only
        self.transform = transform
        self.is_whole = transform is None and not metadata_only
        """Whether objects are stored as the server sent them."""
        self._compressor = compressor
        self._errors = errors
        self.set_resource(resource)

    def set_resource(self, resource: Resource) -> None:
        self.resource = resource
        self.packer = Packer(resource, self._compressor, metadata_only=self.metadata_only)
        kind = resource.group, resource.version, resource.kind
        self.model = None if self.codec is None else self.codec.model_for(*kind)
        self.list_kind = f"{resource.kind}List" if is_built_in(resource.group) else None
        """None until a list shows it: a CRD can choose any."""
        self.bare_items = True
        """Whether list items lack `kind` and `apiVersion`, as all but custom resources' do."""

    def learn_shape(self, page: Page) -> None:
        if self.list_kind is not None:
            return
        self.list_kind = page.kind
        if page.items:
            first = msgspec.json.decode(page.items[0], type=dict[str, msgspec.Raw])
            self.bare_items = "kind" not in first
        else:
            self.bare_items = not page.is_of_custom_resource

    def pack(
        self, item: msgspec.Raw, *, from_page: bool = False, known: dict[str, Packed] | None = None
    ) -> Packed:
        """Pack an object, or give the one in `known` if that is the same."""
        header = self.packer.header(item)
        if self.metadata_only:
            document = self.packer.typed(only_metadata(item))
        else:
            document = self.packer.typed(item) if from_page and self.bare_items else bytes(item)
        if self.transform is not None:
            document = self._transformed(self.transform, header.key, document)
        old = known.get(header.key) if known else None
        same_version = old is not None and (old.version, old.uid) == (header.version, header.uid)
        # One version can stand for two contents, after an etcd restore or a CRD's new default.
        if old is not None and same_version and _same_json(old.json(), document):
            return old
        return self.packer.pack(header, document)

    def view(self, packed: Packed, raw: bool) -> Any:
        """The caller's own copy of an object."""
        if raw or self.codec is None or self.model is None:
            return packed.document()
        return self.codec.unpack(self.model, packed, as_sent=self.is_whole)

    def _transformed(self, transform: Transform, key: str, document: bytes) -> bytes:
        try:
            result = transform(msgspec.json.decode(document))
            if not isinstance(result, dict):
                raise TypeError(f"a transform must return a dict, not {type(result).__name__}")
            return msgspec.json.encode(result)
        except Exception:
            # The transform may be there to strip secrets, which annotations can hold too.
            self._errors.note("transform failed, so only the object's identity is kept", key)
            metadata = msgspec.json.decode(document)["metadata"]
            kept = {name: metadata[name] for name in _IDENTITY if name in metadata}
            return self.packer.typed(msgspec.json.encode({"metadata": kept}))


def _same_json(one: bytes, other: bytes) -> bool:
    return one == other or msgspec.json.decode(one) == msgspec.json.decode(other)
