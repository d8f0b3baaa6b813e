"""Reads JSON or YAML as kubectl does, with errors that quote none of it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import yaml

from kcache.errors import ConfigurationError


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads `2024-01-31` and `=` as text, as kubectl does."""


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", yaml.SafeLoader.construct_yaml_str)


def parse_documents(content: bytes, where: str) -> Iterator[Any]:
    """Lazily, so that a caller who wants only the first is not troubled by the others."""
    try:
        # JSON first, because YAML's parser refuses some of it, such as indentation by tabs.
        documents = iter([json.loads(content)])
    except (ValueError, RecursionError):
        documents = yaml.load_all(content, _Loader)
    try:
        yield from documents
        return
    except Exception as error:  # Tags such as !!bool raise all sorts, each quoting the value.
        problem = _yaml_problem(error)
    # Outside the handler, so as not to chain the parser's error, which quotes the file.
    raise ConfigurationError(f"{where}: {problem}")


def _yaml_problem(error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        byte = error.position + 1
        return f"it is not valid YAML: byte {byte} is a control character, or not UTF-8"
    if (mark := getattr(error, "problem_mark", None)) is None:
        return "it is not valid YAML text"
    problem = f"it is not valid YAML at line {mark.line + 1}, column {mark.column + 1}"
    # Only the scanner's complaints are sure to quote no value.
    is_safe = isinstance(error, yaml.scanner.ScannerError)
    return f"{problem}: {getattr(error, 'problem', '')}" if is_safe else problem
