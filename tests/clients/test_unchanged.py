"""A program under `install()` cannot tell that kcache is there."""

import asyncio
import gc
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from unittest import mock

import aiohttp
import pytest
import urllib3
import vcr

import kcache
from kcache.host import host
from tests.support import config_map, is_list, until


@pytest.fixture
def cluster(fake_apiserver):
    return fake_apiserver


@pytest.fixture
async def v1(library, installed, connect, other):
    """Of a stock client, whose reads of config maps a cache answers."""
    await other.create_namespaced_config_map("default", config_map("a", v="1"))
    installed(cache=["configmaps"])
    v1 = library.face(connect(kind=library.client.ApiClient))
    await v1.list_namespaced_config_map("default")
    return v1


def client_of(v1):
    return v1.list_node.generated.__self__.api_client


def shape(value):
    """All that a serialiser could find with `type` and `vars`."""
    if isinstance(value, list):
        return list(map(shape, value))
    if not hasattr(value, "openapi_types"):
        return type(value)
    return type(value), [(name, shape(each)) for name, each in vars(value).items()]


async def test_models_and_responses_have_their_stock_types(library, v1):
    async def observe():
        unread = await library.open_watch(client_of(v1))
        unread.close()
        whole = await library._unread(v1.list_namespaced_config_map, "default")
        await library.run(whole.read)
        return type(unread), type(whole), shape(await v1.list_namespaced_config_map("default"))

    cached = await observe()
    assert (kcache.statistics().hits, kcache.statistics().watch_hits) == (3, 1)
    await asyncio.to_thread(kcache.uninstall)
    assert cached == await observe()


async def test_the_pool_is_still_the_librarys(library, v1):
    pool = client_of(v1).rest_client.pool_manager
    assert isinstance(pool, aiohttp.ClientSession if library.is_async else urllib3.PoolManager)
    pool.headers["X-Request-Id"] = "7"
    assert vars(client_of(v1).rest_client)["pool_manager"].headers["X-Request-Id"] == "7"


async def test_no_thread_or_task_shows_even_after_a_log_line(v1, proxy, caplog):
    caplog.set_level(logging.DEBUG, "kcache")
    await until(lambda: proxy.watches)
    proxy.faults.cut_watches()
    await until(lambda: "informer failed" in caplog.text)
    [thread] = {each.thread for each in caplog.records if each.name == "kcache.informers"}
    await until(lambda: thread not in [each.ident for each in threading.enumerate()])
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_server_that_is_off_gives_the_stock_error_at_once(library, installed, connect):
    async def failure(api):
        with pytest.raises((OSError, urllib3.exceptions.MaxRetryError)) as caught:
            await library.face(api).list_namespaced_config_map("default")
        return type(caught.value)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = library.client.Configuration(f"http://127.0.0.1:{closed.getsockname()[1]}")
        settings.api_key = dict.fromkeys(["BearerToken", "authorization"], "Bearer admin")
        expected = await failure(connect(settings, kind=library.client.ApiClient))
        for cache in ("auto", ["configmaps"]):
            own = connect(settings, cache=cache, sync_timeout=600)
            installed(cache=cache, sync_timeout=600)
            assert await failure(connect(settings, kind=library.client.ApiClient)) is expected
            assert await failure(own) is expected
            assert own.statistics().retries.total == kcache.statistics().retries.total == 0
        with pytest.raises(kcache.Error) as caught:
            await library.run(own.lister, "pods")
    assert isinstance(caught.value.__cause__, OSError)


async def test_a_lost_connection_is_retried_as_the_library_sees_fit(library, v1, proxy):
    async def attempts():
        await v1.list_node()  # aiohttp replays only on a connection that it has used before.
        before = len(proxy.requests)
        proxy.faults.disconnect(where=lambda seen: seen.method == "PUT")
        await v1.replace_namespaced_config_map("a", "default", config_map("a"))
        return sum(each.method == "PUT" for each in proxy.requests[before:])

    assert await attempts() == 2
    assert kcache.statistics().retries.total == 0


async def test_a_429_that_outlasts_the_timeout_is_still_a_429(library, v1, proxy):
    proxy.faults.respond(429, headers={"Retry-After": "60"}, where=is_list("nodes"))
    with pytest.raises(library.ApiException, match="429"):
        await v1.list_node(_request_timeout=1)


async def test_a_recorder_gets_every_call_and_none_of_kcaches(v1, proxy, tmp_path):
    await until(lambda: proxy.watches)
    with vcr.use_cassette(str(tmp_path / "cassette.yaml")) as cassette:
        failures = kcache.statistics().informers[0].errors
        proxy.faults.cut_watches()
        await until(lambda: kcache.statistics().informers[0].errors > failures + 1)
        for _ in range(3):
            assert (await v1.read_namespaced_config_map("a", "default")).data == {"v": "1"}
    ours = [each.path for each in cassette.requests if each.uri.startswith(proxy.url)]
    assert ours == ["/api/v1/namespaces/default/configmaps/a"] * 3
    assert kcache.statistics().live_reads == {"hooks": 3}
    gc.collect()


async def test_a_mock_or_a_wrapper_of_the_pools_method_gets_the_call(library, v1):
    pool = client_of(v1).rest_client.pool_manager
    with mock.patch.object(pool, "request", side_effect=LookupError) as mocked:
        with pytest.raises(LookupError):
            await v1.read_namespaced_config_map("a", "default")
        assert pool.request is mocked
    original, seen = pool.request, []
    pool.request = lambda *arguments, **options: seen.append(1) or original(*arguments, **options)
    hits = kcache.statistics().hits
    await v1.read_namespaced_config_map("a", "default")
    assert (seen, kcache.statistics().hits) == ([1], hits)
    pool.request = original
    await v1.read_namespaced_config_map("a", "default")
    assert (seen, kcache.statistics().hits) == ([1], hits + 1)


async def test_a_write_through_the_bare_pool_is_read_back(library, v1, proxy):
    proxy.faults.hold_watches()
    api, body = client_of(v1), json.dumps({"data": {"v": "2"}})
    headers = {"Authorization": "Bearer admin", "Content-Type": "application/merge-patch+json"}
    url = f"{api.configuration.host}/api/v1/namespaces/default/configmaps/a"
    sent = {"data" if library.is_async else "body": body}
    await library.run(api.rest_client.pool_manager.request, "PATCH", url, headers=headers, **sent)
    assert (await v1.read_namespaced_config_map("a", "default")).data == {"v": "2"}


async def test_calls_go_straight_out_while_kcaches_thread_is_stuck(v1, monkeypatch):
    monkeypatch.setattr(host, "_SECONDS_BETWEEN_CHECKS", 0.01)
    monkeypatch.setattr(host, "UNRESPONSIVE_AFTER", 0.05)
    released = threading.Event()
    host.Host.current().post(lambda: released.wait(60))
    try:
        await v1.patch_namespaced_config_map("a", "default", {"data": {"v": "2"}})
        assert (await v1.read_namespaced_config_map("a", "default")).data == {"v": "2"}
    finally:
        released.set()


async def test_watches_go_live_before_descriptors_run_short(library, v1, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda which: (8, 8))
    (await library.open_watch(client_of(v1))).close()
    assert kcache.statistics().live_watches == {"descriptors": 1}


def test_pytest_starts_with_warnings_as_errors(tmp_path):
    (tmp_path / "test_sum.py").write_text("def test_sum(): assert 1 + 1 == 2\n")
    options = ["-Werror", "-o", "asyncio_default_fixture_loop_scope=function"]
    command = [sys.executable, "-c", "import kcache, pytest; exit(pytest.main())", *options]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
