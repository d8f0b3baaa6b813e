"""Leaves a program's first calls to the stock code, so that a short script never loads the engine.

A cache that starts later lists the server's latest state, so it reflects the calls that have ended.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlsplit

from kcache.adapters.wrapping import wrap
from kcache.objects.paths import parse_path

# Automatic caching would do nothing yet for one read made so often, or so many of one resource.
_MOST_REPEATS = 3
_MOST_READS = 12
# With more tasks or threads a burst may follow, and no cache can answer during a stock call.
_MOST_CALLERS = 4
# A watch goes on showing the program new states, which later reads must not fall behind. The others
# may last for hours, and would keep the caches from answering for as long.
_SIGNS_OF_A_STREAM = ("watch", "follow", "/exec", "/attach", "/portforward", "/proxy")


class FirstCalls:
    """Wraps each `ApiClient.call_api` until a call comes that the engine should see.

    Unless it is `patient`, that is the first call.
    """

    def __init__(self, *, patient: bool) -> None:
        self._patient = patient
        self._reads: Counter[object] = Counter()
        self._in_flight: set[object] = set()

    def in_flight(self) -> bool:
        """Whether a call is under way whose result no engine will learn of."""
        return bool(self._in_flight)

    def after_fork(self) -> None:
        self._reads.clear()
        self._in_flight.clear()

    def intercept(
        self, client: Any, patch: Callable[[], None], *, asynchronous: bool
    ) -> Callable[[], None]:
        """Call `patch` before the first call that needs it. Returns a function that cancels."""
        signature = inspect.signature(client.call_api)
        is_outermost: bool | None = None

        def callee(stock: Any, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
            """Gives the function to call. Many threads may get here while the first patches."""
            nonlocal is_outermost
            if self._patient and self._is_for_stock(signature.bind(*args, **kwargs).arguments):
                return self._unobserved(stock)
            if is_outermost is None:
                is_outermost = client.call_api is ours
            self._patient = False
            patch()
            cancel()
            if not is_outermost:  # Starting over would run another library's wrapper twice.
                return self._unobserved(stock)
            return contextlib.nullcontext(client.call_api)

        async def call_later(stock: Any, args: Any, kwargs: Any) -> Any:
            with callee(stock, args, kwargs) as call:
                return await call(*args, **kwargs)

        def call_api(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
            if asynchronous and not kwargs.get("async_req"):
                return call_later(stock, args, kwargs)
            with callee(stock, args, kwargs) as call:
                return call(*args, **kwargs)

        cancel = wrap(client, "call_api", call_api)
        ours = client.call_api
        return cancel

    def _is_for_stock(self, call: dict[str, Any]) -> bool:
        # Newer clients pass a whole URL, older ones a path's template and a query.
        url = str(call.get("url") or call.get("resource_path"))
        address = f"{url} {call.get('path_params')} {call.get('query_params')}"
        if call.get("async_req") or any(sign in address for sign in _SIGNS_OF_A_STREAM):
            return False
        if _callers() > _MOST_CALLERS:
            return False
        if str(call.get("method")).upper() != "GET":
            return True
        target = parse_path(urlsplit(url).path)
        resource = target and (target.group, target.plural)
        self._reads.update([address, resource])
        return self._reads[address] <= _MOST_REPEATS and self._reads[resource] <= _MOST_READS

    @contextlib.contextmanager
    def _unobserved(self, stock: Any) -> Iterator[Any]:
        self._in_flight.add(call := object())
        try:
            yield stock
        finally:
            self._in_flight.discard(call)


def _callers() -> int:
    """How many calls the program might make at once."""
    tasks = 0
    if asyncio := sys.modules.get("asyncio"):
        with contextlib.suppress(RuntimeError):  # No loop is running.
            tasks = len(asyncio.all_tasks())
    return max(tasks, threading.active_count())
