"""Collects the objects of one list."""

from __future__ import annotations

import math
from collections.abc import Hashable

import msgspec

from kcache.errors import ResponseTooLargeError
from kcache.informers.converter import Converter
from kcache.informers.failures import UnwatchableError
from kcache.informers.store import Store
from kcache.objects.wire import UNREADABLE
from kcache.util import clock
from kcache.util.log import get_logger

_log = get_logger("kcache.informers")


class PendingList:
    """A list in progress. It fills a store of its own, so that no reader sees a part of it."""

    def __init__(
        self,
        converter: Converter,
        current: Store,
        *,
        number: int,
        user: Hashable,
        newest_version: int,
        max_bytes: float,
    ) -> None:
        self.store = Store()
        self.number = number
        self.sent = clock.now()
        self.user = user
        """The server and user that it is made with."""
        self.newest_version = newest_version
        """The highest that the client had seen when it began."""
        self.total: int | None = None
        """How many objects it will have, if a page has said."""
        self.shrinks_to = 1.0
        """The `compressed_share` of its only page so far, if more are to come on a budget."""
        self._converter = converter
        self._known = current.objects
        self._bytes_left = max_bytes

    @property
    def bytes_left(self) -> int | None:
        return None if self._bytes_left == math.inf else int(self._bytes_left)

    def add(self, item: msgspec.Raw, *, from_page: bool, is_repaired: bool) -> None:
        resource = self._converter.resource
        self._bytes_left -= len(item)
        if self._bytes_left < 0:
            raise ResponseTooLargeError(f"the list of {resource} is too large to cache unasked")
        try:
            packed = self._converter.pack(item, from_page=from_page, known=self._known)
        except (*UNREADABLE, TypeError, AttributeError) as error:
            _log.warning(
                "an object is unreadable, and left out",
                resource=str(resource),
                error=type(error).__name__,
            )
            self.store.inexact.add("")
            return
        if self.store.put(packed) is not None:
            raise UnwatchableError(
                f"cannot cache {resource}: its list has two objects named {packed.key}"
            )
        if is_repaired:
            self.store.inexact.add(packed.key)
