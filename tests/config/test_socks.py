"""Servers behind a SOCKS5 proxy."""

import asyncio
import contextlib

import aiohttp
import pytest

import kcache
from tests.config.support import SECRET, Witness, execute, watcher, whoami, whole_report

NAME = "api.cluster.invalid"


@contextlib.asynccontextmanager
async def socks_proxy(port, password=None):
    """A proxy that leads to one loopback port only. Yields its address, and the hosts asked for."""
    hosts, handlers = [], []

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def serve(reader, writer):
        async def skip_and_read_field(count):
            return await reader.readexactly((await reader.readexactly(count + 1))[-1])

        handlers.append(asyncio.current_task())
        await skip_and_read_field(1)
        writer.write(b"\5\2" if password else b"\5\0")
        if password:
            login = await skip_and_read_field(1), await skip_and_read_field(0)
            if login != (b"me", password.encode()):
                writer.write(b"\1\1")
                return writer.close()
            writer.write(b"\1\0")
        host = await skip_and_read_field(4)
        hosts.append(f"{host.decode()}:{int.from_bytes(await reader.readexactly(2))}")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"\5\0\0\1" + bytes(6))
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", hosts
        await asyncio.gather(*handlers)


@pytest.mark.parametrize("source", ["variable", "kubeconfig"])
@pytest.mark.parametrize(
    ("start", "password"), [("socks5://", None), ("socks5h://me:a%3Ab@", "a:b")]
)
async def test_requests_watches_and_exec_go_through_it(
    authority, monkeypatch, source, start, password
):
    certificate, key = authority.issue("carol")
    user = {"token": "t", "client-certificate": certificate, "client-key": key}
    async with (
        Witness(authority, "behind-socks", "DNS:inner.invalid") as witness,
        socks_proxy(witness.port, password) as (address, hosts),
    ):
        cluster = {"server": f"https://{NAME}:6443", "tls-server-name": "inner.invalid"}
        if source == "variable":
            monkeypatch.setenv("HTTPS_PROXY", start + address)
        else:
            cluster["proxy-url"] = start + address
        loaded = await kcache.load_configuration(witness.kubeconfig(user, **cluster))
        async with kcache.ApiClient(loaded, cache=None) as api, kcache.WsApiClient(loaded) as ws:
            await whoami(api)
            await watcher(api)
            await execute(ws)
    assert [(seen["token"], seen["certificate"]) for seen in witness.seen] == [("t", "carol")] * 3
    assert set(hosts) == {f"{NAME}:6443"}


@pytest.mark.parametrize(
    ("password", "error", "text"),
    [
        ("other", aiohttp.ClientProxyConnectionError, "through the SOCKS proxy: .*authentication"),
        (SECRET, aiohttp.ClientConnectorCertificateError, "mismatch"),
    ],
)
async def test_failures_are_aiohttps_and_quote_no_password(witness, password, error, text):
    async with socks_proxy(witness.port, password) as (address, _):
        cluster = {"server": f"https://{NAME}", "proxy-url": f"socks5://me:{SECRET}@{address}"}
        loaded = await kcache.load_configuration(witness.kubeconfig(**cluster))
        async with kcache.ApiClient(loaded, cache=None, retries=0) as api:
            with pytest.raises(error, match=text) as caught:
                await whoami(api)
    assert SECRET not in whole_report(caught.value)


async def test_the_synchronous_clients_listers_go_through_it(fake_apiserver):
    official = pytest.importorskip("kubernetes.client")
    if not hasattr(official.rest, "is_socks_proxy_url"):
        pytest.skip("this release of kubernetes cannot use a SOCKS proxy")

    def namespaces(proxy):
        configuration = official.Configuration(host=f"http://{NAME}")
        configuration.proxy = proxy
        with kcache.kubernetes.ApiClient(configuration, "Authorization", "Bearer admin") as api:
            return [each.metadata.name for each in api.lister("namespaces").list()]

    port = int(fake_apiserver.url.rpartition(":")[2])
    async with socks_proxy(port, "a:b") as (address, hosts):
        assert "default" in await asyncio.to_thread(namespaces, f"socks5h://me:a%3Ab@{address}")
    assert set(hosts) == {f"{NAME}:80"}
