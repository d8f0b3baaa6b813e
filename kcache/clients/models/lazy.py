"""Subclasses of the stock models that decode each field when it is first read.

A stock model keeps its fields in its `__dict__`. A lazy one starts with only the JSON there, and
its class has a descriptor for each field, which Python consults only while the field is missing.
So a field that has been read costs nothing more. Whatever needs all fields at once, such as
`vars()`, a pickle or pydantic's serializer, first turns the object into a stock one.
"""

from __future__ import annotations

import copy
import functools
import os
import re
import threading
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from kcache.clients.models import values
from kcache.clients.models.values import Decode, Members, split_object
from kcache.objects.packing import Packed
from kcache.objects.resources import api_class_name, model_names

# The entry of `__dict__` that holds the JSON: its members, or a function that returns them.
_SOURCE = "_kcache_source"
_SECTIONS = ("metadata", "spec", "status")
CONTAINER = re.compile(r"[Ll]ist\[(?P<item>.*)\]|[Dd]ict[(\[]str, (?P<value>.*)[)\]]")

_new = object.__new__
_set_class = vars(object)["__class__"].__set__

_turning_stock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_turning_stock.acquire,
        after_in_parent=_turning_stock.release,
        after_in_child=_turning_stock.release,
    )


Construct = Callable[[dict[str, Any], dict[str, Any]], Any]
"""Takes every field, even if it is None, and any further options of the model's constructor."""


class Field(NamedTuple):
    """One field of a model."""

    name: str
    """As programs spell it."""
    key: str
    """In JSON."""
    attribute: str
    """In the instance's `__dict__`."""
    type_name: str


class LazyModels(ABC):
    """The `ModelCodec` of one library. A subclass knows one generation of generated models."""

    converters: Mapping[str, Callable[[Any], Any]]
    """What the stock client does to a JSON value, by the name of the field's type."""

    def __init__(self, client: ModuleType) -> None:
        self.client = client
        # Newer libraries import a class when it is first asked for, which for an API is slow.
        self._names = frozenset(dir(client))
        self._lazy = functools.cache(functools.partial(LazyClass, self))
        self.model_named = functools.lru_cache(maxsize=4096)(self._find_model)

    @abstractmethod
    def attribute(self, model: Any, name: str) -> str:
        """Where in its `__dict__` a stock model keeps a field."""

    @abstractmethod
    def members(self, lazy: LazyClass) -> dict[str, Any]:
        """What a lazy class needs in this generation, besides its fields."""

    @abstractmethod
    def complete(self, instance: Any, fields: dict[str, Any]) -> dict[str, Any]:
        """Set up what a stock instance has besides its fields, and return its `__dict__`."""

    @abstractmethod
    def constructor(self, model: Any) -> tuple[dict[str, str], Construct]:
        """How to make a stock instance: the name under which to give each field, and a function."""

    def model_for(self, group: str, version: str, kind: str) -> type | None:
        if api_class_name(group, version) not in self._names:
            return None
        return next(filter(None, map(self.model_named, model_names(group, version, kind))), None)

    def unpack(self, model: type, packed: Packed, *, as_sent: bool) -> Any:
        return self._lazy(model).instance({_SOURCE: _Stored(packed, as_sent)})

    def decode(self, type_name: str, document: str | bytes) -> Any | None:
        """A model of a reply, such as a "V1PodList"; None to leave it to the library."""
        if (model := self.model_named(type_name)) is None:
            return None
        try:
            members = split_object(document)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
        return self._lazy(model).instance({_SOURCE: members})

    def lazy_class(self, type_name: str) -> LazyClass | None:
        model = self.model_named(type_name)
        return None if model is None else self._lazy(model)

    def decoder(self, type_name: str) -> Decode:
        """Decodes JSON as the stock client would for this type."""
        if container := CONTAINER.fullmatch(type_name):
            if container["item"]:
                return functools.partial(values.decode_list, self.decoder(container["item"]))
            return functools.partial(values.decode_mapping, self.decoder(container["value"]))
        if type_name in self.converters:
            return functools.partial(values.decode_converted, self.converters[type_name])
        lazy = self.lazy_class(type_name)
        return values.decode_any if lazy is None else lazy.decode

    def _find_model(self, name: str) -> type | None:
        model = getattr(self.client.models, name, None)
        return model if hasattr(model, "openapi_types") else None


