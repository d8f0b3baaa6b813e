"""Reads DeleteOptions, the one protobuf message without which `kubectl drain` cannot delete."""

from __future__ import annotations

import io

from kcache.testing.apiserver.messages import Document
from kcache.testing.apiserver.status import StatusError

PROTOBUF = "application/vnd.kubernetes.protobuf"
_VARINT, _LENGTH_DELIMITED = 0, 2


def decode_delete_options(data: bytes) -> Document:
    try:
        # After the magic bytes comes an envelope, whose second field is the message.
        fields = _fields(_fields(data.removeprefix(b"k8s\0"))[2])
        texts = {4: "propagationPolicy", 5: "dryRun"}
        options: Document = {name: fields[n].decode() for n, name in texts.items() if n in fields}
        if 1 in fields:
            options["gracePeriodSeconds"] = int.from_bytes(fields[1], signed=True)
        if 2 in fields:
            names, given = {1: "uid", 2: "resourceVersion"}, _fields(fields[2])
            options["preconditions"] = {names[n]: text.decode() for n, text in given.items()}
    except (LookupError, ValueError, OverflowError):
        raise StatusError(400, "the body is not DeleteOptions in protobuf") from None
    if 3 in fields:
        options["orphanDependents"] = any(fields[3])
    if 5 in fields:
        options["dryRun"] = [options["dryRun"]]
    return options


def _fields(data: bytes) -> dict[int, bytes]:
    """By field number. An integer is given as its 8 bytes."""
    stream, fields = io.BytesIO(data), {}
    while stream.tell() < len(data):
        number, kind = divmod(_varint(stream), 8)
        if kind not in (_VARINT, _LENGTH_DELIMITED):
            raise ValueError(kind)
        value = _varint(stream)
        fields[number] = value.to_bytes(8) if kind == _VARINT else stream.read(value)
    return fields


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("too long")
