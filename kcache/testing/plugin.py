"""pytest fixtures. pytest loads this for everyone who installs kcache, so imports are deferred."""

from __future__ import annotations

import contextlib
import sys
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


# The rights that the session's requests have needed, as plain tuples, which xdist can send.
_RIGHTS = pytest.StashKey[set[tuple[str, ...]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kcache").addoption
    add(
        "--kcache-real",
        action="store_true",
        help="put a real etcd and kube-apiserver, new for each test, behind fake_apiserver",
    )
    add(
        "--kcache-write-role",
        metavar="PATH",
        help="if all tests pass, write the Roles that their requests need, named after the file",
    )
    add("--kcache-role", metavar="PATH", help="give the tests' clients only this file's Roles")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fake_apiserver(**options): options for FakeApiServer")
    config.addinivalue_line("markers", "kcache_client(**options): options for kcache.ApiClient")
    config.addinivalue_line("markers", "kcache_role(path): give clients only this file's Roles")
    config.stash[_RIGHTS] = set()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    node.config.stash[_RIGHTS].update(getattr(node, "workeroutput", {}).get("kcache_rights", ()))


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    rights, path = session.config.stash[_RIGHTS], session.config.getoption("kcache_write_role")
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["kcache_rights"] = list(rights)
    # A test that failed may have stopped before some of its requests.
    elif rights and exitstatus == pytest.ExitCode.OK:
        from kcache.testing.roles import write_roles

        write_roles(session.config.invocation_params.dir / path, rights)


@pytest.fixture
def fake_apiserver(request: pytest.FixtureRequest) -> Iterator[FakeApiServer]:
    """A running kcache.testing.FakeApiServer, new for each test."""
    config, marker = request.config, request.node.get_closest_marker("kcache_role")
    with _server(request) as server:
        if config.getoption("kcache_write_role"):
            yield server
            config.stash[_RIGHTS].update(map(tuple, server._needs.rights()))
            return
        if path := config.getoption("kcache_role"):
            server.restrict_to(config.invocation_params.dir / path)
        elif marker is not None:
            server.restrict_to(*marker.args, **marker.kwargs)
        yield server


@contextlib.contextmanager
def _server(request: pytest.FixtureRequest) -> Iterator[FakeApiServer]:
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
    from kcache import ApiClient, Auto

    options: dict[str, Any] = {"discovery_cache": None}
    if request.config.getoption("kcache_write_role"):
        # A program can do without the caches that start by themselves, so they earn it no rights.
        options["cache"] = Auto(after_reads=sys.maxsize)
    options |= _options(request, "kcache_client")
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
