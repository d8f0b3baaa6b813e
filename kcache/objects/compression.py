"""Compresses objects against samples of their own kind, which they mostly repeat."""

from __future__ import annotations

import threading

import zstandard

_LEVEL = 1
# Of one object. Large ones are mostly payload that no other repeats.
_SAMPLE_BYTES = 32 * 1024
# Each costs about 300 kB with its zstd contexts, whatever the number of objects.
_MOST_DICTIONARIES = 12
# A sample is worth its memory once this much could have been saved by having one.
_WASTE_BYTES = 128 * 1024
# An object that shrinks this many times has found its like.
_GOOD_RATIO = 8


class Dictionary:
    """One sample, and the means to compress against it."""

    def __init__(self, sample: bytes) -> None:
        data = zstandard.ZstdCompressionDict(sample, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
        self._compressor = zstandard.ZstdCompressor(_LEVEL, dict_data=data, write_dict_id=False)
        self._decompressor = zstandard.ZstdDecompressor(dict_data=data)
        # Users hand lazy models to threads, and zstd works on its context without the GIL.
        self._decompressing = threading.Lock()

    def compress(self, document: bytes) -> bytes:
        # Copied, because the result keeps its worst-case allocation.
        return bytes(memoryview(self._compressor.compress(document)))

    def decompress(self, data: bytes) -> bytes:
        with self._decompressing:
            return self._decompressor.decompress(data)


class Compressor:
    """Starts from the first object it sees, and adds samples as other shapes turn up."""

    def __init__(self) -> None:
        self._dictionaries: list[Dictionary] = []
        self._waste = 0

    def compress(self, document: bytes) -> tuple[bytes, Dictionary]:
        if not self._dictionaries:
            self._dictionaries.append(Dictionary(document[:_SAMPLE_BYTES]))
        dictionary = self._dictionaries[0]
        return dictionary.compress(document), dictionary
