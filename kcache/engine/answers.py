"""Answers from a cache, shaped as the server would shape them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec

from kcache.informers.cache import Cache
from kcache.objects.models import decode_model, unpack
from kcache.objects.packing import Packed
from kcache.objects.resources import Resource


@dataclass(frozen=True, slots=True)
class Found:
    cache: Cache
    packed: Packed
    status = 200

    def json(self) -> bytes:
        return self.packed.json() + b"\n"

    def model(self, type_name: str) -> Any | None:
        model = self.cache.intake.model
        return (
            unpack(model, self.packed, as_sent=True)
            if model and model.__name__ == type_name
            else None
        )


@dataclass(frozen=True, slots=True)
class Listed:
    cache: Cache
    items: list[Packed]
    version: str
    status = 200

    def json(self) -> bytes:
        return self._envelope(self.items)

    def model(self, type_name: str) -> Any | None:
        model = self.cache.intake.model
        if model is None or f"{model.__name__}List" != type_name:
            return None
        result = decode_model(type_name, self._envelope([]))
        if result is not None:
            result.items = [
                unpack(model, packed, typed=False, as_sent=True) for packed in self.items
            ]
        return result

    def _envelope(self, items: list[Packed]) -> bytes:
        intake = self.cache.intake
        documents = map(Packed.json, items)
        metadata = {"resourceVersion": self.version}
        if intake.bare_items:
            documents = map(intake.packer.untyped, documents)
        else:
            metadata["continue"] = ""
        envelope = {
            "kind": intake.list_kind,
            "apiVersion": self.cache.source.resource.api_version,
            "metadata": metadata,
            "items": list(map(msgspec.Raw, documents)),
        }
        return msgspec.json.encode(envelope) + b"\n"


@dataclass(frozen=True, slots=True)
class Missing:
    resource: Resource
    name: str
    status = 404

    def json(self) -> bytes:
        resource = self.resource
        details = {"name": self.name, "group": resource.group, "kind": resource.plural}
        status = {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": f"{resource} {msgspec.json.encode(self.name).decode()} not found",
            "reason": "NotFound",
            "details": {key: value for key, value in details.items() if value},
            "code": 404,
        }
        return msgspec.json.encode(status) + b"\n"

    def model(self, type_name: str) -> None:
        return None


Answer = Found | Listed | Missing
