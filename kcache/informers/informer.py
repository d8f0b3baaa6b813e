"""A lister that also tells of changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self, TypeVar

from kcache.informers.lister import Lister
from kcache.informers.subscriber import Delivery, ErrorHandler, Handlers, Subscriber
from kcache.informers.subscriptions import Events, Subscription
from kcache.objects.queries import Query
from kcache.util.checks import check_function

T = TypeVar("T")


class Informer(Lister[T]):
    """A hold on a shared list-and-watch. Once synced, it can be read as a lister."""

    def add_handler(
        self,
        *,
        on_add: Callable[[T], object] | None = None,
        on_update: Callable[[T], object] | Callable[[T, T], object] | None = None,
        on_delete: Callable[[T], object] | None = None,
        on_error: ErrorHandler | None = None,
        old_on_update: bool = False,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        resync: float | None = None,
    ) -> Subscription:
        """Call plain or async functions for the current objects, then for each change.

        With `old_on_update`, `on_update` takes `(old, new)`. An object that enters the filter
        given by `namespace` and the selectors is an add, and one that leaves it a delete.
        `on_error` is told when the watch fails; it recovers by itself. `resync` sends every
        object to `on_update` that often, from the cache.
        """
        for handler in (on_add, on_update, on_delete, on_error):
            if handler is not None:
                check_function("a handler", handler)
        handlers: Handlers = {"ADDED": on_add, "MODIFIED": on_update, "DELETED": on_delete}
        query = Query.parse(namespace or None, label_selector, field_selector)
        delivery = Delivery(query, handlers, on_error, self._raw, old_on_update, resync, self)
        return Subscription(Subscriber(self._handle, delivery))

    def events(
        self,
        *,
        on_error: ErrorHandler | None = None,
        old_on_update: bool = False,
        namespace: str | None = None,
        label_selector: str | None = None,
        field_selector: str | None = None,
        resync: float | None = None,
    ) -> Events[T]:
        """The same stream as `add_handler` gives, from the moment of this call, to iterate over.

        Iterating raises what `wait_synced` would, if the informer never syncs.
        """
        query = Query.parse(namespace or None, label_selector, field_selector)
        delivery = Delivery(query, None, on_error, self._raw, old_on_update, resync, None)
        return Events(Subscriber(self._handle, delivery), self)

    async def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first whole list. A refusal is raised at once; the informer keeps trying."""
        await self._handle.wait_synced(timeout)

    async def relist(self, timeout: float | None = None) -> None:
        """List again, and send subscribers the difference."""
        left = self._handle.countdown(timeout)
        await self._handle.wait_synced(left())
        for informer in self._handle.informers:
            await informer.relist(left())

    async def __aenter__(self) -> Self:
        try:
            await self.wait_synced()
        except BaseException:
            await self.close()
            raise
        return self
