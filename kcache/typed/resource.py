"""The base of custom resources, the parts that all of them share, and their definitions."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import pydantic

from kcache.errors import InvalidObjectError
from kcache.objects.documents import dig
from kcache.objects.packing import key_of
from kcache.objects.plain import to_plain
from kcache.typed.model import Model
from kcache.typed.schema import Schema, structural_schema

_LABEL = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+"
_PATH_STEP = re.compile(r"\.((?:\\\.|[^.\[])+)|\[[^\]]+\]")
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
_LISTED_PROBLEMS = 5


class _Shared(Model):
    """A part that the client libraries have a model of too, which may stand in for it."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_generated(cls, given: Any) -> Any:
        return to_plain(given) if hasattr(given, "openapi_types") else given


class OwnerReference(_Shared):
    """Names an object with which another is deleted."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool | None = None
    block_owner_deletion: bool | None = None


class ObjectMeta(_Shared):
    """An object's name and labels, and what the server records about it."""

    name: str = ""
    namespace: str | None = None
    generate_name: str | None = None
    labels: dict[str, str] = pydantic.Field(default_factory=dict)
    annotations: dict[str, str] = pydantic.Field(default_factory=dict)
    finalizers: list[str] = pydantic.Field(default_factory=list)
    owner_references: list[OwnerReference] = pydantic.Field(default_factory=list)
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    creation_timestamp: datetime.datetime | None = None
    deletion_timestamp: datetime.datetime | None = None


class Condition(_Shared):
    """One aspect of an object's state."""

    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str | None = None
    message: str | None = None
    last_transition_time: datetime.datetime | None = None
    observed_generation: int | None = None


class CustomResource(Model):
    """The base of a class that stands for a custom resource, and gives its definition.

    Declare `spec`, and perhaps `status`, which becomes a subresource and needs a default. A class
    that has no structural schema is a TypeError. One with no `group` is only a base for others.

    The class statement takes `group` and `version`, and perhaps `kind` (by default the class's
    name), `plural`, `scope="Cluster"`, and for kubectl `short_names`, `categories` and `columns`,
    such as `{"Image": ".spec.imageName"}`.

    Docstrings become descriptions. Write `from_` for a field named `from`. A field may be:

    - `str`, `int`, `float`, `bool`, `datetime`, `date`, `UUID` or `pydantic.Base64Bytes`, with the
      bounds, lengths and pattern of its `Field`; an `Enum` or a `Literal`; or `int | str`.
    - `list[X]`, `dict[str, X]`, a `Model`, or a client library's model such as `V1PodTemplateSpec`.
    - `set[X]` of scalars, or a list of conditions. Several managers can each own items of these.
    - `X | None`, which is optional if its default is None, and otherwise nullable.
    - `Any` or `dict[str, Any]`, which is kept as it is.

    Other unions, recursive models, mixed tuples, `SecretStr`, patterns that look around and invalid
    defaults have no structural schema. Dataclasses, and pydantic models that ignore unknown fields,
    are refused too, since a write would lose those. `Field(json_schema_extra=...)` adds
    `x-kubernetes-` keywords, such as CEL rules, which only the server runs. The server fills in a
    default, unless its factory gives a new value each time.
    """

    resource_name: ClassVar[str]
    """As `group/version/Kind`. By this the rest of kcache knows such a class, without pydantic."""
    _declared: ClassVar[dict[str, Any]]

    api_version: str = ""
    kind: str = ""
    metadata: ObjectMeta = pydantic.Field(default_factory=ObjectMeta)

    def __init_subclass__(
        cls,
        *,
        group: str | None = None,
        version: str | None = None,
        kind: str | None = None,
        plural: str | None = None,
        scope: Literal["Namespaced", "Cluster"] = "Namespaced",
        short_names: Sequence[str] = (),
        categories: Sequence[str] = (),
        columns: Mapping[str, str] | None = None,
    ) -> None:
        super().__init_subclass__()
        options = version, kind, plural, short_names, categories, columns
        if group is None and scope == "Namespaced" and not any(options):
            return
        if group is None or version is None:
            raise TypeError(f"{cls.__name__} needs a group and a version")
        if scope not in ("Namespaced", "Cluster"):
            raise ValueError(f"scope must be 'Namespaced' or 'Cluster', not {scope!r}")
        _check_name("group", group, _SUBDOMAIN, "a domain name such as example.com")
        _check_name("version", version)
        names = _names(kind or cls.__name__, plural, short_names, categories)
        cls.resource_name = f"{group}/{version}/{names['kind']}"
        cls._declared = {"group": group, "names": names, "scope": scope}
        cls._declared |= {"version": version, "columns": dict(columns or {})}

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        # A class that refers to one defined later is checked by its first `crd()`.
        if hasattr(cls, "resource_name") and cls.__pydantic_complete__:
            cls.crd()

    def model_post_init(self, context: Any, /) -> None:
        api_version, _, kind = self._name().rpartition("/")
        if self.api_version not in ("", api_version) or self.kind not in ("", kind):
            raise ValueError(f"its apiVersion and kind must be {api_version} and {kind}")
        # Not by assignment, which would run the class's validators again.
        vars(self).update(api_version=api_version, kind=kind)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """An object from the server's JSON. Raises InvalidObjectError, which quotes no values."""
        try:
            return cls.model_validate(document, by_name=False)
        except pydantic.ValidationError as error:
            found = error.errors()[:_LISTED_PROBLEMS]
            why = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'it'}: {e['msg']}" for e in found)
            cause = None
        except Exception as error:  # pydantic passes on most of what a validator raises.
            why, cause = f"a validator raised {type(error).__name__}", error
        key = key_of(dig(document, "metadata", "name"), dig(document, "metadata", "namespace"))
        raise InvalidObjectError(f"{cls.__name__} {key} is not valid: {why}") from cause

    @classmethod
    def crd(cls) -> dict[str, Any]:
        """The CustomResourceDefinition, as a dict."""
        cls._name()
        spec = to_plain(cls._declared)
        schema = structural_schema(cls)
        properties = schema["properties"]
        version = {"name": spec.pop("version"), "served": True, "storage": True}
        if "status" in properties:
            if "status" in schema.get("required", ()):
                raise TypeError(f"{cls.__name__}.status needs a default: new objects have none")
            version["subresources"] = {"status": {}}
        if columns := [_column(cls, schema, *each) for each in spec.pop("columns").items()]:
            # The server adds the age only where there are no other columns.
            has_age = any(each["name"] == "Age" for each in columns)
            version["additionalPrinterColumns"] = columns if has_age else [*columns, dict(_AGE)]
        # The server has its own rules for these, and lets a CRD say no more.
        properties |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
        properties["metadata"] = {"type": "object"}
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{spec['names']['plural']}.{spec['group']}"},
            "spec": spec | {"versions": [version | {"schema": {"openAPIV3Schema": schema}}]},
        }

    @classmethod
    def _name(cls) -> str:
        if not hasattr(cls, "resource_name"):
            raise TypeError(f"{cls.__name__} is only a base: it has no group and version")
        return cls.resource_name


