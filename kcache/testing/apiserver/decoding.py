"""Reads a document as the apiserver does: unknown fields go, defaults come, types are checked."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from decimal import ROUND_UP, Decimal
from typing import Any

from kcache.objects.documents import dig
from kcache.testing.apiserver.defaults import apply_defaults
from kcache.testing.apiserver.formats import has_format
from kcache.testing.apiserver.messages import Document, clone
from kcache.testing.apiserver.schemas import (
    ANYTHING,
    PRESERVE,
    Schema,
    child,
    join,
    model_schema,
)
from kcache.testing.apiserver.status import quote

PYTHON_TYPES: dict[str, Any] = {
    "object": dict,
    "array": list,
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
}
# Go omits a zero value unless its field is a pointer. Most numbers and booleans are pointers and
# few strings are; the models do not say which.
_OMITTED_ZEROS = frozenset(
    """unschedulable paused readOnly hostNetwork hostPID hostIPC stdin stdinOnce tty hostPort
    nodePort minReadySeconds initialDelaySeconds timeoutSeconds periodSeconds successThreshold
    failureThreshold globalDefault publishNotReadyAddresses count generation observedGeneration
    readyReplicas updatedReplicas availableReplicas unavailableReplicas fullyLabeledReplicas
    currentReplicas active succeeded failed deprecated preserveUnknownFields""".split()  # noqa: SIM905
)
_KEPT_EMPTY = ("storageClassName", "holderIdentity")
_MICROSECONDS = ("acquireTime", "renewTime", "eventTime", "lastObservedTime")
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)([KMGTPE]i|[numkMGTPE]?)")
_BINARY = {f"{letter}i": Decimal(1024) ** (n + 1) for n, letter in enumerate("KMGTPE")}
_DECIMAL = {unit: Decimal(1000) ** (n - 3) for n, unit in enumerate([*"num", "", *"kMGTPE"])}


class Undecodable(Exception):
    """A value has the wrong type for its field."""


def has_type(value: Any, name: str) -> bool:
    if isinstance(value, bool):
        return name == "boolean"
    return isinstance(value, PYTHON_TYPES.get(name, object))


class Decoder:
    """Decodes one document, noting the paths of the unknown fields that it drops."""

    def __init__(self, *, defaults: bool = True) -> None:
        self.unknown: list[str] = []
        self._defaults = defaults

    def built_in(self, value: Any, schema: Schema, path: str = "", old: Any = None) -> Any:
        """An unknown field that `old` has too is kept, as only seeding can have put it there."""
        kind = schema.get("type")
        if schema.get("format") == "schema":
            return self._schema(value, path)
        if kind is None or schema.get(PRESERVE):
            return value
        if schema.get("format") == "quantity":
            return _canonical_quantity(value, path)
        if value is None:
            value = PYTHON_TYPES[kind]() if kind != "number" else 0
        _expect(value, kind, path)
        if schema.get("format") == "byte" and not has_format(re.sub("[\r\n]", "", value), "byte"):
            raise Undecodable(f"illegal base64 data in {path}")
        if kind == "array":
            olds = dict(enumerate(old)) if isinstance(old, list) else {}
            return [
                self.built_in(item, schema["items"], f"{path}[{index}]", olds.get(index))
                for index, item in enumerate(value)
            ]
        if kind == "object":
            return self._built_in_object(value, schema, path, old)
        return _canonical_time(value, path) if schema.get("format") == "date-time" else value

    def custom(self, value: Any, schema: Schema, path: str = "") -> Any:
        """Types are left for validation to check."""
        if schema is ANYTHING:
            return value
        if schema is model_schema("V1ObjectMeta"):
            return self.built_in(value, schema, path)
        if isinstance(value, list):
            items = schema.get("items", ANYTHING)
            return [self.custom(each, items, f"{path}[{n}]") for n, each in enumerate(value)]
        if not isinstance(value, dict) or schema.get("type", "object") != "object":
            return value
        embedded = schema.get("x-kubernetes-embedded-resource")
        result = {}
        for key, each in value.items():
            envelope = embedded and key in ("apiVersion", "kind", "metadata")
            field = ANYTHING if envelope else child(schema, key)
            if field is None:
                self.unknown.append(join(path, key))
            elif each is not None or field is ANYTHING or field.get("nullable"):
                result[key] = self.custom(each, field, join(path, key))
        for key, field in schema.get("properties", {}).items():
            if self._defaults and key not in result and "default" in field:
                result[key] = self.custom(clone(field["default"]), field, join(path, key))
        return result

    def _schema(self, schema: Any, path: str) -> Schema:
        """An OpenAPI schema within a definition."""
        keywords, result = model_schema("V1JSONSchemaProps")["properties"], {}
        for key, value in _expect(schema, "object", path).items():
            here = join(path, key)
            if key not in keywords:
                self.unknown.append(here)
            elif value is None:
                continue
            elif key == "items" or (key == "additionalProperties" and value not in (True, False)):
                # The server drops unknown keywords within these two without a word.
                result[key] = Decoder(defaults=self._defaults)._schema(value, here)
            else:
                result[key] = self.built_in(value, keywords[key], here)
        return result

    def _built_in_object(self, value: Document, schema: Schema, path: str, old: Any) -> Document:
        if "properties" not in schema:
            field = schema["additionalProperties"]
            return {key: self.built_in(each, field, join(path, key)) for key, each in value.items()}
        result = {}
        for key, each in value.items():
            field = schema["properties"].get(key)
            if field is None and dig(old, key) is None:
                self.unknown.append(join(path, key))
            elif each is not None:
                each = self.built_in(each, field or ANYTHING, join(path, key), dig(old, key))
                if not (field and self._defaults and _is_omitted(schema, key, each)):
                    result[key] = each
        if self._defaults:
            apply_defaults(schema["title"], result)
            _fill_zero_values(result, schema, path)
        return result


def type_of(value: Any) -> str:
    return next((name for name in PYTHON_TYPES if has_type(value, name)), "null")


def _expect(value: Any, kind: str, path: str) -> Any:
    if not has_type(value, kind):
        raise Undecodable(
            f"json: cannot unmarshal {type_of(value)} into field {path} of type {kind}"
        )
    return value


def _is_omitted(schema: Schema, key: str, value: Any) -> bool:
    field = schema["properties"][key]
    if value or key in schema["required"] or "properties" in field or field.get(PRESERVE):
        return False
    return key in _OMITTED_ZEROS if isinstance(value, int) else key not in _KEPT_EMPTY


def _fill_zero_values(document: Document, schema: Schema, path: str) -> None:
    """Elsewhere than in a status, a missing string is an error that validation will report."""
    kinds = (
        ("integer", "boolean", "string") if path.startswith("status") else ("integer", "boolean")
    )
    for key in schema["required"]:
        field = schema["properties"][key]
        if field.get("type") in kinds and "format" not in field:
            document.setdefault(key, PYTHON_TYPES[field["type"]]())


def _canonical_time(text: str, path: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    precise = path.endswith(_MICROSECONDS)
    fraction = r"\.\d{6}" if precise else r"(\.\d+)?"
    if moment is None or not re.fullmatch(rf"[\d-]+T[\d:]{{8}}{fraction}(Z|[+-][\d:]{{5}})", text):
        layout = f"2006-01-02T15:04:05{'.000000' if precise else ''}Z07:00"
        raise Undecodable(f"parsing time {quote(text)} as {quote(layout)}: cannot parse {path}")
    utc = moment.astimezone(UTC).replace(tzinfo=None)
    return utc.isoformat(timespec="microseconds" if precise else "seconds") + "Z"


def amount_of(quantity: Any) -> Decimal:
    return _amount(_match_quantity(quantity, repr(quantity)))


def _match_quantity(value: Any, path: str) -> re.Match[str]:
    found = _QUANTITY.fullmatch(str(0 if value is None else value).strip())
    if found is None or len(found[0]) > 40:
        raise Undecodable(f"{path}: quantities must match the regular expression of a quantity")
    return found


def _amount(found: re.Match[str]) -> Decimal:
    return Decimal(found[1]) * (_BINARY | _DECIMAL)[found[2]]


def _canonical_quantity(value: Any, path: str) -> str:
    found = _match_quantity(value, path)
    if "e" in found[1].lower():
        return found[0]
    nanos = int((_amount(found) * 10**9).to_integral_value(ROUND_UP))
    whole = nanos % 10**9 == 0
    units = {"": Decimal(1)} | _BINARY if found[2] in _BINARY and whole else _DECIMAL
    sizes = {unit: int(size * 10**9) for unit, size in units.items()}
    unit = next(unit for unit in reversed(sizes) if nanos % sizes[unit] == 0)
    return f"{nanos // sizes[unit]}{unit}" if nanos else "0"
