"""The identity of a resource, and the names that generated clients give to its model class."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import quote

_MODEL_NAME = re.compile(
    r"(?P<group>\w*?)(?P<version>V\d+(?:(?:alpha|beta)\d+)?)(?P<kind>[A-Z]\w*)"
)
# CRDs and extension servers use `.k8s.io` too, so the suffix alone does not tell.
_BUILT_IN_GROUPS = frozenset(
    [
        "admissionregistration.k8s.io",
        "apiextensions.k8s.io",
        "apiregistration.k8s.io",
        "authentication.k8s.io",
        "authorization.k8s.io",
        "certificates.k8s.io",
        "coordination.k8s.io",
        "discovery.k8s.io",
        "events.k8s.io",
        "flowcontrol.apiserver.k8s.io",
        "internal.apiserver.k8s.io",
        "lifecycle.k8s.io",
        "networking.k8s.io",
        "node.k8s.io",
        "rbac.authorization.k8s.io",
        "resource.k8s.io",
        "scheduling.k8s.io",
        "storage.k8s.io",
        "storagemigration.k8s.io",
        *("", "apps", "autoscaling", "batch", "policy"),
    ]
)

DEFINING_GROUPS = ("apiextensions.k8s.io", "apiregistration.k8s.io")
"""The groups of CRDs and APIServices. A write to one can change what the server serves."""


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
    subresources: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """Such as `status` and `scale`."""

    @property
    def api_version(self) -> str:
        """As in a manifest: `v1` or `apps/v1`."""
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


def is_built_in(group: str) -> bool:
    """Whether kube-apiserver itself serves this API group, and not a CRD or an extension server."""
    return group in _BUILT_IN_GROUPS


def stored_as(group: str, plural: str) -> tuple[str, str]:
    """Equal for the same stored objects. The core group and `events.k8s.io` serve the same ones."""
    return ("" if group == "events.k8s.io" else group), plural


def model_names(group: str, version: str, kind: str) -> tuple[str, ...]:
    """The names that a kind's model class may have, best first. Custom resources have none."""
    if not is_built_in(group):
        return ()
    # Kinds that two groups share, such as Event, carry their group in the class name.
    return _class_prefix(group, version) + kind, version.capitalize() + kind


def api_class_name(group: str, version: str) -> str:
    """Such as `AppsV1Api`. A library without this class has no models for that group version."""
    return _class_prefix(group, version) + "Api"


def custom_name(resource: object) -> str | None:
    """The `group/version/Kind` of a `kcache.CustomResource` class; None for anything else."""
    return getattr(resource, "resource_name", None) if isinstance(resource, type) else None


def generated_name(model: type) -> str:
    """The name of the generated class that `model` is, or derives from, in any client library."""
    for base in reversed(model.__mro__):
        if _MODEL_NAME.fullmatch(base.__name__):
            return base.__name__
    if hasattr(model, "openapi_types"):
        raise TypeError(f"{model.__name__} is not the model of a resource")
    raise TypeError(
        f"{model.__name__} is not a kubernetes-asyncio model, nor one of the official client; name"
        " a resource by a model class such as V1Pod, or by a string such as 'widgets.example.com'"
    )


def version_and_kind(model: type) -> tuple[str, str]:
    """What a model class's name says of it: `("v1", "Pod")` for V1Pod."""
    found = _MODEL_NAME.fullmatch(generated_name(model))
    assert found is not None
    return found["version"].lower(), found["kind"]


def _class_prefix(group: str, version: str) -> str:
    words = (group.removesuffix(".k8s.io") or "core").split(".")
    return "".join(word.title() for word in words) + version.capitalize()
