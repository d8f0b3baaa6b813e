"""One way to call each client library: stock, through kcache's client, or under `install()`."""

import asyncio
import contextlib
import contextvars
import functools
import importlib
import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import aiohttp
import urllib3

import kcache
from tests.history.records import Event, State

KCACHE_MODULES = {
    "kubernetes_asyncio": "kcache",
    "kubernetes": "kcache.kubernetes",
    "kubernetes.aio": "kcache.kubernetes.aio",
}
NO_REPLY = (OSError, aiohttp.ClientError, urllib3.exceptions.HTTPError)
# More than there are readers, writers and watchers, so that none waits for a thread.
_THREADS = 32


class Program:
    """The clients of one process. Synchronous calls run on threads, so that all can be awaited.

    `way` is "stock", "client" or "installed".
    """

    def __init__(self, server, library, way, **options):
        self.library = importlib.import_module(f"{library}.client")
        self.ApiException = self.library.ApiException
        self.shared = None
        """The kcache client, if the program has one."""
        self._watch = importlib.import_module(f"{library}.watch").Watch
        self._is_synchronous = library == "kubernetes"
        self._server, self._name, self._way, self._options = server, library, way, options

    async def __aenter__(self):
        self._stack = contextlib.AsyncExitStack()
        # Each stock client and `Watch` would read all the system's authorities, which is slow.
        self._stack.enter_context(mock.patch.dict(os.environ, SSL_CERT_FILE=os.devnull))
        self._threads = ThreadPoolExecutor(_THREADS)
        # Joined off the loop, where a call that a failed run left behind may still need it.
        self._stack.push_async_callback(asyncio.to_thread, self._threads.shutdown)
        if self._way == "installed":
            kcache.install(**self._options)
            self._stack.callback(kcache.uninstall)
        elif self._way == "client":
            kind = importlib.import_module(KCACHE_MODULES[self._name]).ApiClient
            self.shared = self._open(kind, **self._options)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def connect(self):
        """A `CoreV1Api` for one more task or thread, which has its own client unless one is shared."""
        return self.library.CoreV1Api(self.shared or self._open(self.library.ApiClient))

    def statistics(self):
        return (self.shared or kcache).statistics()

    async def call(self, function, *arguments, **options):
        call = functools.partial(function, *arguments, **options)
        if self._is_synchronous:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, contextvars.copy_context().run, call)
        return await result if inspect.isawaitable(result := call()) else result

    async def abandon(self, function, *arguments, after, **options):
        """Call, and give up as programs of this library do: by a timeout, or by cancelling."""
        if self._is_synchronous:
            return await self.call(function, *arguments, _request_timeout=after, **options)
        async with asyncio.timeout(after):
            return await self.call(function, *arguments, **options)

    async def watch(self, take, function, *arguments, **options):
        """Give `take` each event, until the stream ends or it returns true."""

        def in_thread():
            with contextlib.closing(self._watch().stream(function, *arguments, **options)) as stream:
                any(take(_event(each)) for each in stream)

        if self._is_synchronous:
            return await self.call(in_thread)
        async with self._watch().stream(function, *arguments, **options) as stream:
            async for each in stream:
                if take(_event(each)):
                    return

    def _open(self, kind, **options):
        configuration = self.library.Configuration(host=self._server.url)
        token = self._server.configuration.api_key["BearerToken"]
        # `kubernetes` renamed the key in 36.
        configuration.api_key = {"BearerToken": token, "authorization": token}
        configuration.proxy, configuration.connection_pool_maxsize = None, _THREADS
        api = kind(configuration, **options)
        self._stack.push_async_callback(self.call, api.close)
        return api


def _event(event):
    document = event["raw_object"]
    state = None if event["type"] == "BOOKMARK" else State.of(document)
    return Event(event["type"], int(document["metadata"]["resourceVersion"]), state)
