"""One way to call each client library: stock, through kcache's client, or under `install()`."""

import asyncio
import contextlib
import contextvars
import functools
import importlib
import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import aiohttp
import urllib3

import kcache
from kcache.processes import PROXY_FILE
from tests.history.others import plural_of
from tests.history.records import Event, State
from tests.run.running import running

KCACHE_MODULES = {
    "kubernetes_asyncio": "kcache",
    "kubernetes": "kcache.kubernetes",
    "kubernetes.aio": "kcache.kubernetes.aio",
}
NO_REPLY = (OSError, aiohttp.ClientError, urllib3.exceptions.HTTPError)
# More than there are readers, writers and watchers, so that none waits for a thread.
_THREADS = 40


@dataclass(frozen=True)
class Setup:
    """The program of a run, and the kind of object that it works on."""

    library: str = "kubernetes_asyncio"
    way: str = "client"
    """One "client" of kcache's, or a stock one for each task: plain "stock", or "installed".

    Or "proxied": each has its own connections to a `kcache run`, which alone holds caches.
    """
    caches: str = "whole"
    """Or "overlapping", or "automatic"."""
    kind: str = "pod"
    trust_misses: bool = False
    max_staleness: float = 30

    @property
    def plural(self):
        return plural_of(self.kind)

    def options(self):
        scopes = {
            "whole": [{}],
            "automatic": [],
            "overlapping": [
                {"namespace": "east"},
                {"label_selector": "color=red"},
                {"label_selector": "color=blue"},
                {"namespace": "west", "label_selector": "color in (green,red)"},
                {"field_selector": "spec.nodeName=n1" if self.kind == "pod" else "metadata.name=a"},
            ],
        }[self.caches]
        return {
            "cache": [kcache.Cached(self.plural, **scope) for scope in scopes] or "auto",
            "trust_misses": self.trust_misses,
            "max_staleness": self.max_staleness,
            "discovery_cache": None,
        }

    def __str__(self):
        words = [self.library, self.way, self.caches, self.plural, f"{self.max_staleness}s"]
        return "-".join(words + ["trusting"] * self.trust_misses)


class Program:
    """The clients of one process. Synchronous calls run on threads, so that all can be awaited."""

    def __init__(self, server, setup):
        self.server, self.setup, library = server, setup, setup.library
        self.library = importlib.import_module(f"{library}.client")
        self.ApiException = self.library.ApiException
        self.shared = None
        """The kcache client, if the program has one."""
        self._watch = importlib.import_module(f"{library}.watch").Watch
        self._is_synchronous = library == "kubernetes"
        self._url, self._token = server.url, server.configuration.api_key["BearerToken"]
        self._authority = None

    async def __aenter__(self):
        self._stack = contextlib.AsyncExitStack()
        # Each stock client and `Watch` would read all the system's authorities, which is slow.
        self._stack.enter_context(mock.patch.dict(os.environ, SSL_CERT_FILE=os.devnull))
        self._threads = ThreadPoolExecutor(_THREADS)
        # Joined off the loop, where a call that a failed run left behind may still need it.
        self._stack.push_async_callback(asyncio.to_thread, self._threads.shutdown)
        if self.setup.way == "proxied":
            self._join_tree()
        if self.setup.way in ("installed", "proxied"):
            kcache.install(**self.setup.options())
            self._stack.callback(kcache.uninstall)
        elif self.setup.way == "client":
            kind = importlib.import_module(KCACHE_MODULES[self.setup.library]).ApiClient
            self.shared = self._open(kind, **self.setup.options())
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def core_api(self):
        """For one more task or thread, which has its own client unless one is shared."""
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
            # Before 36, `kubernetes` ignores a timeout that is one float.
            return await self.call(function, *arguments, _request_timeout=(after, after), **options)
        async with asyncio.timeout(after):
            return await self.call(function, *arguments, **options)

    @property
    def reads_bookmarks(self):
        """The stock `Watch` of kubernetes-asyncio 32 fails on one, whoever sends it."""
        package = sys.modules[self.library.__name__.partition(".")[0]]
        return package.__name__ != "kubernetes_asyncio" or not package.__version__.startswith("32.")

    async def watch(self, take, function, *arguments, **options):
        """Give `take` each event, until the stream ends or it returns true."""

        def in_thread():
            with contextlib.closing(
                self._watch().stream(function, *arguments, **options)
            ) as stream:
                any(take(_event(each)) for each in stream)

        if self._is_synchronous:
            return await self.call(in_thread)
        async with self._watch().stream(function, *arguments, **options) as stream:
            async for each in stream:
                if take(_event(each)):
                    break

    def _join_tree(self):
        """The shim then only tells the proxy of `kcache.live()`."""
        cache = "auto" if self.setup.caches == "automatic" else self.setup.plural
        tree = self._stack.enter_context(running(self.server.kubeconfig, KCACHE=cache))
        proxy_file = Path(tree.environment[PROXY_FILE])
        self._stack.enter_context(mock.patch.dict(os.environ, {PROXY_FILE: str(proxy_file)}))
        self._url, self._token = tree.url, tree.authorization
        self._authority = str(proxy_file.with_name("authority.pem"))
        Path(self._authority).write_text(tree.authority)

    def _open(self, kind, **options):
        configuration, token = self.library.Configuration(host=self._url), self._token
        configuration.ssl_ca_cert = self._authority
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
