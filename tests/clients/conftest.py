import asyncio
import contextlib

import pytest

import kcache
from tests.clients.support import PACKAGES, Library
from tests.support import other, proxy, quick, stock  # noqa: F401


@pytest.fixture(params=PACKAGES)
def library(request):
    return Library(request.param)


@pytest.fixture
async def connect(library, proxy):  # noqa: F811
    """Makes clients of `library` that go through the proxy, and closes them after the test.

    They are kcache's, unless `kind` names another class.
    """
    async with contextlib.AsyncExitStack() as stack:

        def make(configuration=None, *, kind=None, **options):
            kind = kind or library.caching_class
            if issubclass(kind, library.caching_class):
                options.setdefault("discovery_cache", None)
            api = kind(configuration or library.configuration(proxy.configuration), **options)
            stack.push_async_callback(library.run, api.close)
            return api

        yield make


@pytest.fixture
async def installed():
    """`kcache.install`, undone after the test."""
    yield lambda **options: kcache.install(discovery_cache=None, **options)
    await asyncio.to_thread(kcache.uninstall)


@pytest.fixture(params=["own class", "installed"])
def start(request, library, installed, connect):
    """Makes a client that kcache serves, in each of the two ways. Gives it and its statistics."""

    def make(configuration=None, **options):
        if request.param == "own class":
            api = connect(configuration, **options)
            return api, api.statistics
        installed(**options)
        return connect(configuration, kind=library.client.ApiClient), kcache.statistics

    return make