class LazyClass:
    """Makes the lazy instances of one stock model, and turns them into stock ones."""

    def __init__(self, models: LazyModels, model: Any) -> None:
        self.model = model
        self.fields = [
            Field(name, model.attribute_map[name], models.attribute(model, name), type_name)
            for name, type_name in model.openapi_types.items()
        ]
        self.texts = {each.key: each.attribute for each in self.fields if each.type_name == "str"}
        self.attributes = {each.key: each.attribute for each in self.fields}
        self._models = models
        # The lazy class hides `__dict__`, so the real one is reached by the stock descriptor.
        real = next(vars(base)["__dict__"] for base in model.__mro__ if "__dict__" in vars(base))
        self.state_of, self._set_state = real.__get__, real.__set__
        self._descriptors = {
            each.key: (_Section if each.key in _SECTIONS else _Field)(each, models, self.state_of)
            for each in self.fields
        }
        self._class = self._derive()

    def instance(self, state: dict[str, Any]) -> Any:
        instance: Any = _new(self._class)
        self._set_state(instance, state)
        return instance

    def decode(self, raw: msgspec.Raw) -> Any:
        try:
            members = split_object(raw)
        except msgspec.ValidationError:
            if values.decode_any(raw) is None:
                return None
            members = {}
        return self.instance({_SOURCE: members})

    def read_all(self, instance: Any) -> dict[str, Any]:
        """Decode the remaining fields. Returns the instance's state, which may lack absent ones."""
        state: dict[str, Any] = self.state_of(instance)
        for key, raw in (_members(state) or {}).items():
            if (field := self._descriptors.get(key)) and field.attribute not in state:
                state.setdefault(field.attribute, field.decode(raw))
        return state

    def to_stock(self, instance: Any) -> Any:
        """Decode the remaining fields, and make it an instance of the stock class itself."""
        with _turning_stock:
            if type(instance) is not self.model:
                read = self.read_all(instance)
                fields = {name: read.get(name) for name in self.attributes.values()}
                state = self._models.complete(instance, fields) | read
                del state[_SOURCE]
                self._set_state(instance, state)
                _set_class(instance, self.model)
        return instance

    def _derive(self) -> type:
        model, to_stock = self.model, self.to_stock

        def initialize(instance: Any, *args: Any, **kwargs: Any) -> None:
            _set_class(instance, model)  # `type(pod)(...)` makes a stock model.
            model.__init__(instance, *args, **kwargs)

        members: dict[str, Any] = {
            "__doc__": model.__doc__,
            "__module__": model.__module__,
            "__init__": initialize,
            "__class__": property(lambda _: model),
            "__dict__": property(lambda instance: vars(to_stock(instance))),
            # A pickle names the stock class, so it loads where kcache is absent.
            "__reduce_ex__": lambda instance, protocol: to_stock(instance).__reduce_ex__(protocol),
            "__copy__": lambda instance: copy.copy(to_stock(instance)),
            "__deepcopy__": lambda instance, memo=None: self._deepcopy(instance, memo),
        }
        members |= {each.attribute: each for each in self._descriptors.values()}
        members |= self._models.members(self)
        # Not through pydantic's metaclass, which would spend milliseconds on a second schema.
        maker: Any = ABCMeta if isinstance(model, ABCMeta) else type
        derived: type = maker.__new__(type(model), model.__name__, (model,), members)
        return derived

    def _deepcopy(self, instance: Any, memo: dict[int, Any] | None) -> Any:
        state, memo = self.state_of(instance).copy(), {} if memo is None else memo
        # The source is never edited, so what has not been read need not be copied.
        twin_state = {_SOURCE: state.pop(_SOURCE, {})}
        twin = memo[id(instance)] = self.instance(twin_state)
        for attribute, value in state.items():
            twin_state[attribute] = copy.deepcopy(value, memo)
        return twin


class _Stored:
    """A stored object, which is decompressed only if the fields kept beside it do not suffice."""

    __slots__ = ("_members", "as_sent", "packed")

    def __init__(self, packed: Packed, as_sent: bool) -> None:
        self.packed = packed
        self.as_sent = as_sent
        self._members: Members | None = None

    def __call__(self) -> Members:
        if self._members is None:
            self._members = split_object(self.packed.json())
        return self._members

    def members_of(self, key: str) -> Members:
        return split_object(self()[key])


def _members(state: dict[str, Any]) -> Members | None:
    """An instance's JSON. None if another thread has just made it a stock model."""
    source = state.get(_SOURCE)
    if type(source) is _Stored:
        return source()
    if callable(source):
        source = state[_SOURCE] = source()
    return source


class _Field:
    """The descriptor that decodes one field, and stores it in the instance."""

    def __init__(
        self, field: Field, models: LazyModels, state_of: Callable[[Any], dict[str, Any]]
    ) -> None:
        _, self._key, self.attribute, self._type_name = field
        self._models = models
        self._state_of = state_of

    # Made on first use, since some models contain themselves.
    @functools.cached_property
    def decode(self) -> Decode:
        return self._models.decoder(self._type_name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        state = self._state_of(instance)
        if (members := _members(state)) is None:
            return state[self.attribute]
        raw = members.get(self._key)
        # setdefault, so that two threads that race here end up with the same value.
        return state.setdefault(self.attribute, None if raw is None else self.decode(raw))


class _Section(_Field):
    """`metadata`, `spec` or `status`, which start out with what the store holds decoded.

    Those are the fields that programs read most: names, labels, versions, nodes and phases.
    """

    @functools.cached_property
    def _lazy(self) -> LazyClass | None:
        return self._models.lazy_class(self._type_name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None:
            state = self._state_of(instance)
            source, lazy = state.get(_SOURCE), self._lazy
            # With nothing known, the section may be absent altogether.
            if (
                type(source) is _Stored
                and source.as_sent
                and lazy is not None
                and (known := self._known(source.packed, lazy))
            ):
                known[_SOURCE] = functools.partial(source.members_of, self._key)
                return state.setdefault(self.attribute, lazy.instance(known))
        return super().__get__(instance, owner)

    def _known(self, packed: Packed, lazy: LazyClass) -> dict[str, Any]:
        known: dict[str, Any] = {}
        texts = lazy.texts
        if self._type_name == "V1ObjectMeta":
            known[texts["name"]] = packed.name
            known[texts["namespace"]] = packed.namespace or None
            known[texts["uid"]] = packed.uid or None
            known[texts["resourceVersion"]] = packed.version or None
            if packed.labels:  # The store cannot tell empty from absent.
                known[lazy.attributes["labels"]] = dict(packed.labels)
        if places := packed.layout.members.get(self._key):
            for member, place in places.items():
                if type(value := packed.values[place]) is str and member in texts:
                    known[texts[member]] = value
        return known
