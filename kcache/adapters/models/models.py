"""Stock models that decode each field when it is first read.

A stock model's property `spec` returns the instance attribute `_spec`. Each lazy class derives
from the stock one and supplies that attribute on demand, so properties, setters and their
validation stay the stock ones, and a field that has been read costs nothing more.
"""

from __future__ import annotations

import copy
import datetime
import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import dateutil.parser
import msgspec
from kubernetes_asyncio.client import Configuration, models

from kcache.objects.packing import Packed

Decode = Callable[[msgspec.Raw], Any]

_SOURCE = "_kcache_source"
_CONTAINER = re.compile(r"list\[(?P<item>.*)\]|dict[(\[]str, (?P<value>.*)[)\]]")

_decode = msgspec.json.decode
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_new = object.__new__


def unpack(model: type, packed: Packed, *, typed: bool = True, as_sent: bool = False) -> Any:
    """A private model of a stored object.

    Not `typed`: as a list item, which has no kind. `as_sent`: no transform has changed it.
    """
    instance: Any = _new(_lazy_class(model))
    instance._kcache_source = _Unopened(packed, as_sent)
    if not typed:
        instance._kind = instance._api_version = None
    return instance


class _Unopened:
    """A stored object that is decompressed only if more than its identity is wanted."""

    __slots__ = ("_parts", "as_sent", "packed")

    def __init__(self, packed: Packed, as_sent: bool) -> None:
        self.packed = packed
        self.as_sent = as_sent
        self._parts: dict[str, msgspec.Raw] | None = None

    def __call__(self) -> dict[str, msgspec.Raw]:
        if self._parts is None:
            self._parts = _split(self.packed.json())
        return self._parts

    def parts_of(self, key: str) -> dict[str, msgspec.Raw]:
        return _split(self()[key])


def decode_model(type_name: str, document: bytes | str) -> Any | None:
    """A lazy model of a reply; None if that type is no model or the reply no JSON object."""
    model = getattr(models, type_name, None)
    if not hasattr(model, "openapi_types"):
        return None
    try:
        source = _split(document)
    except msgspec.DecodeError:
        return None
    instance: Any = _new(_lazy_class(model))
    instance._kcache_source = source
    return instance


class _LazyField:
    """Found only while the instance lacks the attribute, which it then sets."""

    __slots__ = ("attribute", "decode", "key")

    def __init__(self, attribute: str, key: str, decode: Decode) -> None:
        self.attribute = attribute
        self.key = key
        self.decode = decode

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        state = instance.__dict__
        source = state[_SOURCE]
        if type(source) is not dict:
            source = source()
            if type(state[_SOURCE]) is not _Unopened:
                state[_SOURCE] = source
        raw = source.get(self.key)
        # setdefault, so that two threads that race here end up with the same value.
        return state.setdefault(self.attribute, None if raw is None else self.decode(raw))


class _LazySection(_LazyField):
    """`metadata`, `spec` or `status`, which start out with what the store holds decoded.

    Those are the fields that programs read most: names, labels, versions, nodes and phases.
    """

    __slots__ = ("model", "texts")

    def __init__(self, attribute: str, key: str, model: Any) -> None:
        super().__init__(attribute, key, _decoder(model.__name__))
        self.model = model
        self.texts = {
            model.attribute_map[name]: _attribute(model, name)
            for name, type_name in model.openapi_types.items()
            if type_name == "str"
        }

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        source = None if instance is None else instance._kcache_source
        if type(source) is not _Unopened or not source.as_sent:
            return super().__get__(instance, owner)
        # With nothing known, it may be absent altogether.
        if not (state := self._known(source.packed)):
            return super().__get__(instance, owner)
        state[_SOURCE] = functools.partial(source.parts_of, self.key)
        section: Any = _new(_lazy_class(self.model))
        section.__dict__ = state
        return instance.__dict__.setdefault(self.attribute, section)

    def _known(self, packed: Packed) -> dict[str, Any]:
        known: dict[str, Any] = {}
        if self.key == "metadata":
            known["_name"], known["_namespace"] = packed.name, packed.namespace or None
            known["_uid"], known["_resource_version"] = packed.uid or None, packed.version or None
            if packed.labels:  # The store cannot tell empty from absent.
                known["_labels"] = dict(packed.labels)
        for member, place in packed.layout.members.get(self.key, {}).items():
            if type(value := packed.values[place]) is str and member in self.texts:
                known[self.texts[member]] = value
        return known


class _Validation:
    """Stock setters read one flag from `local_vars_configuration`, which holds credentials too."""

    def __get__(self, instance: Any, owner: type | None = None) -> Configuration:
        default = getattr(Configuration, "_default", None)
        return _blank_configuration(default is None or default.client_side_validation)


@functools.cache
def _blank_configuration(validate: bool) -> Configuration:
    # The constructor resets these loggers' levels.
    levels = {log: log.level for log in map(logging.getLogger, ("client", "urllib3"))}
    configuration = Configuration()
    for log, level in levels.items():
        log.setLevel(level)
    configuration.client_side_validation = validate
    return configuration


