"""Each client library behind one asynchronous face, so that one test serves them all."""

import asyncio
import contextlib
import functools
import importlib
import inspect
import json

import pytest

import kcache

PACKAGES = ["kubernetes_asyncio", "kubernetes", "kubernetes.aio"]
ASYNC_PACKAGES = ["kubernetes_asyncio", "kubernetes.aio"]


class Library:
    """One of `PACKAGES`. What blocks runs on a thread, since the test's proxy needs the loop."""

    def __init__(self, package):
        self.package = package
        self.client = self.module("client")
        self.is_async = package != "kubernetes"
        self.ApiException = self.client.ApiException

    def module(self, name):
        return pytest.importorskip(f"{self.package}.{name}")

    @property
    def caching_class(self):
        if self.package == "kubernetes_asyncio":
            return kcache.ApiClient
        return importlib.import_module(f"kcache.{self.package}").ApiClient

    def configuration(self, like):
        """This library's Configuration, with the server and token of another's."""
        configuration = self.client.Configuration(host=like.host)
        configuration.ssl_ca_cert, configuration.proxy = like.ssl_ca_cert, None
        if token := like.api_key.get("BearerToken"):
            configuration.api_key = {"BearerToken": token, "authorization": token}
        return configuration

    async def run(self, function, /, *arguments, **options):
        if not self.is_async:
            return await asyncio.to_thread(function, *arguments, **options)
        result = function(*arguments, **options)
        return await result if inspect.isawaitable(result) else result

    def face(self, api, group="CoreV1Api"):
        """A generated API class, each of whose methods is to be awaited."""
        return Face(self, getattr(self.client, group)(api))

    async def dynamic(self, api, folder):
        kind = self.module("dynamic").DynamicClient
        return await self.run(kind, api, cache_file=str(folder / "discovery"))

    async def raw(self, method, *arguments, **options):
        """The status and JSON of a call of a `Face` that leaves its body to the program."""
        response = await self._unread(method, *arguments, **options)
        return response.status, json.loads(await self.run(response.read))

    async def open_watch(self, api, **options):
        """The unread response of a watch of the ConfigMaps in the namespace `default`."""
        method = self.face(api).list_namespaced_config_map
        return await self._unread(method, "default", watch=True, resource_version="0", **options)

    @contextlib.asynccontextmanager
    async def watch(self, method, *arguments, **options):
        """Yields a function that waits for the next event of `Watch().stream`, or for None."""
        watcher = self.module("watch").Watch()
        stream = watcher.stream(method.generated, *arguments, **options)
        try:
            yield functools.partial(self.run, anext if self.is_async else next, stream, None)
        finally:
            await self.run(stream.close)

    async def _unread(self, method, *arguments, **options):
        owner, name = method.generated.__self__, method.generated.__name__
        function = getattr(owner, f"{name}_without_preload_content", None)
        function = function or functools.partial(method.generated, _preload_content=False)
        return await self.run(function, *arguments, **options)


class Face:
    """A generated API object whose methods are awaited. Each has the original as `generated`."""

    def __init__(self, library, group):
        self._library = library
        self._group = group

    def __getattr__(self, name):
        generated = getattr(self._group, name)
        method = functools.partial(self._library.run, generated)
        method.generated = generated
        return method


def needs(method, option):
    """Skip a test on the releases whose generated methods lack an option."""
    generated = method.generated
    if option not in inspect.signature(generated).parameters and option not in generated.__doc__:
        pytest.skip(f"this release has no {option}")
