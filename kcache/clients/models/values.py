"""Decoders of one field's JSON. They pass on what a stock model would reject."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import msgspec

Decode = Callable[[msgspec.Raw], Any]
Members = dict[str, msgspec.Raw]

split_object = msgspec.json.Decoder(Members).decode
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode


def decode_any(raw: msgspec.Raw) -> Any:
    try:
        return _decode(raw)
    except msgspec.DecodeError:  # The stock clients' parser takes more, such as lone surrogates.
        return json.loads(bytes(raw))


def decode_list(decode: Decode, raw: msgspec.Raw) -> Any:
    try:
        items = _split_list(raw)
    except msgspec.DecodeError:
        return decode_any(raw)
    # Copied, or keeping one pod of a list would keep the text of them all.
    return [decode(item.copy()) for item in items]


def decode_mapping(decode: Decode, raw: msgspec.Raw) -> Any:
    try:
        members = split_object(raw)
    except msgspec.DecodeError:
        return decode_any(raw)
    return {key: decode(value) for key, value in members.items()}


def decode_converted(convert: Callable[[Any], Any], raw: msgspec.Raw) -> Any:
    value = decode_any(raw)
    if type(value) is convert or value is None:
        return value
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        return value
