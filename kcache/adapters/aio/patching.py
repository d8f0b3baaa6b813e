"""What `kcache.install()` changes in the stock classes of an async library."""

from __future__ import annotations

import asyncio
import functools
import weakref
from typing import Any

import aiohttp

from kcache.adapters.aio.credentials import take_authorization
from kcache.adapters.aio.library import Library
from kcache.adapters.aio.responses import ServedWatch
from kcache.adapters.aio.stock import CallingClient
from kcache.adapters.aio.websockets import routed
from kcache.adapters.install.contract import Router
from kcache.adapters.wrapping import wrap
from kcache.transport.messages import Request
from kcache.util.log import get_logger

_log = get_logger(__name__)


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
        if ws_client is not None:
            self._undo.append(wrap(ws_client, "request", self._connect))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    async def _send(self, stock: Any, client: Any, /, *arguments: Any, **options: Any) -> Any:
        try:
            call = self._prepare(client, arguments, options)
        except Exception as error:
            _log.warning("leaving a call to the stock client", error=type(error).__name__)
            call = None
        if call is not None:
            request, backend = call
            handle = functools.partial(self._router.handle, backend=backend)
            if (answer := await self._library.answer(request, handle)) is not None:
                if request.is_watch:
                    self._note_watch(client.rest_client, getattr(answer, "response", answer))
                return answer
        return await stock(client, *arguments, **options)

    def _prepare(
        self, client: Any, arguments: Any, options: Any
    ) -> tuple[Request, CallingClient] | None:
        """None for a call that only the stock code can make, or refuse in its own way."""
        session = self._library.session(client.rest_client)
        if not issubclass(type(session), aiohttp.ClientSession) or session.closed:
            return None
        if session._loop is not asyncio.get_running_loop():
            return None
        request = self._library.read_call(client, *arguments, **options)
        credentials = take_authorization(request.headers)
        backend = CallingClient(self._library, client, credentials)
        return (request, backend) if request.url.startswith(f"{backend.host}/") else None

    def _decode(self, stock: Any, client: Any, /, *arguments: Any, **options: Any) -> Any:
        try:
            result = self._library.decode(client, *arguments, **options)
        except Exception as error:
            _log.warning("leaving a reply to the stock client", error=type(error).__name__)
            result = None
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
