"""Builds a whole reply out of the library's own classes, so that nothing shows who decoded it.

msgspec checks the JSON against a Struct that mirrors each model. Only the fields that hold further
models or times then need any work in Python.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from kcache.clients.models.lazy import CONTAINER, LazyModels

Build = Callable[[Any, dict[str, Any]], Any]
"""Takes a decoded value that is not null, and the further options of each model's constructor."""

_PLAIN = {"str": str, "int": int, "bool": bool}
_NOT_NULL = dict[str, Any] | list[Any] | str | int | float | bool


class UnusualValueError(Exception):
    """A value is not what its model declares. The stock code then converts or rejects it."""


class _Shape(NamedTuple):
    """How to get the values of one declared type."""

    decoded_as: Any
    build: Build | None = None
    """None if the decoded value is the result."""


class CompleteModels:
    """Works each type out once, where the stock code parses type names at every value."""

    def __init__(self, models: LazyModels) -> None:
        self._models = models
        self._shapes: dict[str, _Shape] = {}

    def decode(self, type_name: str, text: str | bytes, options: dict[str, Any]) -> Any | None:
        """A model of a reply, such as a "V1PodList"; None to leave it to the library."""
        if self._models.model_named(type_name) is None:
            return None
        try:
            return self._parse(type_name, text, options)
        except (UnusualValueError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None

    def _parse(self, type_name: str, text: Any, options: dict[str, Any]) -> Any:
        decoded_as, build = self._shape(type_name, ())
        assert build is not None
        return build(msgspec.json.decode(text, type=decoded_as), options)

    def _shape(self, type_name: str, within: tuple[str, ...]) -> _Shape:
        if type_name in within:  # A Struct cannot contain itself, so that part is parsed later.
            return _Shape(
                _NOT_NULL,
                lambda value, options: self._parse(type_name, msgspec.json.encode(value), options),
            )
        if type_name not in self._shapes:
            self._shapes[type_name] = self._make_shape(type_name, within)
        return self._shapes[type_name]

    def _make_shape(self, type_name: str, within: tuple[str, ...]) -> _Shape:
        if container := CONTAINER.fullmatch(type_name):
            inner, build = self._shape(container["item"] or container["value"], within)
            if container["item"]:
                return _Shape(list[inner], build and functools.partial(_list, build))  # type: ignore[valid-type]
            return _Shape(dict[str, inner], build and functools.partial(_mapping, build))  # type: ignore[valid-type]
        if (model := self._models.model_named(type_name)) is not None:
            return self._shape_of_model(model, (*within, type_name))
        if type_name in _PLAIN:
            return _Shape(_PLAIN[type_name])
        convert = self._models.converters.get(type_name)
        return _Shape(_NOT_NULL, convert and functools.partial(_converted, convert))

    def _shape_of_model(self, model: Any, within: tuple[str, ...]) -> _Shape:
        arguments, construct = self._models.constructor(model)
        shapes = {name: self._shape(model.openapi_types[name], within) for name in arguments}
        fields = [
            (arguments[name], shape.decoded_as | None, None) for name, shape in shapes.items()
        ]
        keys = {argument: model.attribute_map[name] for name, argument in arguments.items()}
        nested = [(arguments[name], shape.build) for name, shape in shapes.items() if shape.build]

        def build(decoded: Any, options: dict[str, Any]) -> Any:
            values = asdict(decoded)
            for argument, build_value in nested:
                if (value := values[argument]) is not None:
                    values[argument] = build_value(value, options)
            return construct(values, options)

        return _Shape(msgspec.defstruct(model.__name__, fields, rename=keys, gc=False), build)


def _list(build: Build, items: list[Any], options: dict[str, Any]) -> list[Any]:
    return [build(item, options) for item in items]


def _mapping(build: Build, members: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {key: build(value, options) for key, value in members.items()}


def _converted(convert: Callable[[Any], Any], value: Any, options: dict[str, Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        raise UnusualValueError from None
