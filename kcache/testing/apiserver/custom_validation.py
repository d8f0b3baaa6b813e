"""Checks a custom resource against the schema in its definition."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from kcache.testing.apiserver.cel import check_rules
from kcache.testing.apiserver.decoding import has_type, type_of
from kcache.testing.apiserver.formats import compile_pattern, has_format
from kcache.testing.apiserver.schemas import LIST_TYPE, Schema, identity_of, join, members
from kcache.testing.apiserver.status import (
    Causes,
    bad_value,
    duplicate,
    quote,
    required,
    unsupported,
)

_BOUNDS = [
    ("minimum", "exclusiveMinimum", operator.ge, operator.gt, "greater than"),
    ("maximum", "exclusiveMaximum", operator.le, operator.lt, "less than"),
]
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}


def check_custom(value: Any, schema: Schema, path: str = "", old: Any = None) -> Causes:
    """CEL rules rely on the schema's types and required fields, so they run only if those hold."""
    causes = list(_check_schema(value, schema, path, old))
    yield from causes or check_rules(value, schema, path, old)


def _check_schema(value: Any, schema: Schema, path: str = "", old: Any = None) -> Causes:
    """What an update leaves unchanged is not checked."""
    if path == "metadata":
        return
    if value is None and schema.get("nullable"):
        if "enum" in schema:  # No entry matches a null, not even a null.
            yield unsupported(path, value, schema["enum"])
        return
    if old is not None and old == value:
        return
    kinds = [schema["type"]] if "type" in schema else []
    if schema.get("x-kubernetes-int-or-string"):
        kinds = ["integer", "string"]
    whole = isinstance(value, float) and value.is_integer() and "integer" in kinds
    if kinds and not whole and not any(has_type(value, kind) for kind in kinds):
        found = type_of(value)
        detail = f"{path} in body must be of type {','.join(kinds)}: {quote(found)}"
        yield bad_value(path, found, detail)._replace(reason="FieldValueTypeInvalid")
        return
    if "enum" in schema and value not in schema["enum"]:
        yield unsupported(path, value, schema["enum"])
    for problem in _broken_constraints(value, schema):
        yield bad_value(path, value, f"{path} in body {problem}")
    if isinstance(value, dict):
        yield from (required(join(path, k)) for k in schema.get("required", ()) if k not in value)
    elif isinstance(value, list) and schema.get(LIST_TYPE) in ("set", "map"):
        identities = [identity_of(item, schema) for item in value]
        for index, identity in enumerate(identities):
            if identity in identities[:index]:
                yield duplicate(f"{path}[{index}]", identity)
    for member in members(value, schema, path, old):
        yield from _check_schema(*member)


def _broken_constraints(value: Any, schema: Schema) -> Iterator[str]:
    if has_type(value, "number"):
        for bound, exclusive, holds, holds_strictly, words in _BOUNDS:
            strict = schema.get(exclusive)
            if bound in schema and not (holds_strictly if strict else holds)(value, schema[bound]):
                yield f"should be {words}{'' if strict else ' or equal to'} {schema[bound]}"
        if (step := schema.get("multipleOf")) and abs(value / step - round(value / step)) > 1e-9:
            yield f"should be a multiple of {step}"
    if size := _SIZES.get(type(value)):
        if len(value) < schema.get(f"min{size}", 0):
            yield f"should have a size of at least {schema[f'min{size}']}"
        if len(value) > schema.get(f"max{size}", len(value)):
            yield f"should have a size of at most {schema[f'max{size}']}"
    if isinstance(value, str):
        yield from _broken_string_constraints(value, schema)

    def passes(option: Schema) -> bool:
        return next(_check_schema(value, option, "value"), None) is None

    if not all(map(passes, schema.get("allOf", ()))):
        yield "must validate all the schemas (allOf)"
    if "anyOf" in schema and not any(map(passes, schema["anyOf"])):
        yield "must validate at least one schema (anyOf)"
    if "oneOf" in schema and sum(map(passes, schema["oneOf"])) != 1:
        yield "must validate one and only one schema (oneOf)"
    if "not" in schema and passes(schema["not"]):
        yield "must not validate the schema (not)"


def _broken_string_constraints(text: str, schema: Schema) -> Iterator[str]:
    if not has_format(text, schema.get("format", "")):
        yield f"must be of type {schema['format']}"
    with contextlib.suppress(ValueError):  # A seeded definition may have an invalid pattern.
        pattern = "pattern" in schema and compile_pattern(schema["pattern"])
        if pattern and not pattern.search(text):
            yield f"should match '{schema['pattern']}'"
