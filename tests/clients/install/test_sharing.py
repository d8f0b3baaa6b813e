"""Stock clients share caches after `install()`, and are never the worse for it."""

import asyncio
import contextlib
import logging

import pytest
from kubernetes_asyncio import client, watch

import kcache
from kcache.engine.engine import Engine
from kcache.host import engines
from tests.clients.install.support import PACKAGES, Library, lists
from tests.support import until


async def test_clients_share_one_cache_until_uninstall(install, on_fake, fake_apiserver):
    before = dict(vars(on_fake.client.ApiClient))
    install()
    await on_fake.write("default")
    await on_fake.warm("default")
    fake_apiserver.requests.clear()
    for _ in range(5):
        assert (await on_fake.read("default")).data == {"value": "1"}
    assert not fake_apiserver.requests.matching(verb=["get", "list"])
    assert lists() == 1

    kcache.uninstall()
    await until(lambda: not fake_apiserver.watches)
    await on_fake.read("default")
    assert len(fake_apiserver.requests.matching(verb="get")) == 1
    assert dict(vars(on_fake.client.ApiClient)) == before
    assert kcache.statistics().hits == 0


async def test_a_subclass_keeps_its_own_call_api(install, on_fake):
    calls = []

    class Counting(on_fake.client.ApiClient):
        def call_api(self, *arguments, **options):
            calls.append(arguments)
            return super().call_api(*arguments, **options)

    install(cache=["configmaps"])
    await on_fake.write("default", kind=Counting)
    await on_fake.warm("default")
    assert await on_fake.is_hit("default", kind=Counting)
    assert len(calls) == 2


@pytest.mark.parametrize("writing", PACKAGES)
@pytest.mark.parametrize("token", ["admin", None])
async def test_a_write_is_read_back_in_every_library(
    install, on_fake, fake_apiserver, writing, token
):
    install(cache=["configmaps"])
    await on_fake.write("default")
    await on_fake.warm("default")
    with fake_apiserver.faults.hold_watches():
        body = {"metadata": {"name": "a"}, "data": {"value": "2"}}
        writer = Library(writing, fake_apiserver)
        await writer.call("replace_namespaced_config_map", "a", "default", body, token=token)
        assert (await on_fake.read("default")).data == {"value": "2"}


async def test_all_event_loops_share_one_cache(install, fake_apiserver):
    library = Library("kubernetes_asyncio", fake_apiserver)
    install(cache=["configmaps"])
    await library.write("default")
    await library.warm("default")

    async def elsewhere():
        await library.warm("default")
        assert asyncio.all_tasks() == {asyncio.current_task()}

    await asyncio.to_thread(asyncio.run, elsewhere())
    assert lists() == len(kcache.statistics().informers) == 1
    assert kcache.statistics().hits == 2
    assert await library.is_hit("default")


async def test_an_unused_engine_is_closed_and_its_totals_kept(
    install, on_fake, fake_apiserver, monkeypatch
):
    monkeypatch.setattr(engines, "_SECONDS_BETWEEN_SWEEPS", 0)
    install(cache=kcache.Auto(idle_timeout=1))
    await on_fake.write("default")
    await on_fake.warm("default")
    await until(lambda: not kcache.statistics().informers and not fake_apiserver.watches)
    closed, close, hits = [], Engine.close, kcache.statistics().hits
    monkeypatch.setattr(Engine, "close", lambda engine: closed.append(engine) or close(engine))
    monkeypatch.setattr(engines, "_IDLE_SECONDS", 0)
    await on_fake.read("default")
    await until(lambda: closed)
    assert kcache.statistics().hits == hits > 0


async def test_a_cache_that_is_refused_does_not_fail_a_read(
    install, on_fake, fake_apiserver, capsys
):
    await on_fake.write("default")
    fake_apiserver.faults.respond(403, verb=["list", "watch"], times=None)
    install(cache=["configmaps"])
    for _ in range(2):
        assert (await on_fake.read("default")).data == {"value": "1"}
    assert kcache.statistics().live_reads == {"refused": 2}
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("kcache: cannot list and watch configmaps in all namespaces")


@pytest.mark.parametrize("sent", [False, True])
async def test_a_fault_in_kcache_fails_no_call_and_repeats_no_write(
    install, on_fake, fake_apiserver, monkeypatch, caplog, sent
):
    handle = Engine.handle

    async def broken(engine, request, sender):
        if sent:
            await handle(engine, request, sender)
        raise KeyError("a bug")

    install()
    monkeypatch.setattr(Engine, "handle", broken)
    assert (await on_fake.write("default")).data == {"value": "1"}
    assert (await on_fake.read("default")).data == {"value": "1"}
    assert len(fake_apiserver.requests.matching(verb="create")) == 1
    (warning,) = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert "KeyError: 'a bug'" in logging.Formatter().format(warning)


async def test_a_lost_reply_fails_a_write_as_in_stock(install, on_fake, fake_apiserver):
    errors = []
    for name in ("stock", "installed"):
        fake_apiserver.faults.disconnect(applied=True, verb="create")
        with pytest.raises(Exception, match=r"(?i)disconnected") as caught:
            await on_fake.write("default", name)
        errors.append(type(caught.value))
        install()
    assert errors[0] is errors[1]
    assert len(fake_apiserver.requests.matching(verb="create")) == 2


async def test_bad_options_leave_the_installation_as_it_was(install, on_fake):
    install(cache=["configmaps"])
    await on_fake.write("default")
    await on_fake.warm("default")
    with pytest.raises(ValueError, match="max_staleness"):
        install(max_staleness=-1)
    with pytest.raises(TypeError, match="cach"):
        install(cach="auto")
    assert await on_fake.is_hit("default")


async def test_a_client_made_before_install_is_served(install, on_fake):
    await on_fake.write("default")
    async with on_fake.connect() as api:
        await on_fake.read("default", api=api)
        install(cache=["configmaps"])
        await on_fake.warm("default", api=api)
        assert await on_fake.is_hit("default")
    assert lists() == 1


async def test_a_subclass_keeps_its_own_decoding(install, on_fake):
    class Raw(on_fake.client.ApiClient):
        def _ApiClient__deserialize(self, data, kind):
            return data

    await on_fake.write("default")
    expected = await on_fake.read("default", kind=Raw)
    install(cache=["configmaps"])
    await on_fake.warm("default", kind=Raw)
    assert await on_fake.read("default", kind=Raw) == expected
    assert expected["data"] == {"value": "1"}


async def test_a_kcache_client_keeps_its_own_options(install, fake_apiserver):
    install(cache=["namespaces"])
    async with kcache.ApiClient(fake_apiserver.configuration, cache=None) as api:
        await client.CoreV1Api(api).read_namespace("default")
    assert [each.verb for each in fake_apiserver.requests] == ["get"]
    assert kcache.statistics().requests.total == 0


async def test_closing_one_client_ends_no_watch_of_another(install, fake_apiserver):
    library = Library("kubernetes_asyncio", fake_apiserver)
    install(cache=["configmaps"])
    await library.write("default")

    def follow(api):
        return watch.Watch().stream(client.CoreV1Api(api).list_namespaced_config_map, "default")

    async with library.connect() as staying, contextlib.AsyncExitStack() as leaving:
        async with follow(await leaving.enter_async_context(library.connect())) as events:
            await anext(events)
        async with follow(staying) as events:
            await anext(events)
            await leaving.aclose()
            await library.write("default", "b")
            assert (await anext(events))["object"].metadata.name == "b"
    assert kcache.statistics().watch_hits == 2
    assert len(fake_apiserver.watches) == 1
