"""Reads YAML and JSON manifests as kubectl does."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kcache.testing.errors import ManifestError
from kcache.testing.go_yaml import parse_number, parse_yaml

_SUFFIXES = (".yaml", ".yml", ".json")
# As in YAML, 1.0 is the integer 1, and NaN is a word.
_JSON = json.JSONDecoder(parse_float=parse_number, parse_constant=str)


def load_manifests(source: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The objects in a file, in a folder's `.yaml`, `.yml` and `.json` files, or in a text.

    A string is taken for a text if it has several lines or begins with `{`, else for a path.
    Empty documents are skipped, and lists are replaced by their items.

    YAML is read as kubectl reads it: `y` and `no` are booleans, `0644` and `1e3` are numbers, dates
    stay text, and the last of a repeated key counts. A ManifestError names the file and the place.
    It also reports two objects with no `---` between them, of which kubectl would lose the first. A
    document may be 200 levels deep, and its aliases may expand to a million values.
    """
    if isinstance(source, str) and ("\n" in source or source.lstrip().startswith("{")):
        origin = "the manifest"
        objects = _parse(textwrap.dedent(source.replace("\r\n", "\n")), origin)
    else:
        origin, files = os.fspath(source), [Path(source)]
        if files[0].is_dir():
            files = sorted(each for each in files[0].iterdir() if each.suffix.lower() in _SUFFIXES)
        objects = [each for file in files for each in _parse(_read(file), str(file))]
    if not objects:
        raise ManifestError(f"{origin} holds no objects")
    return objects


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        # Its rules, a byte order mark or else the pattern of zero bytes, are YAML's too.
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ManifestError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def _parse(text: str, origin: str) -> list[dict[str, Any]]:
    # Files joined with `cat` keep their byte order marks.
    text = re.sub("(?m)^\ufeff+", "", text)
    # kubectl reads by lines, and ends each one. That shows in a block scalar at the end of a file.
    text = text.removesuffix("\n") + "\n"
    try:
        documents = _parse_json(text) or list(parse_yaml(text))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = str(error).replace('in "<unicode string>", ', "at ")
        raise ManifestError(f"{origin} is not valid YAML: {problem}") from None
    return [
        each
        for number, document in enumerate(documents, 1)
        for each in _objects(document, f"{origin}, document {number}")
    ]


def _parse_json(text: str) -> list[Any]:
    """The values of a JSON stream, if it is one. YAML cannot read several in a row."""
    documents, rest = [], text.strip()
    try:
        while rest:
            document, end = _JSON.raw_decode(rest)
            documents.append(document)
            rest = rest[end:].lstrip()
    except ValueError:
        return []
    return documents


def _objects(document: Any, where: str) -> Iterator[dict[str, Any]]:
    if document is None or document == {}:
        return
    if isinstance(document, list):
        document = {"kind": "List", "items": document}
    if not isinstance(document, dict):
        raise ManifestError(f"{where} is a {type(document).__name__}, not a Kubernetes object")
    kind = document.get("kind")
    if isinstance(kind, str) and kind.endswith("List") and "items" in document:
        if not isinstance(document["items"] or [], list):
            raise ManifestError(f"{where}: items is not a list")
        # The items of a PodList, as a server sends it, do not repeat their kind.
        implied = {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List")}
        for number, item in enumerate(document["items"] or (), 1):
            typed = implied | item if isinstance(item, dict) and kind != "List" else item
            yield from _objects(typed, f"{where}, item {number}")
        return
    for key in ("apiVersion", "kind"):
        if not (document.get(key) and isinstance(document[key], str)):
            raise ManifestError(f"{where} has no {key}")
    metadata = document.get("metadata")
    name = isinstance(metadata, dict) and (metadata.get("name") or metadata.get("generateName"))
    if not (name and isinstance(name, str)):
        raise ManifestError(f"{where}, a {kind}, needs a metadata.name that is a string")
    yield document
