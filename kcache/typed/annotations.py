"""Rewrites a field's type, so that pydantic accepts what the apiserver does, and no more."""

from __future__ import annotations

import collections.abc
import dataclasses
import datetime
import functools
import operator
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema
from pydantic_core import core_schema as core

from kcache.objects.plain import UNKNOWN_FIELDS, to_plain

INT64 = range(-(2**63), 2**63)

_SCALARS: dict[object, object] = {
    bool: pydantic.StrictBool,
    int: Annotated[pydantic.StrictInt, pydantic.Field(ge=INT64[0], le=INT64[-1])],
    float: pydantic.StrictFloat,
    str: pydantic.StrictStr,
    datetime.datetime: pydantic.AwareDatetime,
}
_GENERATED_SCALARS: dict[str, CoreSchema] = {
    "bool": core.bool_schema(strict=True),
    "int": core.int_schema(strict=True, ge=INT64[0], le=INT64[-1]),
    "float": core.float_schema(strict=True, allow_inf_nan=False),
    "str": core.str_schema(strict=True),
    "bytes": core.str_schema(strict=True),
    "datetime": core.datetime_schema(tz_constraint="aware"),
    "object": core.any_schema(),
}
# Generated models call a quantity a string, but manifests also say `cpu: 1`.
_QUANTITY = core.no_info_after_validator_function(
    str, core.union_schema([_GENERATED_SCALARS["int"], _GENERATED_SCALARS["str"]])
)
_QUANTITY_FIELDS = {
    *("limits", "requests", "overhead", "capacity", "allocatable", "hard", "used"),
    *("sizeLimit", "divisor", "averageValue"),
}
_GENERATED_CONTAINER = re.compile(r"(list|dict)[\[(](?:str, )?(.+)[\])]", re.IGNORECASE)
# All that a plain model's setters want of a Configuration, which is slow to make.
_CHECKING = types.SimpleNamespace(client_side_validation=True)


def as_the_server_checks(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, typing.NewType):
        return as_the_server_checks(annotation.__supertype__)
    if origin is None:
        if not isinstance(annotation, type):
            return annotation
        if hasattr(annotation, "openapi_types"):
            return Annotated[Any, pydantic.GetPydanticSchema(lambda *_: _generated(annotation))]
        return _SCALARS.get(annotation, annotation)
    if origin is Annotated:
        return Annotated[(as_the_server_checks(arguments[0]), *arguments[1:])]
    inner = tuple(map(as_the_server_checks, arguments))
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, inner)
    if not (isinstance(origin, type) and issubclass(origin, collections.abc.Collection)):
        return annotation
    rewritten = types.GenericAlias(origin, inner)
    if issubclass(origin, collections.abc.Set):
        # Sorted, or each process would write another order.
        in_order = pydantic.WrapSerializer(lambda v, dump: sorted(dump(v)), when_used="json")
        return Annotated[rewritten, _Unique(None), in_order]
    if origin is list and arguments and _is_condition(arguments[0]):
        return Annotated[rewritten, _Unique("type")]
    return rewritten


def _is_condition(annotation: Any) -> bool:
    """Whether it has the fields of `metav1.Condition`, of which an object has one for each type."""
    names = getattr(annotation, "openapi_types", None) or getattr(annotation, "model_fields", {})
    return {"type", "status", "last_transition_time"} <= names.keys()


@dataclasses.dataclass(frozen=True)
class _Unique:
    """A list in which no item, or no item's `key`, comes twice. Several managers can share it."""

    key: str | None

    def __get_pydantic_core_schema__(
        self, source: Any, handler: pydantic.GetCoreSchemaHandler
    ) -> CoreSchema:
        return core.no_info_wrap_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: pydantic.GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        if self.key is None:
            return handler(schema) | {"x-kubernetes-list-type": "set"}
        keys = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [self.key]}
        return handler(schema) | keys

    def _check(self, given: Any, validate: Callable[[Any], Any]) -> Any:
        items = validate(given)
        distinct = items if self.key is None else {getattr(each, self.key) for each in items}
        if isinstance(given, collections.abc.Sized) and len(distinct) < len(given):
            raise ValueError(f"two items have the same {self.key or 'value'}")
        return items


@functools.cache
def _generated(model: Any, within: tuple[type, ...] = ()) -> CoreSchema:
    """The schema of a client library's model, from the description that each of them carries."""
    if model in within:
        raise TypeError(f"{model.__name__} contains itself, so it has no structural schema")
    library = sys.modules[model.__module__.rpartition(".models.")[0]]

    def of(type_name: str, key: str) -> CoreSchema:
        if found := _GENERATED_CONTAINER.fullmatch(type_name):
            if found[1].lower() == "list":
                return core.list_schema(of(found[2], key))
            return core.dict_schema(core.str_schema(strict=True), of(found[2], key))
        if type_name == "str" and key in _QUANTITY_FIELDS:
            return _QUANTITY
        return _GENERATED_SCALARS.get(type_name) or _generated(
            getattr(library, type_name), (*within, model)
        )

    required, fields = _required(model), {}
    for name, key in model.attribute_map.items():
        schema = of(model.openapi_types[name], key)
        if key not in required:
            schema = core.with_default_schema(core.nullable_schema(schema), default=None)
        fields[key] = core.typed_dict_field(schema, required=key in required)

    def validate(given: Any, check: Callable[[Any], dict[str, Any]]) -> Any:
        if isinstance(given, model):
            return given
        is_model = hasattr(given, "to_dict") and not isinstance(given, Mapping)
        return _build(model, check(to_plain(given) if is_model else given))

    return core.no_info_wrap_validator_function(
        validate,
        core.typed_dict_schema(fields, extra_behavior="allow"),
        serialization=core.plain_serializer_function_ser_schema(to_plain),
    )


def _required(model: Any) -> set[str]:
    if issubclass(model, pydantic.BaseModel):
        fields = model.model_fields.items()
        return {field.serialization_alias or name for name, field in fields if field.is_required()}
    # A plain model tells only by refusing None.
    probe = model(local_vars_configuration=types.SimpleNamespace(client_side_validation=False))
    probe.local_vars_configuration, required = _CHECKING, set()
    for name, key in model.attribute_map.items():
        try:
            setattr(probe, name, None)
        except ValueError:
            required.add(key)
    return required


def _build(model: Any, values: dict[str, Any]) -> Any:
    known = {name: values.pop(key) for name, key in model.attribute_map.items()}
    if not issubclass(model, pydantic.BaseModel):
        known["local_vars_configuration"] = _CHECKING
    instance = model(**known)
    if values:  # The cluster may be newer than the library.
        vars(instance)[UNKNOWN_FIELDS] = values
    return instance
