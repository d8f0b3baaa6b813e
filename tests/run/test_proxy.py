"""The proxy of `kcache run`, as an HTTP client sees it."""

import asyncio
import contextlib
import gzip
import json
import os
import ssl
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes_asyncio.client import CoreV1Api

import kcache
from kcache.host import session
from kcache.proxy import replies, server
from kcache.proxy.run import serving
from kcache.testing.access import ADMIN, write_kubeconfig
from tests.support import MERGE, config_map, other, proxy, stock, until  # noqa: F401

PROTOBUF = "application/vnd.kubernetes.protobuf"
TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io"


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

    async def connect(self):
        port = int(self.found["url"].rpartition(":")[2])
        return await asyncio.open_connection("127.0.0.1", port, ssl=self.tls)

    @contextlib.asynccontextmanager
    async def raw(self, target, *headers):
        reader, writer = await self.connect()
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
    async def stand_in(url, **user):
        cluster = {"name": "c", "cluster": {"server": f"{url}/clusters/one"}}
        context = {"name": "c", "context": {"cluster": "c", "user": "u"}}
        users = [{"name": "u", "user": user or {"token": "real"}}]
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
    table = await client.get(maps, Accept=TABLE)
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


async def test_a_burst_of_watches_waits_for_the_cache_that_it_earns(fake_apiserver, monkeypatch):
    monkeypatch.setattr("kcache.engine.automatic.planner.BURST_WAIT", 60)
    async with connected(fake_apiserver.kubeconfig) as client, contextlib.AsyncExitStack() as stack:
        opening = (client.session.get("/api/v1/pods?watch=1") for _ in range(20))
        await asyncio.gather(*map(stack.enter_async_context, opening))
        assert len(fake_apiserver.requests.matching(verb="watch")) <= kcache.Auto().after_reads + 1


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
    assert (await client.get(maps, Long="x" * server.MOST_HEADER_BYTES * 2)).status == 400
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


async def test_the_older_form_of_discovery_costs_one_request_a_pass(fake_apiserver):
    async with connected(fake_apiserver.kubeconfig) as client:
        for _ in range(2):
            fake_apiserver.requests.clear()
            groups = (await (await client.get("/apis")).json())["groups"]
            for each in groups:
                assert (await client.get(f"/apis/{each['preferredVersion']['groupVersion']}")).ok
    assert len(fake_apiserver.requests) <= 2 < len(groups)


@pytest.mark.since(28, "SelfSubjectReview")
async def test_a_review_of_the_proxys_token_names_the_real_user(client):
    async def review(token):
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        body = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview"}
        async with client.session.post(path, json=body | {"spec": {"token": token}}) as reply:
            return (await reply.json()).get("status", {})

    assert (await review(client.found["token"]))["user"]["username"] == "admin"
    assert "admin" not in str(await review("another"))


@contextlib.asynccontextmanager
async def dripping(stand_in, first):
    """A proxy whose server sends this much of each reply at once, and cuts it when told to."""
    cut = asyncio.Event()

    async def answer(request):
        if request.path.endswith("/version"):
            return web.Response()
        reply = web.StreamResponse(status=101 if "Upgrade" in request.headers else 200)
        await reply.prepare(request)
        with contextlib.suppress(ConnectionError):
            await reply.write(first)
            await cut.wait()
        if request.transport is not None:
            request.transport.close()
        return reply

    async with RawTestServer(answer) as upstream, stand_in(upstream.make_url("")) as client:
        try:
            yield client, cut
        finally:
            cut.set()


@pytest.mark.parametrize(("accept", "size"), [(TABLE, 1), (PROTOBUF, 1), ("*/*", 2000)])
async def test_what_no_cache_could_answer_or_is_large_streams(stand_in, monkeypatch, accept, size):
    monkeypatch.setattr(session, "MOST_READ_AHEAD", 1000)
    async with (
        dripping(stand_in, b"x" * size) as (client, cut),
        client.session.get("/api/v1/pods", headers={"Accept": accept}) as reply,
    ):
        assert await reply.content.readexactly(size) == b"x" * size
        cut.set()
        with pytest.raises(aiohttp.ClientError):
            await reply.read()


@pytest.mark.parametrize("upgrade", [[], ["Upgrade: SPDY/3.1", "Connection: Upgrade"]])
async def test_long_replies_and_tunnels_leave_connections_for_others(
    stand_in, upgrade, monkeypatch
):
    async def load(*arguments, **options):
        configuration = await kcache.load_configuration(*arguments, **options)
        configuration.connection_pool_maxsize = 2
        return configuration

    monkeypatch.setattr("kcache.proxy.run.load_configuration", load)
    async with dripping(stand_in, b"x") as (client, _), contextlib.AsyncExitStack() as stack:
        for _ in range(3):
            request = client.raw("GET /api/v1/namespaces/a/pods/b/proxy/", *upgrade)
            reader, _ = await stack.enter_async_context(request)
            await reader.readline()
        assert (await client.get("/version")).ok


