"""Proxies, server names and impersonation, on requests and watches alike."""

import asyncio
import base64
import gc
import socket
import ssl
import warnings
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from kubernetes_asyncio import client

from kcache import ApiClient, ConfigurationError, WsApiClient, load_configuration
from tests.config.support import SECRET, Witness, execute, tunnel_proxy, watcher, whoami, write


def test_no_socket_outlives_a_client_whose_server_has_gone_silent(authority):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*authority.issue("server", hosts="IP:127.0.0.1"))

    def accept():
        connection = tls.wrap_socket(listener.accept()[0], server_side=True)
        connection.recv(1)  # The request has begun. Nothing more is read, and nothing answered.
        return connection

    async def abandon_a_request():
        configuration = client.Configuration(host=f"https://127.0.0.1:{listener.getsockname()[1]}")
        configuration.ssl_ca_cert = str(authority.certificate)
        async with ApiClient(configuration) as api:
            request = asyncio.create_task(whoami(api))
            connection = await asyncio.wrap_future(threads.submit(accept))
            request.cancel()
            await asyncio.wait([request])
        return connection

    gc.collect()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor() as threads,
        warnings.catch_warnings(record=True, action="always") as caught,
        asyncio.run(abandon_a_request()),
    ):
        gc.collect()
    assert [str(each.message) for each in caught] == []


async def test_proxy_with_a_password(witness):
    async with tunnel_proxy(witness.port) as (address, heads):
        cluster = {"proxy-url": f"http://me:p%40ss@{address}"}
        async with ApiClient(
            await load_configuration(witness.kubeconfig({"token": "t"}, **cluster))
        ) as api:
            # The watch is first, and takes its connection with it, so each needs a tunnel.
            assert (await watcher(api), (await whoami(api))["token"]) == (200, "t")
    assert len(heads) == 2
    for head in heads:
        assert head.startswith(f"CONNECT 127.0.0.1:{witness.port} ")
        assert f"Proxy-Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in head
        assert "Bearer" not in head


async def test_a_proxy_s_refusal_does_not_quote_its_password(witness):
    async with tunnel_proxy(witness.port, refuse=True) as (address, _):
        loaded = await load_configuration(
            witness.kubeconfig(), proxy_url=f"http://me:{SECRET}@{address}"
        )
        async with ApiClient(loaded, retries=0) as api:
            with pytest.raises(aiohttp.ClientHttpProxyError, match="407") as caught:
                await whoami(api)
    assert SECRET not in str(caught.value)


async def test_server_name_and_skipped_verification(authority):
    async with Witness(authority, "named", "DNS:api.invalid") as witness:
        async with ApiClient(await load_configuration(witness.kubeconfig()), retries=0) as api:
            with pytest.raises(aiohttp.ClientConnectorCertificateError):
                await whoami(api)
        for loaded in (
            await load_configuration(witness.kubeconfig(**{"tls-server-name": "api.invalid"})),
            await load_configuration(witness.kubeconfig(), insecure_skip_tls_verify=True),
        ):
            async with ApiClient(loaded) as api:
                assert ((await whoami(api))["status"], await watcher(api)) == (200, 200)


async def test_an_intermediate_authority_is_enough_to_trust(authority, tmp_path):
    async with Witness(authority.intermediate(tmp_path)) as witness:
        loaded = await load_configuration(witness.kubeconfig({"token": "t"}))
        async with ApiClient(loaded) as api, WsApiClient(loaded) as sockets:
            assert ((await whoami(api))["status"], await watcher(api)) == (200, 200)
            assert (await execute(sockets))["token"] == "t"


@pytest.mark.parametrize("token", ["t", None])
async def test_netrc_is_not_used(witness, tmp_path, monkeypatch, token):
    netrc = write(tmp_path / "netrc", "machine 127.0.0.1 login someone password other\n")
    monkeypatch.setenv("NETRC", str(netrc))
    loaded = await load_configuration(witness.kubeconfig({"token": token}))
    loaded.trust_env = True
    async with ApiClient(loaded) as api, WsApiClient(loaded) as sockets:
        await whoami(api)
        await watcher(api)
        await execute(sockets)
    assert [seen["token"] for seen in witness.seen] == [token] * 3


@pytest.mark.parametrize("disabled", [True, False])
async def test_disable_compression(witness, disabled):
    loaded = await load_configuration(witness.kubeconfig(**{"disable-compression": disabled}))
    async with ApiClient(loaded) as api:
        await whoami(api)
    assert ("gzip" in witness.headers[0]["Accept-Encoding"]) != disabled


async def test_watches_use_a_session_that_the_user_put_in_place(witness):
    class Detour(aiohttp.TCPConnector):
        uses = 0

        async def connect(self, *arguments, **options):
            Detour.uses += 1
            return await super().connect(*arguments, **options)

    async with ApiClient(await load_configuration(witness.kubeconfig())) as api:
        await watcher(api)
        for kind in (aiohttp.TCPConnector, Detour):
            await api.rest_client.close()
            api.rest_client.pool_manager = aiohttp.ClientSession(
                connector=kind(ssl=False), headers={"Authorization": kind.__name__}
            )
            await watcher(api)
    assert [seen["token"] for seen in witness.seen] == [None, "TCPConnector", "Detour"]
    assert Detour.uses == 1


async def test_impersonation(witness):
    user = {"token": "t", "as": "ann", "as-uid": "7", "as-groups": ["a", "b, c"]}
    user["as-user-extra"] = {"example.com/scopes": ["x", "y"]}
    loaded = await load_configuration(witness.kubeconfig(user))
    async with ApiClient(loaded) as api:
        await whoami(api)
        await watcher(api)
        own = await whoami(api, header_params={"Impersonate-User": "bea"})
    expected = [
        ["Impersonate-User", "ann"],
        ["Impersonate-Uid", "7"],
        ["Impersonate-Group", "a"],
        ["Impersonate-Group", "b, c"],
        ["Impersonate-Extra-example.com%2Fscopes", "x"],
        ["Impersonate-Extra-example.com%2Fscopes", "y"],
    ]
    assert witness.seen[0]["as"] == witness.seen[1]["as"] == expected
    assert own["as"] == [["Impersonate-User", "bea"]]


async def test_a_stock_client_refuses_to_drop_impersonation(witness):
    loaded = await load_configuration(witness.kubeconfig({"token": "t", "as": "ann"}))
    async with client.ApiClient(loaded) as api:
        with pytest.raises(ConfigurationError, match=r"impersonates 'ann'.*kcache.ApiClient"):
            await whoami(api)
    assert witness.seen == []
