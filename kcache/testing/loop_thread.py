"""An event loop on a thread of its own, so that a test may block without stalling its server."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from kcache.errors import UsageError

T = TypeVar("T")


class LoopThread:
    """Runs the server's event loop, and lets other threads call into it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def running(self) -> bool:
        return self._loop is not None

    def start(self) -> None:
        ready: Future[asyncio.AbstractEventLoop] = Future()

        async def main() -> None:
            self._stopping = asyncio.Event()
            ready.set_result(asyncio.get_running_loop())
            await self._stopping.wait()

        def run() -> None:
            # Not the policy's loop, which a test may have swapped for one with a virtual clock.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(main())

        self._thread = threading.Thread(target=run, name="kcache fake apiserver", daemon=True)
        self._thread.start()
        self._loop = ready.result()

    def stop(self) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await something on the loop, and block until it is done."""
        if self._loop is None:
            raise UsageError("the server is not running: use it in a `with` block")
        if threading.current_thread() is self._thread:
            raise UsageError("a `where` function cannot call the server that is running it")

        async def main() -> T:
            return await function()

        return asyncio.run_coroutine_threadsafe(main(), self._loop).result()

    def call(self, function: Callable[[], T]) -> T:
        async def main() -> T:
            return function()

        return self.run(main)
