"""Compresses objects against samples of their own kind, which they mostly repeat."""

from __future__ import annotations

from collections import deque

import zstandard

# Higher levels gain a few percent for up to twice the time.
_LEVEL = 1
# Of one object. Large ones are mostly payload that no other repeats.
_SAMPLE_BYTES = 16 * 1024
_DICTIONARY_BYTES = 64 * 1024
# A new dictionary is made each time the count of objects has grown this many times. An odd first
# object then harms only a few others, and a billion events make 16 dictionaries of 160 kB.
_GROWTH = 4
_SAMPLES_PER_DICTIONARY = 6
_IDLE_DECOMPRESSORS = 4


class Dictionary:
    """Lives as long as the objects that were compressed against it."""

    def __init__(self, content: zstandard.ZstdCompressionDict) -> None:
        self._content = content
        # Each thread needs its own, as zstd works without the GIL. A lock around a single one
        # could be held at a fork, and the child's models would then hang.
        self._idle = deque[zstandard.ZstdDecompressor](maxlen=_IDLE_DECOMPRESSORS)

    def decompress(self, data: bytes) -> bytes:
        try:
            decompressor = self._idle.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor(dict_data=self._content)
        document = decompressor.decompress(data)
        self._idle.append(decompressor)
        return document


class Compressor:
    """Compresses a series of similar objects, and learns from them as it goes."""

    def __init__(self) -> None:
        self._count = 0
        self._samples = b""
        self._renew_at = self._sample_every = 1

    def compress(self, document: bytes) -> tuple[bytes, Dictionary]:
        self._count += 1
        if self._count % self._sample_every == 0:
            self._samples = (self._samples + document[:_SAMPLE_BYTES])[-_DICTIONARY_BYTES:]
        if self._count == self._renew_at:
            self._renew()
        # Copied, because the result keeps its worst-case allocation.
        return bytes(memoryview(self._compressor.compress(document))), self._dictionary

    def _renew(self) -> None:
        self._renew_at *= _GROWTH
        self._sample_every = max(1, (self._renew_at - self._count) // _SAMPLES_PER_DICTIONARY)
        content = zstandard.ZstdCompressionDict(self._samples, zstandard.DICT_TYPE_RAWCONTENT)
        self._compressor = zstandard.ZstdCompressor(_LEVEL, content, write_dict_id=False)
        self._dictionary = Dictionary(content)
