"""What `kcache.install()` changes in the stock classes of an async library."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import aiohttp

from kcache.adapters.aio.classic import ClassicLibrary
from kcache.adapters.aio.credentials import resolved, take_authorization
from kcache.adapters.aio.direct_reads import DirectReads
from kcache.adapters.aio.library import Library
from kcache.adapters.aio.responses import ServedWatch
from kcache.adapters.aio.sessions import is_usable
from kcache.adapters.aio.stock import CallingClient
from kcache.adapters.aio.websockets import routed
from kcache.adapters.install.contract import Router
from kcache.adapters.wrapping import wrap
from kcache.transport.messages import Request
from kcache.util.log import get_logger

_log = get_logger(__name__)


class _Shield:
    """Logs and drops a fault of kcache's in its block, so that the stock code can take over."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        if kind is None or not issubclass(kind, Exception):
            return False
        _log.warning("leaving a call to the stock client", error=kind.__name__)
        return True


_SHIELD = _Shield()


class Patch:
    """Sends the calls of a library's stock clients through a router.

    Each wrapper takes the stock function first, and then that function's own arguments.
    """

    def __init__(self, library: Library, router: Router, ws_client: type | None) -> None:
        self._library = library
        self._router = router
        self._watches: weakref.WeakKeyDictionary[Any, weakref.WeakSet[aiohttp.StreamReader]]
        self._watches = weakref.WeakKeyDictionary()
        api_client, rest_client = library.client.ApiClient, library.client.rest.RESTClientObject
        self._undo = [
            wrap(api_client, library.sending_method, self._send),
            wrap(api_client, library.decoding_method, self._decode),
            wrap(rest_client, "close", self._close),
        ]
        if isinstance(library, ClassicLibrary):
            self._direct = DirectReads(library)
            self._undo.append(wrap(api_client, "call_api", self._call_api))
        if ws_client is not None:
            self._undo.append(wrap(ws_client, "request", self._connect))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _call_api(self, stock: Any, client: Any, /, *arguments: Any, **options: Any) -> Any:
        request = None
        # kcache's own classes have a `request` of their own, which leads to their own engine.
        if type(client).request is self._library.client.ApiClient.request:
            with _SHIELD:
                request = self._direct.request(client, arguments, options)
        if request is None:
            return stock(client, *arguments, **options)
        as_stock = functools.partial(stock, client, *arguments, **options)
        return self._read_directly(client, request, options, as_stock)

    async def _read_directly(
        self, client: Any, request: Request, options: Any, as_stock: Callable[[], Any]
    ) -> Any:
        wanted = options["auth_settings"]
        await resolved(client.update_params_for_auth(request.headers, request.query, wanted))
        backend = self._backend_for(client, request)
        if backend is None or (response := await self._router.handle(request, backend)) is None:
            return await as_stock()
        return self._direct.result(client, request, response, options)

    async def _send(self, stock: Any, client: Any, /, *arguments: Any, **options: Any) -> Any:
        request = None
        with _SHIELD:
            request = self._library.read_call(client, *arguments, **options)
        if request is not None and (backend := self._backend_for(client, request)) is not None:
            handle = functools.partial(self._router.handle, backend=backend)
            answer = await self._library.answer(request, handle, repairs_logs=False)
            if answer is not None:
                self._note_watch(client.rest_client, getattr(answer, "response", answer))
                return answer
        return await stock(client, *arguments, **options)

    def _backend_for(self, client: Any, request: Request) -> CallingClient | None:
        """Takes the token out of the request. None if only the stock code can make the call."""
        with _SHIELD:
            session = self._library.session(client.rest_client)
            if is_usable(session):
                backend = CallingClient(self._library, client, take_authorization(request.headers))
                return backend if request.url.startswith(f"{backend.host}/") else None
        return None

    def _decode(self, stock: Any, client: Any, /, *arguments: Any, **options: Any) -> Any:
        result = None
        with _SHIELD:
            result = self._library.decode(client, *arguments, **options)
        return stock(client, *arguments, **options) if result is None else result

    def _note_watch(self, rest_client: Any, response: Any) -> None:
        if isinstance(response, ServedWatch):
            self._watches.setdefault(rest_client, weakref.WeakSet()).add(response.content)

    def _close(self, stock: Any, rest_client: Any) -> Any:
        """A client's watches end with it, even those that use none of its connections."""
        for reader in list(self._watches.pop(rest_client, ())):
            reader.set_exception(aiohttp.ClientConnectionError("Connection closed"))
        return stock(rest_client)

    def _connect(self, stock: Any, client: Any, /, *arguments: Any, **options: Any) -> Any:
        return stock(routed(self._library, client), *arguments, **options)
