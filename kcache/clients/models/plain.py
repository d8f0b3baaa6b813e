"""The models of kubernetes-asyncio, and of `kubernetes` up to 36.

Their property `spec` returns the instance attribute `_spec`. Only that attribute is lazy, so
properties, setters and their validation stay the stock ones.
"""

from __future__ import annotations

import datetime
import functools
import inspect
import logging
from types import ModuleType
from typing import Any

import dateutil.parser

from kcache.clients.models.lazy import Construct, LazyClass, LazyModels


class PlainModels(LazyModels):
    """Lazy models for the generation whose classes are plain Python."""

    def __init__(self, client: ModuleType) -> None:
        super().__init__(client)
        self.converters = {"str": str, "int": int, "float": float, "bool": bool, "datetime": _time}
        self._takes_serialize = "serialize" in inspect.signature(client.V1Pod.to_dict).parameters

    def attribute(self, model: Any, name: str) -> str:
        # `_continue` is stored as `__continue`, which Python mangles.
        return f"_{model.__name__}_{name}" if name.startswith("_") else f"_{name}"

    def constructor(self, model: Any) -> tuple[dict[str, str], Construct]:
        arguments = {name: name for name in model.openapi_types}
        return arguments, lambda fields, options: model(**fields, **options)

    def members(self, lazy: LazyClass) -> dict[str, Any]:
        fields = lazy.fields

        def plain(value: Any, serialize: bool) -> Any:
            if hasattr(value, "openapi_types"):
                return value.to_dict(serialize)
            return value.to_dict() if hasattr(value, "to_dict") else value

        def to_dict(self: Any, serialize: bool = False) -> dict[str, Any]:
            """As the stock method, which spends most of its time inspecting signatures."""
            result, state = {}, lazy.read_all(self)
            for name, key, attribute, _ in fields:
                value = state.get(attribute)
                if value is not None and type(value) is not str:
                    if isinstance(value, list):
                        value = [plain(each, serialize) for each in value]
                    elif isinstance(value, dict):
                        value = {entry: plain(each, serialize) for entry, each in value.items()}
                    else:
                        value = plain(value, serialize)
                result[key if serialize else name] = value
            return result

        members = {"discriminator": None, "local_vars_configuration": _Validation(self.client)}
        return members | {"to_dict": to_dict} if self._takes_serialize else members

    def complete(self, instance: Any, fields: dict[str, Any]) -> dict[str, Any]:
        configuration = instance.local_vars_configuration
        return {"local_vars_configuration": configuration, **fields, "discriminator": None}


class _Validation:
    """Stock setters read one flag from `local_vars_configuration`, which holds credentials too."""

    def __init__(self, client: ModuleType) -> None:
        self._class = client.Configuration

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        default = getattr(self._class, "_default", None)
        return _blank_configuration(self._class, default is None or default.client_side_validation)


@functools.cache
def _blank_configuration(kind: type, validate: bool) -> Any:
    # The constructor resets these loggers' levels.
    levels = {log: log.level for log in map(logging.getLogger, ("client", "urllib3"))}
    configuration = kind()
    for log, level in levels.items():
        log.setLevel(level)
    configuration.client_side_validation = validate
    return configuration


def _time(text: str) -> datetime.datetime:
    if isinstance(text, str) and text.endswith("Z"):  # As the server writes it.
        return datetime.datetime.fromisoformat(text).replace(tzinfo=_stock_utc())
    return dateutil.parser.parse(text)


@functools.cache
def _stock_utc() -> datetime.tzinfo | None:
    """dateutil, which is many times slower, picks a class for UTC by the machine's time zone."""
    return dateutil.parser.parse("2000-01-01T00:00:00Z").tzinfo
