"""Carries a command's edits of the private kubeconfig over to the user's own files.

Tools write a new entry or a new current context to the first file in KUBECONFIG, and edit an entry
in the file that defines it. Under `kcache run`, both can be the private file.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from kcache.config.documents import parse_documents
from kcache.errors import ConfigurationError

NAME = "kcache-run"
"""Of the proxy's cluster and user. Also of its context, if no kubeconfig had one."""

Document = dict[str, Any]


def keep_edits(written: Document, private: Path, own: Sequence[Path]) -> None:
    """`written` is what the private file held at first. Raises OSError or ConfigurationError."""
    if not (own and private.exists()) or (edited := _read(private)) in (written, {}):
        return
    files = {path: _read(path) for path in own if path.exists()} or {own[-1]: {}}
    before = copy.deepcopy(files)
    first, *_ = documents = list(files.values())

    def file_of(kind: str, name: str) -> Document:
        return next((each for each in documents if name in _entries(each, kind)), first)

    ((chosen, as_written),) = _entries(written, "context").items()
    home = file_of("context", chosen)
    original = _entries(home, "context").get(chosen, {})

    for kind in ("cluster", "user", "context"):
        for name, entry in _entries(edited, kind).items():
            if name == NAME or (kind, name, entry) == ("context", chosen, as_written):
                continue
            if kind == "context" and NAME in (entry.get("cluster"), entry.get("user")):
                # The chosen context, renamed or not, gets back each field that was not edited.
                changed = {k for k in entry | as_written if entry.get(k) != as_written.get(k)}
                kept = {k: v for k, v in original.items() if k not in changed}
                _put(home, kind, name, kept | {k: entry[k] for k in changed if k in entry})
            else:
                _put(file_of(kind, name), kind, name, entry)
    if chosen not in _entries(edited, "context") and original:
        _put(home, "context", chosen, None)
    if (current := edited.get("current-context") or "") != chosen:
        first["current-context"] = current
    for path, document in files.items():
        if document != before[path]:
            text = yaml.safe_dump({"apiVersion": "v1", "kind": "Config"} | document)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            path.write_text(text)  # In place, as kubectl does, which keeps links and permissions.


def _read(path: Path) -> Document:
    document = next(parse_documents(path.read_bytes(), f"kubeconfig {path}"), None) or {}
    if not isinstance(document, dict):
        raise ConfigurationError(f"{path} is not a kubeconfig")
    return document


def _entries(document: Document, kind: str) -> dict[str, Document]:
    try:
        return {each["name"]: dict(each.get(kind) or {}) for each in document.get(f"{kind}s") or ()}
    except (LookupError, TypeError, ValueError):
        raise ConfigurationError(f"a kubeconfig's {kind}s are malformed") from None


def _put(document: Document, kind: str, name: str, entry: Document | None) -> None:
    others = [each for each in document.get(f"{kind}s") or () if each["name"] != name]
    document[f"{kind}s"] = others if entry is None else [*others, {"name": name, kind: entry}]
