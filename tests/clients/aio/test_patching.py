"""What `kcache.install()` does to the stock classes of the async libraries."""

import asyncio
import inspect
import shutil
from unittest import mock

import aiohttp
import pytest

import kcache
from kcache.clients.aiohttp_shim import tls_of
from tests.config.support import Authority
from tests.support import config_map, names


@pytest.fixture
async def warm(library, installed, connect, other):
    """Makes stock clients, after one has filled the installed cache."""
    await other.create_namespaced_config_map("default", config_map("a"))
    installed(cache=["configmaps"])

    def make(kind=library.client.ApiClient):
        return connect(kind=kind)

    await library.face(make()).list_namespaced_config_map("default")
    return make


async def test_uninstall_restores_every_method(library, installed, connect):
    owners = [library.client.ApiClient, library.client.rest.RESTClientObject]
    before = [inspect.getmembers(owner, inspect.isfunction) for owner in owners]
    installed(cache=None)
    await library.face(connect(kind=library.client.ApiClient)).list_node()
    assert [inspect.getmembers(owner, inspect.isfunction) for owner in owners] != before
    assert inspect.iscoroutinefunction(owners[1].close)
    kcache.uninstall()
    assert [inspect.getmembers(owner, inspect.isfunction) for owner in owners] == before


async def test_a_subclass_keeps_its_own_decoding(library, warm):
    class Plain(library.client.ApiClient):
        def _ApiClient__deserialize_model(self, data, klass):
            return data

    before = kcache.statistics().hits
    listed = await library.face(warm(Plain)).list_namespaced_config_map("default")
    assert (names(listed["items"]), kcache.statistics().hits) == (["a"], before + 1)


async def test_a_mocked_session_gets_the_call(library, warm):
    api = warm()
    await api.rest_client.close()
    api.rest_client.pool_manager = mock.AsyncMock()
    api.rest_client.pool_manager.request.side_effect = LookupError("from the mock")
    with pytest.raises(LookupError, match="from the mock"):
        await library.face(api).list_namespaced_config_map("default")


async def test_a_closed_client_fails_as_in_stock_and_disturbs_no_other(library, warm, other):
    closed, kept = warm(), warm()
    watches = [await library.open_watch(each) for each in (closed, kept)]
    for each in watches:
        await each.content.readline()
    waiting = asyncio.ensure_future(watches[0].content.readline())
    await asyncio.sleep(0)
    await closed.close()
    with pytest.raises(aiohttp.ClientConnectionError):
        await waiting
    with pytest.raises(RuntimeError, match="Session is closed"):
        await library.face(closed).list_namespaced_config_map("default")
    await other.create_namespaced_config_map("default", config_map("b"))
    assert b'"b"' in await watches[1].content.readline()


async def test_a_served_watch_goes_on_from_the_server_after_uninstall(library, warm, other):
    method = library.face(warm()).list_namespaced_config_map
    async with library.watch(method, "default") as next_event:
        assert (await next_event())["object"].metadata.name == "a"
        kcache.uninstall()
        await other.create_namespaced_config_map("default", config_map("b"))
        assert (await next_event())["object"].metadata.name == "b"


async def test_clients_share_by_the_certificate_that_they_were_made_with(
    library, installed, connect, tmp_path
):
    """One Configuration, and one pair of paths, make clients for two users before any call."""
    authority = Authority(tmp_path)
    installed(cache=None)
    configuration = library.client.Configuration("https://127.0.0.1:1")
    configuration.cert_file = str(tmp_path / "user.crt")
    configuration.key_file = str(tmp_path / "user.key")
    clients = []
    for name in ("carol", "dave", "carol"):
        certificate, key = authority.issue(name)
        shutil.copy(certificate, configuration.cert_file)
        shutil.copy(key, configuration.key_file)
        clients.append(connect(configuration, kind=library.client.ApiClient))
    for api in clients:
        with pytest.raises(aiohttp.ClientConnectorError):
            await library.face(api).list_node()
    first, second, third = (tls_of(api.rest_client.pool_manager) for api in clients)
    assert first == third != second


async def test_a_client_of_kcaches_keeps_its_own_engine(library, warm, connect):
    before, api = kcache.statistics(), connect(cache=None)
    await library.face(api).list_namespaced_config_map("default")
    assert (api.statistics().live_reads, kcache.statistics().hits) == (
        {"not_cached": 1},
        before.hits,
    )
