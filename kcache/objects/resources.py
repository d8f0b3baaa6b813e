"""The identity of a resource, and which stock model class stands for it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from urllib.parse import quote

from kubernetes_asyncio import client

_MODEL_NAME = re.compile(
    r"(?P<group>\w*?)(?P<version>V\d+(?:(?:alpha|beta)\d+)?)(?P<kind>[A-Z]\w*)"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Resource:
    """One version of one resource, as discovery describes it."""

    group: str
    version: str
    plural: str
    kind: str
    namespaced: bool
    verbs: frozenset[str]
    singular: str = ""
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        """The URL path of the collection, or of one object in it."""
        parts = ["apis", self.group] if self.group else ["api"]
        parts.append(self.version)
        if namespace is not None:
            parts += ["namespaces", namespace]
        parts.append(self.plural)
        if name is not None:
            parts.append(name)
        for part in parts:
            # Quoting leaves these alone, and they would address something else.
            if part in ("", ".", ".."):
                raise ValueError(f"{part!r} cannot name a namespace or an object of {self}")
        return "/" + "/".join(quote(part, safe="") for part in parts)

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


@functools.lru_cache(maxsize=1024)
def model_for(group: str, version: str, kind: str) -> type | None:
    """The stock model of a built-in kind; None for custom resources and unknown kinds."""
    if "." in group and not group.endswith(".k8s.io"):
        return None
    prefix = "".join(word.title() for word in (group.removesuffix(".k8s.io") or "core").split("."))
    suffix = version.capitalize()
    if not hasattr(client, f"{prefix}{suffix}Api"):
        return None
    # Kinds that two groups share, such as Event, carry their group in the class name.
    model = getattr(client, prefix + suffix + kind, None) or getattr(client, suffix + kind, None)
    return model if isinstance(model, type) and hasattr(model, "openapi_types") else None


def stock_model(model: type) -> type:
    """The generated class that `model` is, or derives from."""
    for base in model.__mro__:
        generated: type | None = getattr(client.models, base.__name__, None)
        if generated is base:
            return base
    raise TypeError(
        f"{model.__name__} is not a kubernetes-asyncio model; name a resource by a model class"
        " such as V1Pod, or by a string such as 'widgets.example.com'"
    )


def version_and_kind(model: type) -> tuple[str, str]:
    """What a model class's name says of it: `("v1", "Pod")` for V1Pod."""
    name = stock_model(model).__name__
    found = _MODEL_NAME.fullmatch(name)
    if found is None:
        raise TypeError(f"{name} is not the model of a resource")
    return found["version"].lower(), found["kind"]
