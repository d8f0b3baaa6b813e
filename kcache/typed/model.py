"""The base of a custom resource's parts, and how they are written to the server."""

from __future__ import annotations

import datetime
from typing import Any

import pydantic
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, PydanticUndefined

from kcache.typed.annotations import as_the_server_checks

FOR_THE_SERVER: dict[str, Any] = {
    "mode": "json",
    "by_alias": True,
    "round_trip": True,
    "context": object(),
}
"""The options of a dump that is to be sent. The context tells it from the program's own dumps."""


class Model(pydantic.BaseModel):
    """A part of a custom resource, such as its spec: snake_case here, and camelCase on the wire.

    It validates as the apiserver does, so `"1"` is no int. It keeps the fields that it does not
    know, and writes them back. Its fields may be models of a client library, such as V1PodSpec.
    """

    model_config = pydantic.ConfigDict(
        # A trailing underscore lets a field be named after a keyword, as `from_` is.
        alias_generator=lambda name: to_camel(name.rstrip("_")),
        validate_by_name=True,
        serialize_by_alias=True,
        validate_assignment=True,
        extra="allow",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,  # So that the resource refuses them, with the field's path.
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    def to_dict(self) -> dict[str, Any]:
        """As it is sent to the server.

        Defaults that nobody set are left to the server, so that an apply does not claim them.
        """
        return self.model_dump(**FOR_THE_SERVER)

    # It has no return type, which would replace the class's JSON schema.
    @pydantic.model_serializer(mode="wrap")
    def _leave_out_defaults(  # type: ignore[no-untyped-def]
        self, dump: pydantic.SerializerFunctionWrapHandler, info: pydantic.SerializationInfo
    ):
        document = dump(self)
        if info.context is FOR_THE_SERVER["context"]:
            for name, field in type(self).model_fields.items():
                value = getattr(self, name)
                # An unset field is compared too, since its default may have been edited in place.
                is_unset = value is None or name not in self.model_fields_set
                if is_unset and value == constant_default(field):
                    document.pop(field.serialization_alias or name, None)
        return document

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[pydantic.BaseModel], handler: pydantic.GetCoreSchemaHandler, /
    ) -> CoreSchema:
        # The annotations are put back, so that `model_fields` shows what the program wrote.
        declared = [(field, field.annotation) for field in cls.model_fields.values()]
        try:
            for field, annotation in declared:
                field.annotation = as_the_server_checks(annotation)
            return handler(source)
        finally:
            for field, annotation in declared:
                field.annotation = annotation


def constant_default(field: FieldInfo) -> Any:
    """The default that the server can fill in, or PydanticUndefined if there is none."""
    if field.default_factory is None:
        return field.default
    if field.default_factory_takes_validated_data:
        return PydanticUndefined
    first, second = (field.get_default(call_default_factory=True) for _ in range(2))
    # Two readings of a clock may well be equal.
    return first if first == second and not isinstance(first, datetime.date) else PydanticUndefined
