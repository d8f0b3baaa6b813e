"""pytest fixtures. pytest loads this for everyone who installs kcache, so imports are deferred."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kcache import ApiClient
    from kcache.testing import FakeApiServer

try:
    from pytest_asyncio import fixture as async_fixture
except ImportError:
    # anyio's plugin, and pytest-asyncio before 0.17, run plain async fixtures.
    async_fixture = pytest.fixture  # type: ignore[assignment]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kcache").addoption(
        "--kcache-real",
        action="store_true",
        help="put a real etcd and kube-apiserver, new for each test, behind fake_apiserver",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fake_apiserver(**options): options for FakeApiServer")
    config.addinivalue_line("markers", "kcache_client(**options): options for kcache.ApiClient")


@pytest.fixture
def fake_apiserver(request: pytest.FixtureRequest) -> Iterator[FakeApiServer]:
    """A running kcache.testing.FakeApiServer, new for each test."""
    options = _options(request, "fake_apiserver")
    if not request.config.getoption("kcache_real"):
        from kcache.testing import FakeApiServer

        with FakeApiServer(**options) as server:
            yield server
        return

    from kcache.testing.proxy import ProxyServer, control_plane_for_proxy

    if fake_only := options.keys() - {"allow_unenforced"}:
        pytest.skip(f"only the fake apiserver takes {', '.join(sorted(fake_only))}")
    with control_plane_for_proxy() as plane, ProxyServer(plane, pytest.skip) as server:
        yield server


@async_fixture
async def kcache_client(
    request: pytest.FixtureRequest, fake_apiserver: FakeApiServer
) -> AsyncIterator[ApiClient]:
    """A kcache.ApiClient connected to `fake_apiserver`."""
    from kcache import ApiClient

    options: dict[str, Any] = {"discovery_cache": None} | _options(request, "kcache_client")
    async with ApiClient(fake_apiserver.configuration, **options) as api:
        yield api


def _options(request: pytest.FixtureRequest, marker: str) -> dict[str, Any]:
    """Those of a test's marker override those of its class and module."""
    options: dict[str, Any] = {}
    for mark in request.node.iter_markers(marker):
        if mark.args:
            raise TypeError(f"pytest.mark.{marker} takes only keyword arguments")
        options = {**mark.kwargs, **options}
    return options
