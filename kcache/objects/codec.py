"""What a lister needs from a client library in order to hand out its models."""

from __future__ import annotations

from typing import Any, Protocol

from kcache.objects.packing import Packed


class ModelCodec(Protocol):
    """Turns JSON into one library's models. Every result is its caller's own to edit."""

    def model_for(self, group: str, version: str, kind: str) -> type | None:
        """The class of a built-in kind. With None, objects of that kind are handed out as dicts."""

    def unpack(self, model: type, packed: Packed, *, as_sent: bool) -> Any:
        """A model of a stored object.

        `as_sent` says that no transform has changed the JSON, so the fields that are stored beside
        it can stand for it.
        """
