"""Builds a whole reply out of the library's own classes, so that nothing shows who decoded it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import msgspec

from kcache.clients.models.lazy import CONTAINER, LazyModels

Build = Callable[[Any, dict[str, Any]], Any]
"""Takes a JSON value that is not null, and the further options of each model's constructor."""

_PLAIN = {"str": str, "int": int, "bool": bool}


class UnusualValueError(Exception):
    """A value is not what its model declares. The stock code then converts or rejects it."""


class CompleteModels:
    """Has a function for each type, where the stock code parses type names at every value."""

    def __init__(self, models: LazyModels) -> None:
        self._models = models
        self._builder = functools.lru_cache(maxsize=4096)(self._make_builder)

    def decode(self, type_name: str, text: str | bytes, options: dict[str, Any]) -> Any | None:
        """A model of a reply, such as a "V1PodList"; None to leave it to the library."""
        if self._models.model_named(type_name) is None:
            return None
        try:
            return self._builder(type_name)(msgspec.json.decode(text), options)
        except (UnusualValueError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None

    def _make_builder(self, type_name: str) -> Build:
        if container := CONTAINER.fullmatch(type_name):
            inner = self._builder(container["item"] or container["value"])
            return functools.partial(_list if container["item"] else _mapping, inner)
        if (model := self._models.model_named(type_name)) is not None:
            return _Model(model, self._models, self._builder)
        if type_name in _PLAIN:
            return functools.partial(_exactly, _PLAIN[type_name])
        if (convert := self._models.converters.get(type_name)) is not None:
            return functools.partial(_converted, convert)
        return lambda value, options: value


class _Model:
    """Builds the instances of one class."""

    def __init__(self, model: Any, models: LazyModels, builder: Callable[[str], Build]) -> None:
        self._model = model
        self._builder = builder
        self._argument, self._construct = models.constructor(model)

    # Made on first use, since some models contain themselves.
    @functools.cached_property
    def _fields(self) -> dict[str, tuple[str, type | None, Build]]:
        keys = self._model.attribute_map
        return {
            keys[name]: (self._argument(name), _PLAIN.get(type_name), self._builder(type_name))
            for name, type_name in self._model.openapi_types.items()
        }

    def __call__(self, document: Any, options: dict[str, Any]) -> Any:
        if type(document) is not dict or not (known := self._fields):
            raise UnusualValueError
        fields = {}
        for key, value in document.items():
            if value is not None and key in known:
                name, plain, build = known[key]
                fields[name] = value if type(value) is plain else build(value, options)
        return self._construct(fields, options)


def _list(build: Build, items: Any, options: dict[str, Any]) -> list[Any]:
    if type(items) is not list or None in items:
        raise UnusualValueError
    return [build(item, options) for item in items]


def _mapping(build: Build, members: Any, options: dict[str, Any]) -> dict[str, Any]:
    if type(members) is not dict or None in members.values():
        raise UnusualValueError
    return {key: build(value, options) for key, value in members.items()}


def _exactly(kind: type, value: Any, options: dict[str, Any]) -> Any:
    if type(value) is not kind:
        raise UnusualValueError
    return value


def _converted(convert: Callable[[Any], Any], value: Any, options: dict[str, Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        raise UnusualValueError from None
