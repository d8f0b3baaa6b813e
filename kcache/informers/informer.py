"""A lister that also tells of changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self, TypeVar

from kcache.informers.backlog import ChangeType
from kcache.informers.fences import tick
from kcache.informers.lister import Lister
from kcache.informers.subscriptions import ErrorHandler, Events, Subscription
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
        self._holding.keep_running()
        handlers: dict[ChangeType, Callable[..., object] | None]
        handlers = {"ADDED": on_add, "MODIFIED": on_update, "DELETED": on_delete}
        return Subscription(
            self._holding,
            Query.parse(namespace or None, label_selector, field_selector),
            handlers,
            on_error=on_error,
            raw=self._raw,
            old_on_update=old_on_update,
            resync=resync,
        )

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
        self._holding.keep_running()
        subscription = Subscription(
            self._holding,
            Query.parse(namespace or None, label_selector, field_selector),
            None,
            on_error=on_error,
            raw=self._raw,
            old_on_update=old_on_update,
            resync=resync,
        )
        return Events(subscription)

    async def wait_synced(self, timeout: float | None = None) -> None:
        """Wait for the first whole list. A refusal is raised at once; the informer keeps trying."""
        await self._holding.wait_synced(timeout)

    async def relist(self, timeout: float | None = None) -> None:
        """List again, and send subscribers the difference."""
        after, holding = tick(), self._holding
        timeout = holding.registry.sync_timeout if timeout is None else timeout
        await holding.wait_synced(timeout)
        for cache in holding.caches:
            await cache.relist(timeout, after)

    async def __aenter__(self) -> Self:
        try:
            await self.wait_synced()
        except BaseException:
            await self.close()
            raise
        return self
