"""Takes each call of a stock client to an engine, and shields the program from kcache's faults."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, cast
from weakref import WeakValueDictionary

from kcache.adapters.install import loops
from kcache.adapters.install.backends import CallBackend, Credentials
from kcache.adapters.install.contract import StockBackend
from kcache.adapters.install.groups import EngineGroup
from kcache.adapters.install.hook import complain
from kcache.adapters.install.totals import Usage
from kcache.adapters.install.users import User
from kcache.consistency import Observations
from kcache.engine.engine import Engine
from kcache.engine.options import Options, live
from kcache.errors import AmbiguousResourceError, ApiError, Error, UnknownResourceError, UsageError
from kcache.transport.messages import Request, Response
from kcache.util.interruptions import is_from_signal_handler
from kcache.util.log import get_logger
from kcache.util.thread_runtime import ThreadRuntime

# Beyond this many, loops that the program has left without closing them are let go.
_MOST_STOPPED_LOOPS = 16
_NAME_CHECK_SECONDS = 5.0
# The packages whose exceptions a bug in kcache could raise.
_PACKAGES_IN_USE = sys.stdlib_module_names | {
    *("kcache", "kubernetes", "kubernetes_asyncio", "aiohttp", "urllib3"),
    *("dateutil", "msgspec", "pydantic", "pydantic_core", "yaml", "zstandard"),
}

_log = get_logger(__name__)


class ProcessRouter:
    """The `Router` of an installation. It owns every engine, in every thread and event loop.

    While `unobserved_calls()` holds, no cache answers: it might lack what those calls have seen.
    """

    def __init__(self, options: Options, unobserved_calls: Callable[[], bool]) -> None:
        self._options = options
        self._unobserved_calls = unobserved_calls
        self._unchecked_names = _resource_names(options)
        self._logged: set[type] = set()
        self._has_told_of_refusal = False
        self._closed = False
        self._inherited: list[EngineGroup] = []
        self._start_afresh()

    async def handle(self, request: Request, backend: StockBackend) -> Response | None:
        if self._closed:
            return None
        credentials = tuple((await backend.credentials()).items())
        call = CallBackend(backend, credentials)
        try:
            return await self._route(request, backend, call, credentials)
        except Exception as error:
            if _is_for_the_program(error, request, backend):
                raise
            self._log_fault(request, error)
            if request.is_read and call.response and call.response.stream:
                call.response.stream.close()
            if request.is_read or not call.sent:
                return None
            # A write is never sent twice. If its reply came, the program still gets it.
            if call.response is None or call.response.body is None:
                raise
            return call.response

    def usage(self) -> Usage:
        with self._lock:
            groups, ended = [self._synchronous, *self._loops.values()], self._ended
        return Usage.total([*ended, *(group.usage() for group in groups)])

    def close(self) -> None:
        self._closed = True
        for loop in list(self._loops):
            self._leave(loop)
        self.threads.run(self._synchronous.close())

    def at_exit(self) -> None:
        """Leave the loops that the program never closed. Daemon threads simply end."""
        for loop in list(self._loops):
            if not loop.is_running():
                self._leave(loop)

    def after_fork(self) -> None:
        """Start afresh in a child, without touching the connections that the parent still uses."""
        for runtime in [self.threads, *(user.engine.runtime for user in self._synchronous.users)]:
            cast(ThreadRuntime, runtime).abandon()
        self._inherited.append(self._synchronous)
        if active := [group for group in self._loops.values() if group.is_active]:
            _keep_forever(active)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._by_server: WeakValueDictionary[Hashable, Observations] = WeakValueDictionary()
        self._loops: dict[asyncio.AbstractEventLoop, EngineGroup] = {}
        self._ended: list[Usage] = []
        self.threads = ThreadRuntime()
        # Under one lock, a backend that blocks in `threads` lets every engine's tasks run.
        sibling = functools.partial(ThreadRuntime, lock=cast(Any, self.threads.lock))
        self._synchronous = EngineGroup(self._options, self._observations, sibling(), sibling)

    async def _route(
        self, request: Request, client: StockBackend, call: CallBackend, credentials: Credentials
    ) -> Response:
        group = self._synchronous if client.synchronous else self._group_of_this_loop()
        users = group.users_of(client)
        user = await users.identify(request, client, credentials)
        if user is not None and (response := await self._ask(user, request, call)) is not None:
            if response.status == 401 and not request.is_relayed:
                user.backend.distrust(credentials)
            return response
        headers = request.headers | dict(credentials)
        request = dataclasses.replace(request, headers=headers, own_credentials=False)
        return await users.uncached(client, credentials).handle(request, call)

    async def _ask(self, user: User, request: Request, call: CallBackend) -> Response | None:
        """None if the user lacks the rights for a named cache. The read itself may need fewer."""
        if self._unchecked_names:
            await self._check_names(user.engine)
        try:
            with live() if self._unobserved_calls() else contextlib.nullcontext():
                return await user.engine.handle(request, call)
        except ApiError as error:
            if error.status != 403 or not request.is_read:
                raise
            if not self._has_told_of_refusal:
                self._has_told_of_refusal = True
                complain(f"{error}; these reads stay live, where 'auto' needs fewer rights")
            return None

    def _observations(self, server: Hashable) -> Observations:
        with self._lock:
            return self._by_server.setdefault(server, Observations())

    def _group_of_this_loop(self) -> EngineGroup:
        loop = asyncio.get_running_loop()
        if (group := self._loops.get(loop)) is None:
            loops.before_close(loop, lambda: self._leave(loop))
            runtime = loops.GuestRuntime
            group = EngineGroup(self._options, self._observations, runtime(), runtime)
            with self._lock:
                self._loops[loop] = group
                stopped = [each for each in self._loops.items() if not each[0].is_running()]
            for other, its_group in stopped[:-_MOST_STOPPED_LOOPS]:
                if not its_group.is_active:
                    self._leave(other)
        return group

    def _leave(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            if (group := self._loops.pop(loop, None)) is None:
                return
            self._ended = [Usage.total([*self._ended, group.usage().ended()])]
        # Running a stopped loop also runs what the program has left on it, so only if need be.
        if group.is_active:
            loops.run_on(loop, group.close)

    async def _check_names(self, engine: Engine) -> None:
        """Nothing else would tell whoever set KCACHE that a name is misspelt."""
        names, self._unchecked_names = self._unchecked_names, []
        problems = []
        try:
            async with engine.runtime.timeout(_NAME_CHECK_SECONDS):
                for name in names:
                    try:
                        await engine.discovery.resolve(name)
                    except (UnknownResourceError, AmbiguousResourceError) as error:
                        problems.append(f"{name!r} ({error})")
        except Exception as error:  # The call itself will show what ails the server.
            if _is_from_the_program(error):
                raise
        if problems:
            complain(f"not caching {', '.join(problems)}; check KCACHE, or install(cache=...)")

    def _log_fault(self, request: Request, error: Exception) -> None:
        log = _log.debug if type(error) in self._logged else _log.warning
        self._logged.add(type(error))
        log("kcache failed on a call, and stands aside", request=str(request), exc_info=error)


def _is_for_the_program(error: Exception, request: Request, backend: StockBackend) -> bool:
    """Whether stock would have raised it too, or the program has asked for it by an option."""
    if isinstance(error, Error):
        # A write budget may refuse a write. A cache that cannot sync must not fail a read.
        return not request.is_read and not isinstance(error, UsageError)
    return backend.classify(error) is not None or _is_from_the_program(error)


def _is_from_the_program(error: Exception) -> bool:
    """A class that kcache never meets was thrown in, as by gevent, or raised by a hook."""
    package = type(error).__module__.partition(".")[0]
    return package not in _PACKAGES_IN_USE or is_from_signal_handler(error)


def _resource_names(options: Options) -> list[str]:
    entries = options.cache if isinstance(options.cache, list | tuple) else [options.cache]
    return [entry for entry in entries if isinstance(entry, str) and entry != "auto"]


def _keep_forever(inherited: object) -> None:
    """Finalizers would take the parent's sockets out of the epoll set that both processes share.

    An ordinary reference does not do, since it is dropped when the child exits.
    """
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
