"""One client per event loop and key, lent to programs that would open a client for each task."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypeVar, cast

from kcache.errors import UsageError
from kcache.util.checks import check_function, check_seconds
from kcache.util.log import get_logger
from kcache.util.tasks import start


class _ApiClient(Protocol):
    """The client of either async library, stock or kcache's."""

    async def close(self) -> None: ...


Client = TypeVar("Client", bound=_ApiClient)

_log = get_logger(__name__)

# Weak, so that no event loop is kept alive from here. A share is held by its borrowers, and
# after them by its timer, which its loop holds. Keys may be secret: they are never logged.
_shares: weakref.WeakValueDictionary[tuple[int, Hashable], _Share] = weakref.WeakValueDictionary()


def shared(
    key: Hashable,
    factory: Callable[[], Awaitable[Client]] | Callable[[], Client],
    *,
    linger: float = 120,
) -> AbstractAsyncContextManager[Client]:
    """Borrow the client of this event loop and key: `async with shared(key, factory) as api`.

    A borrower's own `close()` does nothing. The client is closed once it is idle, or when
    `asyncio.run` ends.

    Later borrowers get the first one's client, and so its rights and any header that a borrower
    sets. Keep `linger` above your polling interval, and close the listers that you open. Borrowers
    wait for a factory that hangs, so bound that with `asyncio.timeout`. If it raises, the next
    borrower tries afresh. A loop that is run by hand needs `shutdown_asyncgens()` before it closes.

    Args:
        key: Any hashable value. Whatever affects the client's rights must be part of it.
        factory: A plain or async function that makes the client, called only if the key has none.
        linger: Seconds that the client stays open after its last borrower has left; that
            borrower's value counts. With 0, it is closed before the block ends.
    """
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(f"key must be hashable, such as a string or a tuple: {error}") from None
    check_function("factory", factory)
    check_seconds("linger", linger, zero=True, endless=True)
    return _Loan(key, factory, linger)


class _Loan(Generic[Client]):
    """One borrower's use of a shared client.

    It is no `@asynccontextmanager`, because at shutdown asyncio would close that generator while a
    borrower that is itself a generator, as Airflow's triggers are, is closing it too.
    """

    def __init__(self, key: Hashable, factory: Callable[[], Any], linger: float) -> None:
        self._key = key
        self._factory = factory
        self._linger = linger
        self._held: list[_Share] = []

    async def __aenter__(self) -> Client:
        place = (id(asyncio.get_running_loop()), self._key)
        while True:
            share = _shares.get(place)
            started_here = share is None or share.failed
            if share is None or started_here:
                share = _shares[place] = _Share(place, self._factory)
            share.join()
            try:
                if not share.opening.done():
                    await asyncio.wait([share.opening])  # Unlike `await`, never cancels it.
                if started_here or not share.opening.cancelled():
                    client = share.opening.result()
                    self._held.append(share)
                    return cast(Client, client)
            except BaseException:
                share.leave(self._linger)
                raise
            share.leave(self._linger)

    async def __aexit__(self, *exception: object) -> None:
        share = self._held.pop()
        if share.leave(self._linger) and self._linger == 0:
            await asyncio.wait([share.retire()])


class _Share:
    """The client of one loop and key: it is opened once, counts its borrowers, and is closed."""

    def __init__(self, place: tuple[int, Hashable], factory: Callable[[], Any]) -> None:
        self._place = place
        self._loop = asyncio.get_running_loop()
        self._borrowers = 0
        self._retired = False
        self._timer: asyncio.TimerHandle | None = None
        self._client: _ApiClient | None = None
        self._guard: AsyncGenerator[None, None] | None = None
        self._closing: asyncio.Task[None] | None = None
        # A task of its own, so that it outlives a first borrower who is cancelled.
        self.opening = start(self._open(factory), "shared open")
        self.opening.add_done_callback(self._forget_failure)

    @property
    def failed(self) -> bool:
        return self.opening.done() and self._client is None

    def join(self) -> None:
        if asyncio.current_task() is self.opening:
            raise UsageError("the factory given to kcache.shared borrows its own key")
        self._borrowers += 1
        self._stop_timer()

    def leave(self, linger: float) -> bool:
        """Whether the client is left idle."""
        self._borrowers -= 1
        if self._borrowers or self._retired or self.failed:
            return False
        self._timer = self._loop.call_later(linger, self.retire)
        return True

    def retire(self) -> asyncio.Task[None]:
        self._withdraw()
        self.opening.cancel()  # A factory that hangs, and that nobody waits for any more.
        self._closing = start(self._finish(), "shared close")
        return self._closing

    async def _open(self, factory: Callable[[], Any]) -> _ApiClient:
        client = factory()
        if inspect.isawaitable(client):
            client = await client
        if not (hasattr(client, "rest_client") and hasattr(client, "__aenter__")):
            kind = type(client).__name__
            raise TypeError(f"factory must return an ApiClient, not {kind}; it must be async")
        if vars(client).get("close") is _stay_open:
            raise UsageError("factory returned a client that is already shared; make a new one")
        # On the instance, so that it keeps its class and identity. `async with` calls this too.
        vars(client)["close"] = _stay_open
        self._client = client
        self._guard = self._close_at_shutdown()
        await anext(self._guard)
        return cast(_ApiClient, client)

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        # `asyncio.run` closes suspended generators last of all, after every task has ended. A task
        # would be cancelled along with borrowers who still need the client for their clean-up.
        try:
            yield
        finally:
            self._withdraw()
            await self._close()

    async def _finish(self) -> None:
        await asyncio.wait([self.opening])
        # If this is cancelled half-way, the guard is still there to finish the job.
        await self._close()
        if self._guard is not None:
            await self._guard.aclose()

    async def _close(self) -> None:
        if self._client is not None:
            vars(self._client).pop("close", None)
            try:
                await self._client.close()
            except Exception as error:
                _log.warning("cannot close a shared client", error=type(error).__name__)
            self._client = None

    def _forget_failure(self, opening: asyncio.Task[_ApiClient]) -> None:
        if opening.cancelled() or opening.exception() is not None:
            self._withdraw()

    def _withdraw(self) -> None:
        self._retired = True
        self._stop_timer()
        if _shares.get(self._place) is self:
            del _shares[self._place]

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


async def _stay_open() -> None:
    """Takes the place of a shared client's `close`."""