def _names(
    kind: str, plural: str | None, short_names: Sequence[str], categories: Sequence[str]
) -> dict[str, Any]:
    _check_name("kind", kind, "[A-Za-z][A-Za-z0-9]{0,58}", "made of letters and digits")
    singular = kind.lower()
    if plural is None:
        stem = re.sub("(?<=[^aeiou])y$", "ie", singular)
        plural = stem + ("es" if stem.endswith(("s", "x", "z", "ch", "sh")) else "s")
    _check_name("plural", plural)
    names: dict[str, Any] = {"kind": kind, "plural": plural, "singular": singular}
    for key, words in ("shortNames", short_names), ("categories", categories):
        if isinstance(words, str):
            raise TypeError(f"short_names and categories are lists, such as [{words!r}]")
        for word in words:
            _check_name("a short name or category", word)
            names.setdefault(key, []).append(word)
    return names


def _check_name(
    what: str, name: str, pattern: str = _LABEL, form: str = "a DNS label in lower case"
) -> None:
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise ValueError(f"{what} must be {form}, not {name!r}")


def _column(model: type, schema: Schema, heading: str, path: str) -> dict[str, str]:
    """The server would accept a path that leads nowhere, and print blanks."""
    node: Schema | None = schema if path.startswith(".") else None
    for step in _PATH_STEP.finditer(path):
        if node is None or node.get("x-kubernetes-preserve-unknown-fields"):
            break
        if step[1] is None:
            node = node.get("items") or node.get("additionalProperties")
        else:
            node = dig(node, "properties", step[1]) or node.get("additionalProperties")
    if node is None:
        raise ValueError(
            f"{model.__name__} has no field {path!r} for the column {heading!r}; write a JSONPath"
            " with the names on the wire, such as '.spec.imageName'"
        )
    kind = "date" if node.get("format") == "date-time" else node.get("type")
    kind = kind if kind in ("date", "integer", "number", "boolean") else "string"
    return {"name": heading, "type": kind, "jsonPath": path}