def _to_dict(self: Any, serialize: bool = False) -> dict[str, Any]:
    """As the stock method, which spends most of its time inspecting signatures."""
    result = {}
    for name, key, attribute in self._kcache_fields:
        value = getattr(self, attribute)
        if value is not None and type(value) is not str:
            if isinstance(value, list):
                value = [_plain(each, serialize) for each in value]
            elif isinstance(value, dict):
                value = {entry: _plain(each, serialize) for entry, each in value.items()}
            else:
                value = _plain(value, serialize)
        result[key if serialize else name] = value
    return result


def _plain(value: Any, serialize: bool) -> Any:
    if hasattr(value, "openapi_types"):
        return value.to_dict(serialize)
    return value.to_dict() if hasattr(value, "to_dict") else value


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    twin = memo[id(self)] = _new(type(self))
    for attribute, value in self.__dict__.items():
        # The source is never edited, so what has not been read need not be copied.
        twin.__dict__[attribute] = value if attribute == _SOURCE else copy.deepcopy(value, memo)
    return twin


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickles and shallow copies are stock models, so a pickle loads where kcache is absent."""
    state = {attribute: getattr(self, attribute) for _, _, attribute in self._kcache_fields}
    state |= {"discriminator": None, "local_vars_configuration": self.local_vars_configuration}
    state |= self.__dict__
    state.pop(_SOURCE, None)
    return _new, (type(self).__bases__[0],), state


@functools.cache
def _lazy_class(model: Any) -> type:
    fields = []
    members: dict[str, Any] = {}
    for name, type_name in model.openapi_types.items():
        attribute, key = _attribute(model, name), model.attribute_map[name]
        if _is_section(key, type_name):
            members[attribute] = _LazySection(attribute, key, getattr(models, type_name))
        else:
            members[attribute] = _LazyField(attribute, key, _decoder(type_name))
        fields.append((name, key, attribute))
    members |= {
        "_kcache_fields": tuple(fields),
        "discriminator": None,
        "local_vars_configuration": _Validation(),
        "to_dict": _to_dict,
        "__deepcopy__": _deepcopy,
        "__reduce_ex__": _reduce,
        "__doc__": model.__doc__,
    }
    return type(model.__name__, (model,), members)


def _attribute(model: type, name: str) -> str:
    # `_continue` is stored as `__continue`, which Python mangles.
    return f"_{model.__name__}_{name}" if name.startswith("_") else f"_{name}"


def _is_section(key: str, type_name: str) -> bool:
    if key == "metadata":
        return type_name == "V1ObjectMeta"
    return key in ("spec", "status") and hasattr(models, type_name)


@functools.cache
def _decoder(type_name: str) -> Decode:
    """Decodes JSON as the stock client would for this type, but passes what that rejects."""
    if container := _CONTAINER.fullmatch(type_name):
        if container["item"]:
            return functools.partial(_decode_list, _decoder(container["item"]))
        return functools.partial(_decode_mapping, _decoder(container["value"]))
    if type_name in _PRIMITIVES:
        return functools.partial(_decode_primitive, _PRIMITIVES[type_name])
    if type_name == "datetime":
        return _decode_time
    if hasattr(models, type_name):
        return _ModelDecoder(getattr(models, type_name)).decode
    return _decode


_PRIMITIVES = {"str": str, "int": int, "float": float, "bool": bool}


class _ModelDecoder:
    def __init__(self, model: type) -> None:
        self._model = model

    # Made on first use, since some models contain themselves.
    @functools.cached_property
    def _class(self) -> type:
        return _lazy_class(self._model)

    def decode(self, raw: msgspec.Raw) -> Any:
        try:
            source = _split(raw)
        except msgspec.ValidationError:
            if _decode(raw) is None:
                return None
            source = {}
        instance: Any = _new(self._class)
        instance._kcache_source = source
        return instance


def _decode_list(decode: Decode, raw: msgspec.Raw) -> Any:
    try:
        items = _split_list(raw)
    except msgspec.ValidationError:
        return _decode(raw)
    # Copied, or keeping one pod of a list would keep the text of them all.
    return [decode(item.copy()) for item in items]


def _decode_mapping(decode: Decode, raw: msgspec.Raw) -> Any:
    try:
        return {key: decode(value) for key, value in _split(raw).items()}
    except msgspec.ValidationError:
        return _decode(raw)


def _decode_primitive(kind: type, raw: msgspec.Raw) -> Any:
    value = _decode(raw)
    if type(value) is kind or value is None:
        return value
    try:
        return kind(value)
    except (TypeError, ValueError):
        return value


def _decode_time(raw: msgspec.Raw) -> Any:
    value = _decode(raw)
    if isinstance(value, str):
        for parse in (datetime.datetime.fromisoformat, dateutil.parser.parse):
            try:
                return parse(value)
            except (ValueError, OverflowError):
                continue
    return value
