"""kcache's own requests use the program's aiohttp session, and end with it."""

import asyncio
import gzip
import json
import ssl

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import kcache
from tests.support import config_map, is_watch, until


def hooked_session(hook, seen):
    async def middleware(request, handler):
        seen.append(request.url)
        return await handler(request)

    class Request(aiohttp.ClientRequest):
        async def send(self, connection):
            seen.append(self.url)
            return await super().send(connection)

    async def trace(session, context, parameters):
        seen.append(parameters.url)

    tracing = aiohttp.TraceConfig()
    tracing.on_request_start.append(trace)
    hooks = {"middlewares": (middleware,), "request_class": Request, "trace_configs": [tracing]}
    if hook == "middlewares" and not hasattr(aiohttp, "ClientHandlerType"):
        pytest.skip(f"this aiohttp has no {hook}")
    return aiohttp.ClientSession(**{hook: hooks[hook]})


@pytest.mark.parametrize("hook", ["middlewares", "request_class", "trace_configs"])
async def test_a_caches_watch_passes_the_sessions_hooks(library, connect, proxy, hook):
    api = connect(cache=["configmaps"])
    await api.rest_client.close()
    api.rest_client.pool_manager = hooked_session(hook, seen := [])
    await library.face(api).list_namespaced_config_map("default")
    await until(lambda: proxy.watches)
    assert any("watch" in url.query for url in seen)


async def test_a_session_can_be_replaced_under_a_running_informer(library, connect, other):
    api = connect()
    maps = await api.lister("configmaps")
    await api.rest_client.close()
    api.rest_client.pool_manager = hooked_session("request_class", seen := [])
    await other.create_namespaced_config_map("default", config_map("new"))
    await until(lambda: maps.get("new", "default"))
    assert seen


CLOSERS = {
    "client": lambda api: api.close(),
    "rest client": lambda api: api.rest_client.close(),
    "session": lambda api: api.rest_client.pool_manager.close(),
    "connector": lambda api: api.rest_client.pool_manager.connector.close(),
}


@pytest.mark.parametrize("what", CLOSERS)
async def test_watches_end_however_the_program_closes_its_client(library, connect, proxy, what):
    api = connect(cache=["configmaps"])
    await api.wait_synced()
    served = await library.open_watch(api)
    with kcache.live():
        live = await library.open_watch(api)
    readers = [asyncio.create_task(each.content.readline()) for each in (served, live)]
    await until(lambda: len(proxy.watches) == 2)
    await CLOSERS[what](api)
    await asyncio.gather(*readers, return_exceptions=True)
    await until(lambda: not any(t.get_name().startswith("kcache") for t in asyncio.all_tasks()))
    await until(lambda: not proxy.watches)
    live.close()
    with pytest.raises(kcache.UsageError, match="closed"):
        await library.face(api).list_namespaced_config_map("default")


async def test_watches_starve_no_request(library, connect, proxy):
    configuration = library.configuration(proxy.configuration)
    configuration.connection_pool_maxsize = 2
    api = connect(configuration, cache=None)
    watches = [await library.open_watch(api) for _ in range(5)]
    await library.face(api).create_namespaced_config_map("default", config_map("a"))
    for each in watches:
        async with each:
            assert b"ADDED" in await each.content.readline()
    assert api.rest_client.pool_manager.connector.limit == 2


async def test_a_write_whose_reply_is_lost_is_not_sent_again(library, connect, other, proxy):
    await other.create_namespaced_config_map("default", config_map("a"))
    v1 = library.face(connect(cache=None))
    await v1.list_node()  # aiohttp replays only on a connection that it has used before.
    proxy.faults.disconnect(applied=True, where=lambda seen: seen.method == "DELETE")
    with pytest.raises(aiohttp.ClientConnectionError):
        await v1.delete_namespaced_config_map("a", "default")
    assert len(proxy.seen("delete", "configmaps")) == 1


async def test_a_watch_of_several_gzip_members_loses_nothing(library, connect):
    lines = [json.dumps({"type": "ADDED", "object": {"n": n}}).encode() + b"\n" for n in range(3)]

    async def watch(request):
        if "gzip" not in request.headers["Accept-Encoding"]:
            return web.Response(body=b"".join(lines))
        body = b"".join(map(gzip.compress, lines))
        return web.Response(body=body, headers={"Content-Encoding": "gzip"})

    app = web.Application()
    app.router.add_get("/{path:.*}", watch)
    async with TestServer(app, host="127.0.0.1") as server:
        api = connect(library.client.Configuration(f"http://127.0.0.1:{server.port}"), cache=None)
        response = await library.open_watch(api)
        assert [line async for line in response.content] == lines


async def test_a_served_watch_can_be_read_in_any_way(library, start, other, proxy):
    api, _ = start(cache=["configmaps"])
    await other.create_namespaced_config_map("default", config_map("a", v="x" * 300_000))
    await library.face(api).list_namespaced_config_map("default")
    await until(lambda: proxy.watches)
    before = sum(map(is_watch, proxy.requests))

    async def by_lines(response):
        return b"".join([line async for line in response.content])

    async def by_chunks(response):
        return b"".join([chunk async for chunk in response.content.iter_chunked(1000)])

    async def by_http_chunks(response):
        return b"".join([chunk async for chunk, _ in response.content.iter_chunks()])

    async def read(how):
        async with await library.open_watch(api, timeout_seconds=1) as response:
            return json.loads(await how(response))["object"]["metadata"]["name"]

    ways = [by_lines, by_chunks, by_http_chunks, lambda response: response.read()]
    assert await asyncio.gather(*map(read, ways)) == ["a"] * 4
    assert sum(map(is_watch, proxy.requests)) == before


async def test_a_cancelled_read_of_a_served_watch_loses_no_event(library, start, other):
    api, _ = start(cache=["configmaps"])
    await library.face(api).list_namespaced_config_map("default")
    async with await library.open_watch(api) as response:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(response.content.readline(), 0.01)
        await other.create_namespaced_config_map("default", config_map("a"))
        assert b"ADDED" in await response.content.readline()


@pytest.mark.parametrize("timeout", [0.05, (5.0, 0.05)])
async def test_a_served_watch_heeds_the_request_timeout(library, start, timeout):
    api, _ = start(cache=["configmaps"])
    await library.face(api).list_namespaced_config_map("default")
    async with await library.open_watch(api, _request_timeout=timeout) as response:
        with pytest.raises(TimeoutError):
            await response.content.readline()


async def test_a_cache_lists_again_when_the_session_gets_other_tls_settings(library, connect):
    """They may hold another user's certificate."""
    api = connect(cache=["configmaps"])
    await api.wait_synced()
    old, tls = api.rest_client.pool_manager, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    api.rest_client.pool_manager = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls))
    async with old:
        await library.face(api).list_namespaced_config_map("default")
        assert api.statistics().hits == 0
        await until(lambda: api.statistics().informers[0].lists == 2)
