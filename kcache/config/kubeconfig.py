"""Finds kubeconfig files, and merges them by kubectl's rules."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from kcache.config.documents import parse_documents
from kcache.config.entries import Entry, is_content, read_file
from kcache.errors import ConfigurationError

KubeconfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

_NAMES_QUOTED = 20


class Kubeconfig:
    """Merged kubeconfigs. The first file to define a name, or to set the current context, wins."""

    def __init__(self, source: KubeconfigSource) -> None:
        self.current_context = ""
        self.entries: dict[str, dict[str, Entry]] = {"cluster": {}, "user": {}, "context": {}}
        self.missing: list[str] = []
        self._origins: list[str] = []
        if isinstance(source, Mapping):
            self._merge(Entry("the kubeconfig dict", source, os.getcwd()))
        elif isinstance(source, str | os.PathLike):
            self._merge_file(os.fspath(source), required=True)
        elif source is None:
            listed = os.environ.get("KUBECONFIG") or os.path.join("~", ".kube", "config")
            for path in [listed] if is_content(listed) else listed.split(os.pathsep):
                if path:
                    self._merge_file(path, required=False)
        else:
            raise TypeError(f"kubeconfig must be a path or a dict, not {type(source).__name__}")

    @property
    def origin(self) -> str:
        """What was read and what was looked for in vain, for error messages."""
        absent = [f"{path} (which does not exist)" for path in self.missing]
        return ", ".join(self._origins + absent) or "KUBECONFIG (which names no file)"

    def find(self, kind: str, name: str, wanted_by: Entry | None = None) -> Entry:
        if name in self.entries[kind]:
            return self.entries[kind][name]
        problem = f"there is no {kind} {name!r} in {self.origin}; {self.choices(kind)}"
        raise wanted_by.error(problem) if wanted_by else ConfigurationError(problem)

    def choices(self, kind: str) -> str:
        names = [repr(name) for name in self.entries[kind]]
        if len(names) > _NAMES_QUOTED:
            names[_NAMES_QUOTED:] = [f"and {len(names) - _NAMES_QUOTED} more"]
        return f"the {kind}s are {', '.join(names)}" if names else f"no {kind} is defined"

    def _merge_file(self, path: str, *, required: bool) -> None:
        if is_content(path):
            raise ConfigurationError(
                "a kubeconfig's content was given in place of its path; parse it and pass the dict"
            )
        if not path:
            raise ConfigurationError("the kubeconfig's path is empty; pass None to search for one")
        path = os.path.abspath(os.path.expanduser(path))
        try:
            content = read_file(path)
        except OSError as error:
            if required or not isinstance(error, FileNotFoundError):
                problem = f"cannot read kubeconfig {path}: {error.strerror}"
                raise ConfigurationError(problem) from None
            self.missing.append(path)
        else:
            where = f"kubeconfig {path}"
            self._merge(Entry(where, _parse(content, where), os.path.dirname(path), path))

    def _merge(self, document: Entry) -> None:
        if document.text("kind") not in ("", "Config"):
            raise document.error("its kind is not Config, so it is not a kubeconfig")
        self._origins.append(document.where)
        self.current_context = self.current_context or document.text("current-context")
        for kind, merged in self.entries.items():
            seen = set()
            for item in document.children(f"{kind}s"):
                name = item.text("name")
                if name in seen:
                    raise document.error(f"two {kind}s are named {name!r}")
                seen.add(name)
                where = f"{document.where}, {kind} {name!r}"
                merged.setdefault(name, replace(item.child(kind), where=where))


def _parse(content: bytes, where: str) -> Mapping[str, Any]:
    document = next(parse_documents(content, where), None)
    if document is None or isinstance(document, dict):
        return document or {}
    problem = "it must be a YAML or JSON mapping (is it still encoded in base64?)"
    raise ConfigurationError(f"{where}: {problem}")


def kubeconfig_contexts(kubeconfig: KubeconfigSource = None) -> list[str]:
    """The names of the contexts that `load_configuration` would choose from, in file order."""
    return list(Kubeconfig(kubeconfig).entries["context"])
