"""A watch that a drain can do without, since the role that kubectl drains with has none."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from kcache import ApiClient, ApiError, Error, Informer, UsageError
from kcache.drain.failures import RefusalStreak, retrying
from kcache.drain.requests import Requests
from kcache.drain.rights import Right
from kcache.drain.volumes import Document

Handler = Callable[[Document], None]

# Forbidden, or not served at all, as volumes are not by some virtual clusters.
_REFUSALS = (403, 404, 405)


class Feed:
    """An informer that is given up if the server refuses it, at the start or later.

    `on_lost` is then called once, and must make the drain forget what the informer told it.
    """

    def __init__(
        self,
        api: ApiClient,
        requests: Requests,
        resource: str,
        put: Handler,
        remove: Handler,
        on_error: Callable[[Error], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.resource = resource
        self.is_lost = False
        self.is_forbidden = False
        """Whether it was lost for want of a right."""
        self.informer: Informer[Document] = api.informer(resource, raw=True)
        self._subscription = self.informer.add_handler(
            on_add=put, on_update=put, on_delete=remove, on_error=self._failed
        )
        self._requests = requests
        self._on_error = on_error
        self._on_lost = on_lost
        self._synced = False
        self._syncing = asyncio.Lock()
        self._streak = RefusalStreak()

    async def wait_synced(self) -> None:
        """Wait until the handlers have had the current objects, or the informer is given up."""
        async with self._syncing:
            if self.is_lost:
                return
            try:
                await retrying(self._subscription.wait_idle, is_final=self._is_denied)
            except Error as error:
                if isinstance(error, ApiError) and error.status in _REFUSALS:
                    await self._give_up(error)
                elif not self.is_lost:
                    raise
            self._synced = True

    async def wait_closed(self) -> None:
        """Wait until the informer is given up or closed, as it is when its client closes."""
        # No object has an empty name, so these events cost nothing and only ever end.
        with contextlib.suppress(UsageError):
            async for _ in self.informer.events(field_selector="metadata.name="):
                pass

    def drop(self) -> None:
        """Deliver nothing more. The caller closes the informer."""
        self.is_lost = True
        self._subscription.cancel()

    async def _failed(self, error: Error) -> None:
        if not (isinstance(error, ApiError) and error.status in _REFUSALS):
            self._on_error(error)
        # A user who may list but not watch is refused only after the first sync.
        elif self._synced and (self._streak.has_lasted() or await self._is_denied()):
            await self._give_up(error)

    async def _is_denied(self) -> bool:
        for verb in ("watch", "list"):
            if await self._requests.may(Right(verb, self.resource)) is False:
                return True
        return False

    async def _give_up(self, refusal: ApiError) -> None:
        if not self.is_lost:
            self.is_forbidden = refusal.status == 403
            self.drop()
            self._on_lost()
            await self.informer.close()
