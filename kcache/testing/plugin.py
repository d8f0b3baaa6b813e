"""pytest fixtures. pytest loads this for everyone who installs kcache, so imports are deferred."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kcache import ApiClient
    from kcache.testing import FakeApiServer

try:
    from pytest_asyncio import fixture as async_fixture
except ImportError:
    async_fixture = pytest.fixture


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fake_apiserver(**options): options for FakeApiServer")


@pytest.fixture
def fake_apiserver(request: pytest.FixtureRequest) -> Iterator[FakeApiServer]:
    from kcache.testing import FakeApiServer

    marker = request.node.get_closest_marker("fake_apiserver")
    with FakeApiServer(**(marker.kwargs if marker else {})) as server:
        yield server


@async_fixture
async def kcache_client(fake_apiserver: FakeApiServer) -> AsyncIterator[ApiClient]:
    from kcache import ApiClient

    async with ApiClient(fake_apiserver.configuration, discovery_cache=None) as api:
        yield api
