"""A stretch of the keys of a resource, in the order in which the server lists them."""

from __future__ import annotations

import bisect
from typing import NamedTuple

AFTER_ANY_KEY = "\U0010ffff"


class KeyRange(NamedTuple):
    """Both ends are included. By default, all keys."""

    first: str = ""
    last: str = AFTER_ANY_KEY

    def includes(self, key: str) -> bool:
        return self.first <= key <= self.last

    def in_namespace(self, namespace: str | None) -> KeyRange:
        if namespace is None:
            return self
        prefix = f"{namespace}/"
        return KeyRange(max(self.first, prefix), min(self.last, prefix + AFTER_ANY_KEY))

    def places_in(self, ordered: list[str]) -> range:
        return range(bisect.bisect_left(ordered, self.first), bisect.bisect(ordered, self.last))

    def among(self, ordered: list[str]) -> list[str]:
        places = self.places_in(ordered)
        return ordered[places.start : places.stop]


ALL_KEYS = KeyRange()
