"""Parses YAML into the values that go-yaml v2, and so Kubernetes, gives it.

go-yaml is a port of libyaml, so PyYAML's C parser agrees with it on syntax. They differ on what
plain scalars, repeated anchors and merge keys mean, which is decided here.
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

# Aliases let a small file stand for an enormous document.
_MAX_VALUES = 1_000_000
_MAX_DEPTH = 200
_TAG = "tag:yaml.org,2002:"
_RESOLVED_TAGS = {f"{_TAG}{name}" for name in ("bool", "int", "float", "null")}
_WORDS = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "~ null"))
    for word in words.split()
    for spelling in (word, word.capitalize(), word.upper())
} | {"": None}
_INTEGER = re.compile(
    r"[-+]?(0x[\da-f]+|0o[0-7]+|0b[01]+|[1-9]\d*|(?P<octal>0[0-7]*))", re.I | re.A
)
_FLOAT = re.compile(r"[-+]?(\.\d+|\d+(\.\d*)?)(e[-+]?\d+)?", re.I | re.A)
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


def parse_yaml(text: str) -> Iterator[Any]:
    """Each document of a YAML stream, as JSON's types. Raises YAMLError or ValueError."""
    events = iter(yaml.parse(text, yaml.CSafeLoader))
    for event in events:
        if isinstance(event, yaml.DocumentStartEvent):
            yield _DocumentReader(events).read(next(events), 0)


class _DocumentReader:
    """Builds one document from the parser's events."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        """Each anchor's value, and how many values that holds."""
        self._count = 0

    def read(self, event: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise _problem(event, f"is nested more than {_MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        before = self._count
        self._count += 1
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.read(each, depth + 1) for each in self._children()]
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _problem(event, f"refers to *{event.anchor}, which is not defined before it")
        value, size = self._anchors[event.anchor]
        self._count += size
        if self._count > _MAX_VALUES:
            raise _problem(event, f"gives its document more than {_MAX_VALUES:,} values")
        return json.loads(json.dumps(value))

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        repeated = {}
        for event in self._children():
            key, value = self.read(event, depth + 1), self.read(next(self._events), depth + 1)
            if key == "<<" and not getattr(event, "style", None):
                for source in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _problem(event, "merges something that is not a mapping")
                    result |= source
            elif key is None or isinstance(key, dict | list):
                raise _problem(event, "has a key that is null, a list or a mapping")
            else:
                key = key if isinstance(key, str) else json.dumps(key)
                if key in result:
                    repeated[key] = event
                result[key] = value
        # The last of a repeated key counts. Here that would lose a whole object without a word.
        if depth == 0 and {"kind", "metadata"} <= repeated.keys():
            first = next(iter(repeated.values()))
            raise _problem(first, "begins a second object; is there a missing `---`?")
        return result


def _scalar(event: Any) -> Any:
    text = event.value
    if event.tag == f"{_TAG}binary":
        return base64.b64decode(text).decode(errors="replace")
    if event.tag not in _RESOLVED_TAGS and (event.tag or event.style):
        return text
    if _NOT_FINITE.fullmatch(text):
        raise _problem(event, f"has {text}, which JSON cannot hold")
    return _WORDS[text] if text in _WORDS else parse_number(text)


def parse_number(text: str) -> int | float | str:
    """The number that a text spells, or else the text. A whole number is an int."""
    digits = text if text[0] in "_." else text.replace("_", "")
    found = _INTEGER.fullmatch(digits)
    if found and -(2**63) <= (whole := int(digits, 8 if found["octal"] else 0)) < 2**64:
        return whole
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def _problem(event: Any, what: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1} {what}")
