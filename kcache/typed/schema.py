"""Turns a pydantic class into a structural schema, the part of OpenAPI that a CRD may use."""

from __future__ import annotations

import re
from typing import Annotated, Any, NoReturn

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticUndefined, SchemaError, SchemaValidator
from pydantic_core import core_schema as core

from kcache.typed.annotations import INT64, as_the_server_checks
from kcache.typed.model import FOR_THE_SERVER, constant_default

Schema = dict[str, Any]

# Marks a node that has no schema, until the walk that knows its path comes to it.
_REFUSED = "refused"
_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_COPIED = {
    *("type", "description", "default", "enum", "required", "example", "pattern", "multipleOf"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties"),
}
_DROPPED = {"title", "examples", "deprecated", "readOnly", "contentMediaType", "contentSchema"}
# The server would ignore the other formats or, as with `duration`, mean something else by them.
_FORMATS = {name: name for name in ("date", "date-time", "uuid", "ipv4", "ipv6", "int32")}
_FORMATS["base64"] = "byte"
_SCALAR_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def structural_schema(model: type[pydantic.BaseModel]) -> Schema:
    """Raises TypeError, with the field's path, for what has none."""
    generated = model.model_json_schema(schema_generator=_Generator)
    return _Converter(generated.pop("$defs", {})).convert(generated, model.__name__)


class _Generator(GenerateJsonSchema):
    """pydantic's JSON Schema, with defaults as they are sent, and marks on what it glosses over."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {_REFUSED: "its type has no JSON form"}

    def default_schema(self, schema: core.WithDefaultSchema) -> Schema:
        inner = self.generate_inner(schema["schema"])
        return inner | {"default": None} if schema.get("default", ...) is None else inner

    def dict_schema(self, schema: core.DictSchema) -> Schema:
        keys = self.generate_inner(schema.get("keys_schema", core.any_schema()))
        if keys not in ({}, {"type": "string"}):
            return {_REFUSED: "the keys of a map must be plain strings"}
        return super().dict_schema(schema)

    def dataclass_schema(self, schema: core.DataclassSchema) -> Schema:
        return _loses_fields(schema["cls"])

    def model_schema(self, schema: core.ModelSchema) -> Schema:
        ignores_extras = schema["cls"].model_config.get("extra") in (None, "ignore")
        if ignores_extras and not schema.get("root_model"):
            return _loses_fields(schema["cls"])
        generated = super().model_schema(schema)
        properties = generated.get("properties", {})
        for name, field in schema["cls"].model_fields.items():
            key = field.serialization_alias or name
            if (field.validation_alias or name) != key:
                return {_REFUSED: f"{name} is read and written under different names"}
            if key in properties and (default := constant_default(field)) is not PydanticUndefined:
                properties[key] = properties[key] | _default(field, default)
        return generated


def _loses_fields(part: type) -> Schema:
    why = f"a write would lose the fields that {part.__name__} does not know; use kcache.Model"
    return {_REFUSED: why}


def _default(field: FieldInfo, value: Any) -> Schema:
    annotation: Any = Annotated[(as_the_server_checks(field.annotation), *field.metadata, None)]
    adapter = pydantic.TypeAdapter[Any](annotation)
    try:
        return {"default": adapter.dump_python(adapter.validate_python(value), **FOR_THE_SERVER)}
    except pydantic.ValidationError as error:
        return {_REFUSED: f"its default is not valid: {error.errors()[0]['msg']}"}


class _Converter:
    """Inlines references, and says in Kubernetes' words what JSON Schema says in its own."""

    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._entered: list[str] = []

    def convert(self, node: Schema, path: str) -> Schema:
        node = dict(node)
        if _REFUSED in node:
            _refuse(path, node[_REFUSED])
        if (reference := node.pop("$ref", None)) is not None:
            if (name := reference.rpartition("/")[2]) in self._entered:
                _refuse(path, f"{name} contains itself")
            self._entered.append(name)
            converted = self.convert(self._definitions[name] | node, path)
            self._entered.pop()
            return converted
        if choices := node.pop("anyOf", None) or node.pop("oneOf", None):
            return self._union(choices, node, path)
        if node.pop("writeOnly", False):
            _refuse(path, "a secret would be written as asterisks; name a Secret instead")
        if "prefixItems" in node:
            _refuse(path, "the items of a list must all have one type")
        if node.get("type") == "null":
            _refuse(path, "it can only be None")
        result = _scalar_checks(node, path) | self._children(node, path)
        for keyword in node.keys() - _DROPPED:
            if keyword not in _COPIED and not keyword.startswith("x-kubernetes-"):
                _refuse(path, f"a CRD cannot say {keyword!r}")
            result[keyword] = node[keyword]
        if "type" not in result and "x-kubernetes-int-or-string" not in result:
            result |= _ANYTHING | {"nullable": True}
        return dict(sorted(result.items()))

    def _children(self, node: Schema, path: str) -> Schema:
        """Takes the keywords about items and properties out of `node`."""
        if node.get("type") == "array":
            items = _admit_null(self.convert(node.pop("items", {}), f"{path}[]"))
            if node.pop("uniqueItems", False):
                node["x-kubernetes-list-type"] = "set"
                if items.get("type") not in _SCALAR_TYPES.values() or items.get("nullable"):
                    _refuse(path, "a set can hold only strings, numbers or booleans")
            keys = node.get("x-kubernetes-list-map-keys", ())
            for key in set(keys) - set(items.get("required", ())):
                if "default" not in items.get("properties", {}).get(key, {}):
                    _refuse(path, f"its items are told apart by {key!r}, which they may lack")
            return {"items": items}
        if node.get("type") != "object":
            return {}
        values = node.pop("additionalProperties", True)
        if "properties" in node:
            properties = node.pop("properties").items()
            return {"properties": {k: self._property(v, f"{path}.{k}") for k, v in properties}}
        if values is True:
            return _ANYTHING
        return {"additionalProperties": _admit_null(self.convert(values, f"{path}[]"))}

    def _property(self, node: Schema, path: str) -> Schema:
        converted = self.convert(node, path)
        if converted.get("default", ...) is None:
            # The server drops a null that is not allowed, and an absent field is None too.
            del converted["default"]
            converted.pop("nullable", None)
        return _admit_null(converted)

    def _union(self, choices: list[Schema], shared: Schema, path: str) -> Schema:
        others = [each for each in choices if each.get("type") != "null"]
        nullable = {"nullable": True} if len(others) < len(choices) else {}
        if len(others) == 1:
            return self.convert(others[0] | shared, path) | nullable
        converted = [self.convert(each, path) for each in others]
        kinds = {each.get("type") for each in converted}
        stated = {key for each in converted for key in each} - {"type", "format", "description"}
        merged: Schema
        if len(kinds) == 1 and all("enum" in each for each in converted):
            merged = {"enum": list(dict.fromkeys(v for each in converted for v in each["enum"]))}
        elif kinds == {"integer", "number"} and not stated:
            merged = {"type": "number"}
        elif kinds == {"integer", "string"} and len(converted) == 2 and "enum" not in stated:
            # Each of the other checks applies only to values of its own type.
            checks = {k: v for each in converted for k, v in each.items() if k in stated}
            either = self.convert({"x-kubernetes-int-or-string": True} | shared, path)
            return checks | either | nullable
        else:
            _refuse(path, "the only unions are with None, of enums, int | float and int | str")
        return self.convert(merged | shared, path) | nullable


def _admit_null(schema: Schema) -> Schema:
    """The server checks a null against `enum`, which it never matches, but not against `allOf`."""
    if schema.get("nullable") and "enum" in schema:
        schema["allOf"] = [{"enum": schema.pop("enum")}]
    return schema


def _scalar_checks(node: Schema, path: str) -> Schema:
    """Takes the keywords that Kubernetes spells otherwise out of `node`."""
    result: Schema = {}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "enum" in node:
        if None in node["enum"]:
            _refuse(path, "write Literal[...] | None, with None outside the brackets")
        kinds = {_SCALAR_TYPES.get(type(each)) for each in node["enum"]}
        if len(kinds) != 1 or None in kinds:
            _refuse(path, "the values of an enum must be scalars of one type")
        node["type"] = kinds.pop()
    if node.get("type") == "integer":
        result["format"] = "int64"
    if (format := node.pop("format", None)) in _FORMATS:
        result["format"] = _FORMATS[format]
    for bound, widest in ("minimum", INT64[0]), ("maximum", INT64[-1]):
        if node.get(bound) == widest:
            del node[bound]
        if (limit := node.pop(exclusive := f"exclusive{bound.title()}", None)) is not None:
            stricter = max if bound == "minimum" else min
            if node.get(bound) is None or stricter(limit, node[bound]) == limit:
                node[bound], result[exclusive] = limit, True
    if "pattern" in node:
        try:
            # pydantic's own engine, like Go's, cannot look around or refer back. Python's can.
            SchemaValidator(core.str_schema(pattern=node["pattern"]))
        except (SchemaError, re.error):
            _refuse(path, "the server's regular expressions cannot look around or refer back")
    return result


def _refuse(path: str, why: str) -> NoReturn:
    raise TypeError(f"{path} has no structural schema: {why}")