@pytest.mark.parametrize("accept", [TABLE, "*/*"])
async def test_no_read_is_older_than_a_reply_that_streamed(
    proxy,  # noqa: F811
    maps,
    other,  # noqa: F811
    namespace,
    tmp_path,
    monkeypatch,
    accept,
):
    monkeypatch.setattr(session, "MOST_READ_AHEAD", 10)
    token = proxy.upstream.api_key["BearerToken"].removeprefix("Bearer ")
    write_kubeconfig(kubeconfig := tmp_path / "kubeconfig", proxy.url, {ADMIN: token})
    async with connected(kubeconfig) as client:
        await until(lambda: client.is_hit(maps))  # Lists that streamed have paid for the cache.
        with proxy.faults.hold_watches():
            await other.patch_namespaced_config_map("a", namespace, {"data": {"v": "1"}})
            await client.get("/api/v1/configmaps", Accept=accept)
            assert (await (await client.get(maps)).json())["items"][0]["data"] == {"v": "1"}


async def test_polling_a_table_makes_no_other_read_wait_for_a_list(fake_apiserver, monkeypatch):
    monkeypatch.setenv("KCACHE", "namespaces")
    async with connected(fake_apiserver.kubeconfig) as client:
        await until(lambda: client.is_hit("/api/v1/namespaces"))
        for _ in range(3):
            await client.get("/api/v1/namespaces", Accept=TABLE)
            assert [await client.is_hit("/api/v1/namespaces") for _ in "ab"] == [False, True]


async def test_clients_that_do_not_read_hold_bounded_memory_and_no_other_back(
    fake_apiserver, monkeypatch
):
    monkeypatch.setenv("KCACHE", "configmaps")
    monkeypatch.setattr(replies, "MOST_HELD_BYTES", 1)
    monkeypatch.setattr(server, "Memory", lambda memory=replies.Memory(): memory)  # noqa: B008
    kind, path = {"apiVersion": "v1", "kind": "ConfigMap"}, "/api/v1/namespaces/default/configmaps"
    # Together, more than the kernel's buffers take.
    fake_apiserver.objects.seed(*(kind | config_map(f"n{n}", v="x" * 10**6) for n in range(12)))
    async with connected(fake_apiserver.kubeconfig) as client:
        await until(lambda: client.is_hit(path))
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(3):
                reader, _ = await stack.enter_async_context(client.raw(f"GET {path}"))
                await reader.readline()
            assert 12e6 < server.Memory().held < 13e6
            assert len((await (await client.get(path)).json())["items"]) == 12
            assert [await client.is_hit(f"{path}?labelSelector=a") for _ in "ab"] == [False, True]
        await until(lambda: server.Memory().held == 0)
        monkeypatch.setattr(replies, "SECONDS_TO_TAKE_REPLY", 0.01)
        async with client.raw(f"GET {path}") as (reader, _):
            await reader.readline()
            await until(lambda: server.Memory().held == 0)


async def test_a_pods_own_encoding_is_left_alone(stand_in):
    async def answer(request):
        if "Accept-Encoding" not in request.headers:
            return web.Response(body=b"plain")
        return web.Response(body=packed, headers={"Content-Encoding": "gzip"})

    packed, target = gzip.compress(b"packed"), "GET /api/v1/namespaces/a/services/b/proxy/"
    async with RawTestServer(answer) as upstream, stand_in(upstream.make_url("")) as client:
        async with client.raw(target) as (reader, _):
            assert b"Content-Length: 5" in await reader.readuntil(b"plain")
        async with client.raw(target, "Accept-Encoding: gzip") as (reader, _):
            assert b"Content-Encoding: gzip" in await reader.readuntil(packed)


async def test_a_write_may_expect_100_and_is_never_tunnelled(client, maps):
    body = json.dumps(config_map("b")).encode()
    headers = "Expect: 100-continue", "Upgrade: h2c", "Content-Type: application/json"
    async with client.raw(f"POST {maps}", f"Content-Length: {len(body)}", *headers) as ends:
        assert b" 100 " in await ends[0].readuntil(b"\r\n\r\n")
        ends[1].write(body)
        head = await ends[0].readuntil(b"\r\n\r\n")
    assert b" 201 " in head and b"Connection: close" not in head


async def test_only_a_connection_that_shows_the_token_may_stay(fake_apiserver, monkeypatch):
    async with (
        connected(fake_apiserver.kubeconfig) as client,
        client.raw("GET /api/v1/pods?watch=1") as (watch, _),
    ):
        await watch.readline()
        monkeypatch.setattr(server, "SECONDS_TO_SHOW_TOKEN", 0.01)
        reader, writer = await client.connect()
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            assert await reader.read() == b""


async def test_the_real_token_is_renewed(stand_in, tmp_path):
    async def answer(request):
        is_current = request.headers["Authorization"] == f"Bearer {token.read_text()}"
        return web.Response(status=200 if is_current else 401)

    (token := tmp_path / "token").write_text("old")
    async with (
        RawTestServer(answer) as upstream,
        stand_in(upstream.make_url(""), tokenFile=str(token)) as client,
    ):
        assert (await client.get("/version")).ok
        token.write_text("renewed")
        assert (await client.get("/version")).ok


async def test_kcaches_own_client_keeps_no_second_cache(client, maps, namespace, monkeypatch):
    for name in ("KUBECONFIG", "KCACHE_PROXY_FILE"):
        monkeypatch.setenv(name, client.environment[name])
    configuration = await kcache.load_configuration()
    async with kcache.ApiClient(configuration, cache=["auto", "configmaps"]) as api:
        for _ in range(10):
            await CoreV1Api(api).list_namespaced_config_map(namespace)
        assert (api.statistics().hits, api.statistics().informers) == (0, ())
