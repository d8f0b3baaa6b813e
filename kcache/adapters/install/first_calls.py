"""Leaves a program's first calls to the stock code, so that a short script never loads the engine.

A cache that starts later lists the server's latest state, so it reflects the calls that have ended.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from kcache.objects.paths import parse_path

# Automatic caching would do nothing yet for so few reads of one resource.
_READS_LEFT_TO_STOCK = 3


class FirstCalls:
    """Wraps each `ApiClient.call_api` until a call comes that the engine should see."""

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
        stock = client.call_api
        signature = inspect.signature(stock)
        armed = True

        def disarm() -> None:
            nonlocal armed
            armed = False
            if client.call_api is call_api:  # Or else someone has wrapped it, and it must stay.
                client.call_api = stock

        def is_for_stock(args: Any, kwargs: Any) -> bool:
            return self._patient and self._is_for_stock(signature.bind(*args, **kwargs).arguments)

        def patched() -> Any:
            outermost = client.call_api is call_api
            self._patient = False
            patch()
            disarm()
            return client.call_api if outermost else stock

        async def call_later(args: Any, kwargs: Any) -> Any:
            if not is_for_stock(args, kwargs):
                return await patched()(*args, **kwargs)
            with self._under_way():
                return await stock(*args, **kwargs)

        @functools.wraps(stock)
        def call_api(*args: Any, **kwargs: Any) -> Any:
            if not armed:
                return stock(*args, **kwargs)
            if asynchronous and not kwargs.get("async_req"):
                return call_later(args, kwargs)
            if not is_for_stock(args, kwargs):
                return patched()(*args, **kwargs)
            with self._under_way():
                return stock(*args, **kwargs)

        client.call_api = call_api
        return disarm

    def _is_for_stock(self, call: dict[str, Any]) -> bool:
        # Newer clients pass a whole URL, older ones a path's template and a query.
        url = str(call.get("url") or call.get("resource_path"))
        # A watch goes on showing the program new states, which later reads must not fall behind.
        is_watch = "watch" in f"{url} {call.get('query_params')}"
        if is_watch or call.get("async_req") or _is_concurrent():
            return False
        if str(call.get("method")).upper() != "GET":
            return True
        target = parse_path(urlsplit(url).path)
        resource = target and (target.group, target.plural)
        self._reads[resource] += 1
        return self._reads[resource] <= _READS_LEFT_TO_STOCK

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
        self._in_flight.add(call := object())
        try:
            yield
        finally:
            self._in_flight.discard(call)


def _is_concurrent() -> bool:
    """Whether other calls may start meanwhile. No cache could answer them until this one ends."""
    if asyncio := sys.modules.get("asyncio"):
        with contextlib.suppress(RuntimeError):  # No loop is running.
            return len(asyncio.all_tasks()) > 1
    return threading.active_count() > 1
