"""The proxy of `kcache run`, as an HTTP client sees it."""

import asyncio
import contextlib
import json
import os
import ssl
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kcache.proxy import server
from kcache.proxy.run import serving
from tests.support import MERGE, config_map, other, stock, until  # noqa: F401

PROTOBUF = "application/vnd.kubernetes.protobuf"


@contextlib.asynccontextmanager
async def connected(kubeconfig):
    """A session that has the proxy's token, with `.tls` and `.found` for the rest."""
    async with serving(kubeconfig and str(kubeconfig), None) as environment:
        found = json.loads(Path(environment["KCACHE_PROXY_FILE"]).read_text())  # noqa: ASYNC240
        tls = ssl.create_default_context(cadata=found["authority"])
        async with aiohttp.ClientSession(
            found["url"],
            headers={"Authorization": f"Bearer {found['token']}"},
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),
        ) as session:
            yield Client(session, tls, found, environment)


class Client:
    def __init__(self, session, tls, found, environment):
        self.session, self.tls, self.found, self.environment = session, tls, found, environment

    async def get(self, path, **headers):
        async with self.session.get(path, headers=headers) as reply:
            await reply.read()
            return reply

    async def is_hit(self, path, **headers):
        return "X-Kcache-Source" in (await self.get(path, **headers)).headers

    @contextlib.asynccontextmanager
    async def raw(self, target, *headers):
        port = int(self.found["url"].rpartition(":")[2])
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=self.tls)
        lines = [f"{target} HTTP/1.1", f"Authorization: Bearer {self.found['token']}", *headers]
        writer.write("\r\n".join([*lines, "Host: elsewhere.invalid", "", ""]).encode())
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


@pytest.fixture
async def client(cluster):
    async with connected(cluster.kubeconfig) as client:
        yield client


@pytest.fixture
async def maps(other, namespace):  # noqa: F811
    await other.create_namespaced_config_map(namespace, config_map("a", v="0"))
    return f"/api/v1/namespaces/{namespace}/configmaps"


@pytest.fixture
def stand_in(tmp_path):
    """Makes a proxy for a server whose URL has a path, as behind a gateway."""

    @contextlib.asynccontextmanager
    async def stand_in(url):
        cluster = {"name": "c", "cluster": {"server": f"{url}/clusters/one"}}
        context = {"name": "c", "context": {"cluster": "c", "user": "u"}}
        users = [{"name": "u", "user": {"token": "real"}}]
        config = {"current-context": "c", "clusters": [cluster], "contexts": [context]}
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config | {"users": users}))
        async with connected(path) as client:
            yield client

    return stand_in


async def test_reads_are_cached_and_show_every_write(client, maps):
    await until(lambda: client.is_hit(f"{maps}/a?timeout=32s", Accept=f"{PROTOBUF}, */*"))
    for value in map(str, range(20)):
        body = json.dumps({"data": {"v": value}})
        async with client.session.patch(f"{maps}/a", data=body, headers={"Content-Type": MERGE}):
            assert (await (await client.get(f"{maps}/a")).json())["data"] == {"v": value}


async def test_what_a_cache_cannot_answer_is_the_servers(client, maps):
    await until(lambda: client.is_hit(maps))
    table = await client.get(maps, Accept="application/json;as=Table;v=v1;g=meta.k8s.io")
    assert (await table.json())["kind"] == "Table"
    assert not await client.is_hit(maps, **{"Impersonate-User": "alice"})
    assert not await client.is_hit(maps, **{"Cache-Control": "no-cache"})
    assert (await client.get(f"{maps}/absent")).status == 404


async def test_many_watches_get_each_event_although_one_never_reads(client, maps, other, namespace):  # noqa: F811
    await until(lambda: client.is_hit(maps))
    watches = [await client.session.get(f"{maps}?watch=true") for _ in range(30)]
    assert all("X-Kcache-Source" in each.headers for each in watches)
    for number in range(10):
        await other.create_namespaced_config_map(
            namespace, config_map(f"n{number}", v="x" * 30_000)
        )
    for each in watches[1:]:
        assert [json.loads(await each.content.readline())["type"] for _ in range(11)] == [
            "ADDED"
        ] * 11
    for each in watches:
        each.close()


@pytest.mark.parametrize("authorization", ["", "Bearer admin", "Bearer é"])
async def test_only_the_token_gets_in(client, maps, authorization):
    assert (await client.get(maps, Authorization=authorization)).status == 401


async def test_the_private_folder_holds_no_real_credential_and_is_removed(stand_in):
    async with stand_in("http://127.0.0.1:1") as client:
        folder = Path(client.environment["KCACHE_PROXY_FILE"]).parent
        files = [each for each in folder.rglob("*") if each.is_file()]
        assert folder.stat().st_mode & 0o077 == 0
        assert not any('"real"' in each.read_text() for each in files)
        assert os.path.isfile(client.environment["KUBECONFIG"])  # noqa: ASYNC240
        assert (await client.get("/api/v1/pods")).status == 502
    assert not folder.exists()


