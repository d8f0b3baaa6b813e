"""The envelopes in which the server sends objects: list replies and watch events."""

from __future__ import annotations

import re
from typing import Any

import msgspec

UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
"""What decoding raises for JSON that is malformed, of the wrong shape, or too deep."""

# The server allows 10,000 levels, which is far beyond what Python can decode.
MAX_DEPTH = 200

_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]', re.DOTALL)
_ESCAPE = re.compile(
    rb"\\ud[89ab]..\\ud[c-f]..|(?P<lone_surrogate>\\ud[89a-f]..)|\\.", re.IGNORECASE | re.DOTALL
)


class ListMetadata(msgspec.Struct):
    """The `metadata` of a list reply."""

    version: str | None = msgspec.field(default=None, name="resourceVersion")
    token: str | None = msgspec.field(default=None, name="continue")
    remaining: int | None = msgspec.field(default=None, name="remainingItemCount")


class Page(msgspec.Struct):
    """A list reply. Its items point into the reply's text, so they are not for keeping."""

    metadata: ListMetadata
    items: list[msgspec.Raw] | None
    kind: str = ""
    original: bytes | None = None
    """The reply as it came, if it had to be repaired."""

    @property
    def total(self) -> int | None:
        """How many objects this page and the following ones hold; None if the server kept that."""
        if self.metadata.token and self.metadata.remaining is None:
            return None
        return len(self.items or ()) + (self.metadata.remaining or 0)

    @property
    def is_of_custom_resource(self) -> bool:
        """Of a last page. Lists of typed objects omit an empty token, and a CRD's lists keep it."""
        return self.metadata.token == ""

    def is_repaired(self, item: msgspec.Raw) -> bool:
        return self.original is not None and bytes(item) not in self.original


class WatchEvent(msgspec.Struct, gc=False):
    """One line of a watch."""

    type: str
    object: msgspec.Raw
    is_repaired: bool = False


class Bookmark(msgspec.Struct):
    """The `metadata` of a BOOKMARK event's object, which has nothing else of use."""

    version: str = msgspec.field(name="resourceVersion")
    annotations: dict[str, str] | None = None

    @property
    def ends_initial_events(self) -> bool:
        return (self.annotations or {}).get("k8s.io/initial-events-end") == "true"


class _OnlyMetadata(msgspec.Struct):
    """Any object, of which nothing else is decoded."""

    metadata: msgspec.Raw


_decode_metadata = msgspec.json.Decoder(_OnlyMetadata).decode
_decode_document = msgspec.json.Decoder(dict[str, Any]).decode
_decode_page = msgspec.json.Decoder(Page).decode
_decode_event = msgspec.json.Decoder(WatchEvent).decode


def decode_page(body: bytes) -> Page:
    try:
        return _decode_page(body)
    except UNREADABLE:
        return msgspec.structs.replace(_decode_page(_repair(body)), original=body)


def decode_event(line: bytes) -> WatchEvent:
    try:
        return _decode_event(line)
    except UNREADABLE:
        return msgspec.structs.replace(_decode_event(_repair(line)), is_repaired=True)


def decode_document(text: bytes) -> dict[str, Any]:
    """An object that could be skipped over in its list may still be too deep to build."""
    try:
        return _decode_document(text)
    except RecursionError:
        return _decode_document(_repair(text))


def decode_bookmark(item: msgspec.Raw) -> Bookmark:
    return msgspec.json.decode(_decode_metadata(item).metadata, type=Bookmark)


def only_metadata(item: bytes | msgspec.Raw) -> bytes:
    """The JSON of an object without any member but `metadata`."""
    return msgspec.json.encode(_decode_metadata(item))


def _repair(text: bytes) -> bytes:
    """Mend what the server stores and msgspec refuses, so that one object cannot hide the rest.

    Half a surrogate pair becomes U+FFFD, and whatever lies deeper than MAX_DEPTH becomes null.
    """
    text = _ESCAPE.sub(lambda found: rb"\ufffd" if found["lone_surrogate"] else found[0], text)
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == MAX_DEPTH + 1:
                kept += [text[start : token.start()], b"null"]
        elif token[0] in (b"]", b"}"):
            if depth == MAX_DEPTH + 1:
                start = token.end()
            depth -= 1
    return b"".join([*kept, text[start:]])
