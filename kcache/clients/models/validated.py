"""The pydantic models of `kubernetes` 37.

pydantic's own ways to build them from JSON will not do: they turn the base64 text of a Secret
into bytes, and reject fields that are newer than the library.
"""

from __future__ import annotations

import datetime
from types import ModuleType
from typing import Any

from pydantic import BaseModel, TypeAdapter

from kcache.clients.models.complete import UnusualValueError
from kcache.clients.models.lazy import Construct, LazyClass, LazyModels

# What pydantic keeps in slots of each instance. These are its only private names in kcache: its
# public `model_construct`, which sets them too, is as slow as validating.
_SLOTS = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_set_dict, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__ for slot in ("__dict__", *_SLOTS)
)


class PydanticModels(LazyModels):
    """Lazy models for the generation whose classes derive from pydantic's."""

    def __init__(self, client: ModuleType) -> None:
        super().__init__(client)
        self.converters = {"datetime": TypeAdapter(datetime.datetime).validator.validate_python}

    def attribute(self, model: Any, name: str) -> str:
        if name in model.model_fields:
            return name
        # A field such as `_continue` is a property over one with a name that pydantic allows.
        key, fields = model.attribute_map[name], model.model_fields
        return str(next(each for each in fields if fields[each].serialization_alias == key))

    def constructor(self, model: Any) -> tuple[dict[str, str], Construct]:
        required = [name for name, field in model.model_fields.items() if field.is_required()]

        def construct(fields: dict[str, Any], options: dict[str, Any]) -> Any:
            for name in required:
                if fields[name] is None:
                    raise UnusualValueError
            instance = object.__new__(model)
            _set_dict(instance, self.complete(instance, fields))
            return instance

        return {name: self.attribute(model, name) for name in model.openapi_types}, construct

    def members(self, lazy: LazyClass) -> dict[str, Any]:
        to_stock = lazy.to_stock
        members: dict[str, Any] = {
            "__setattr__": lambda instance, name, value: setattr(to_stock(instance), name, value),
            "__delattr__": lambda instance, name: delattr(to_stock(instance), name),
        }
        for slot in _SLOTS:
            members[slot] = property(lambda each, slot=slot: getattr(to_stock(each), slot))  # type: ignore[misc]
        return members

    def complete(self, instance: Any, fields: dict[str, Any]) -> dict[str, Any]:
        # The stock client passes every field to pydantic, so all of them count as set.
        _set_fields_set(instance, set(fields))
        _set_extra(instance, None)
        _set_private(instance, None)
        return fields