async def test_a_request_passes_untouched_and_only_to_the_one_server(stand_in):
    seen = []

    async def record(request):
        seen.append((request.raw_path, request.headers, await request.read()))
        return web.Response(status=302, headers={"Location": "http://127.0.0.1:1/"}, body=b"\xff")

    async with RawTestServer(record) as upstream, stand_in(upstream.make_url("")) as client:
        target = "/api/v1/namespaces/a/secrets?x=%2f+%20&x"
        headers = f"Content-Type: {PROTOBUF}", "Content-Length: 4", "X-A: 1", "X-A: 2"
        async with client.raw(f"POST http://elsewhere.invalid{target}", *headers) as (
            reader,
            writer,
        ):
            writer.write(b"k8s\0")
            assert (await reader.readuntil(b"\xff")).startswith(b"HTTP/1.1 302")
        for escape in ("/../two/api", "/api/%2e%2e/%2E%2E/two", "/api/..%2f..%2ftwo"):
            async with client.raw(f"GET {escape}") as (reader, _):
                assert b" 400 " in await reader.readline()
    ((path, headers, body),) = seen
    assert (path, body) == (f"/clusters/one{target}", b"k8s\0")
    assert (headers.getall("X-A"), headers.getall("Authorization")) == (["1", "2"], ["Bearer real"])


async def test_limits_are_refused(client, maps, monkeypatch):
    monkeypatch.setattr(server, "MOST_BODY_BYTES", 1000)
    async with client.session.post(maps, data=b"x" * 2000) as reply:
        assert reply.status == 413
    monkeypatch.setattr(server, "MOST_CONNECTIONS", 0)
    with contextlib.suppress(ConnectionError):
        async with client.raw(f"GET {maps}") as (reader, _):
            assert await reader.read() == b""


@pytest.mark.parametrize("protocol", ["SPDY/3.1", "websocket"])
@pytest.mark.parametrize("status", [101, 403])
async def test_an_upgrade_carries_bytes_both_ways_only_if_it_is_granted(stand_in, protocol, status):
    heads, ended = [], asyncio.Event()

    async def kubelet(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 %d X\r\nUpgrade: %s\r\n\r\nhello" % (status, protocol.encode()))
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while chunk := await reader.read(65536):
                heads.append(len(chunk))
                writer.write(chunk)
                await writer.drain()
        ended.set()

    async with await asyncio.start_server(kubelet, "127.0.0.1", 0) as upstream:
        url = f"http://127.0.0.1:{upstream.sockets[0].getsockname()[1]}"
        target, upgrade = "POST /api/v1/namespaces/a/pods/b/exec?command=sh", f"Upgrade: {protocol}"
        async with stand_in(url) as client:
            async with client.raw(target, upgrade, "Connection: Upgrade") as (reader, writer):
                head = await reader.readuntil(b"hello")
                writer.write(payload := os.urandom(3_000_000) if status == 101 else b"more")
                if status == 101:
                    assert await reader.readexactly(len(payload)) == payload
                await writer.drain()
            await ended.wait()
    assert heads[0].startswith(b"POST /clusters/one/api/v1/namespaces/a/pods/b/exec?command=sh ")
    assert b"Bearer real" in heads[0]
    assert (b"Connection: close" in head, len(heads) == 1) == (status == 403, status == 403)


@pytest.fixture
def empty_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("KCACHE_DISCOVERY_CACHE", str(tmp_path / "documents"))


@pytest.mark.usefixtures("empty_disk")
async def test_schemas_are_kept_from_one_run_to_the_next(stand_in):
    seen = []

    async def answer(request):
        seen.append((path := request.path_qs.partition("/openapi")[2], request.if_none_match))
        headers = {} if path == "/v3" else {"ETag": '"1"'}
        headers |= {"Cache-Control": "public, immutable"} if "hash" in path else {}
        if request.if_none_match:
            return web.Response(status=304, headers=headers)
        return web.Response(text=path, headers=headers)

    async def run(*paths):
        seen.clear()
        async with stand_in(upstream.make_url("")) as client:
            for own_copy in ({}, {"If-Modified-Since": "Thu, 01 Jan 2026 00:00:00 GMT"}):
                for path in paths:
                    assert await (await client.get(f"/openapi{path}", **own_copy)).text() == path
        return [(path, bool(condition)) for path, condition in seen]

    async with RawTestServer(answer) as upstream:
        paths = "/v3", "/v3/api/v1?hash=A", "/v2"
        assert await run(*paths) == [(path, False) for path in paths]
        assert await run(*paths) == [("/v3", False), ("/v2", True)]
        assert await run("/v3/api/v1?hash=B") == [("/v3/api/v1?hash=B", False)]


@pytest.mark.usefixtures("empty_disk")
async def test_documents_are_kept_and_revalidated(stand_in):
    seen = []

    async def answer(request):
        seen.append(
            (request.path.removeprefix("/clusters/one"), "If-None-Match" in request.headers)
        )
        return web.Response(
            status=304 if seen[-1][1] else 200,
            body=None if seen[-1][1] else b"{}",
            headers={"ETag": '"1"'},
        )

    async with RawTestServer(answer) as upstream, stand_in(upstream.make_url("")) as client:
        accept = {"Accept": "application/json;g=apidiscovery.k8s.io"}
        for path in ["/openapi/v3", "/apis"] * 2:
            assert await (await client.get(path, **accept)).text() == "{}"
    assert seen == [("/openapi/v3", False), ("/apis", False), ("/apis", True)]
