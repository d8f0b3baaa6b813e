import asyncio
import threading

import pytest

import kcache
from tests.clients.install.support import PACKAGES, Library
from tests.support import until


@pytest.fixture(params=PACKAGES)
def package(request):
    return request.param


@pytest.fixture
def library(package, cluster):
    return Library(package, cluster)


@pytest.fixture
def on_fake(package, fake_apiserver):
    return Library(package, fake_apiserver)


@pytest.fixture
async def install(sessions):
    """`kcache.install`, undone after the test, which must leave no thread or session behind."""
    before = set(threading.enumerate())

    def is_clean():
        threads = [each.name for each in set(threading.enumerate()) - before]
        ours = [name for name in threads if name.startswith("kcache ") and "fake" not in name]
        return not ours and all(session.closed for session in sessions)

    yield lambda **options: kcache.install(**{"discovery_cache": None} | options)
    await asyncio.to_thread(kcache.uninstall)
    await until(is_clean)
