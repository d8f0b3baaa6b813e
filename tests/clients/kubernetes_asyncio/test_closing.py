"""A cancellation that lands at any point of a clean-up leaves nothing open and nobody waiting."""

import asyncio
import contextlib
import itertools
import logging

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Namespace

import kcache
from kcache.controller import Controller, LeaderElection
from kcache.drain import Drainer
from kcache.fleet import Fleet
from tests.controller.support import running
from tests.support import until

NUMBERS = itertools.count()


async def iterate(informer):
    """Start a task that ends only when its informer tells it to, and logs any error."""
    started = asyncio.Event()

    async def consume():
        try:
            async for _ in informer.events():
                started.set()
        except Exception:
            logging.exception("the iterator did not end cleanly")

    asyncio.create_task(consume())  # noqa: RUF006
    await started.wait()


async def keep_busy(informer):
    """Give an informer two handlers that never return, and an iterator."""
    entered = asyncio.Barrier(3)

    async def hang(_):
        await entered.wait()
        await asyncio.Event().wait()

    for _ in range(2):
        informer.add_handler(on_add=hang, resync=3600)
    await entered.wait()
    await iterate(informer)


@contextlib.asynccontextmanager
async def a_client(server, api):
    async with kcache.ApiClient(server.configuration, discovery_cache=None) as own:
        for scope in "ab":
            await keep_busy(own.informer(V1Namespace, label_selector=f"!{scope}"))
        yield


@contextlib.asynccontextmanager
async def an_informer(server, api):
    async with api.informer(V1Namespace) as informer:
        await keep_busy(informer)
        yield


@contextlib.asynccontextmanager
async def a_shared_client(server, api):
    async with kcache.shared(
        "key", lambda: kcache.ApiClient(server.configuration), linger=0
    ) as own:
        await keep_busy(own.informer(V1Namespace))
        yield


@contextlib.asynccontextmanager
async def a_fleet(server, api):
    async with Fleet(discovery_cache=None) as fleet:
        for name in "ab":
            await fleet.join(name, server.configuration)
        for scope in "ab":
            await iterate(fleet.informer(V1Namespace, label_selector=f"!{scope}"))
        yield


@contextlib.asynccontextmanager
async def a_leading_controller(server, api):
    entered = asyncio.Event()

    async def hang(key):
        entered.set()
        await asyncio.Event().wait()

    election = LeaderElection(api, f"lease-{next(NUMBERS)}", namespace="default")
    async with (
        Controller(api, V1Namespace, hang, grace=0).owns(V1ConfigMap) as controller,
        running(election.run(controller.run)),
    ):
        await entered.wait()
        yield


@contextlib.asynccontextmanager
async def a_drain(server, api):
    name = f"node-{next(NUMBERS)}"
    spec = {"nodeName": name, "containers": [{"name": "main", "image": "main"}]}
    metadata = {"name": name, "namespace": "default", "finalizers": ["example.com/held"]}
    server.objects.seed({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    server.objects.seed({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    entered = asyncio.Event()

    async def hang(event):
        entered.set()
        await asyncio.Event().wait()

    async with (
        Drainer(api, allow_unmanaged=True) as drainer,
        running(drainer.drain(name, on_event=hang)),
    ):
        await entered.wait()
        yield


async def leave(block, *, turns, repeatedly):
    """Leave a block, and cancel that after some turns of the loop. False if it was over by then."""
    leaving = asyncio.Event()

    async def program():
        async with block:
            leaving.set()

    task = asyncio.create_task(program())
    task.add_done_callback(lambda _: leaving.set())
    await leaving.wait()
    for _ in range(turns):
        await asyncio.sleep(0)
    interrupted = task.cancel()
    # On every turn, as an anyio cancel scope does.
    while repeatedly and task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return interrupted


@pytest.mark.parametrize("repeatedly", [False, True], ids=["once", "repeatedly"])
@pytest.mark.parametrize(
    "block", [a_client, an_informer, a_shared_client, a_fleet, a_leading_controller, a_drain]
)
@pytest.mark.kcache_client(cache=None)
async def test_leaving_is_cancelled(
    block, repeatedly, fake_apiserver, kcache_client, sessions, caplog
):
    await (await kcache_client.lister(V1Namespace)).close()  # Opens its pool for watches.
    tasks, own_sessions = asyncio.all_tasks(), set(sessions)
    for turns in range(60):
        opened = block(fake_apiserver, kcache_client)
        interrupted = await leave(opened, turns=turns, repeatedly=repeatedly)
        await until(lambda: asyncio.all_tasks() <= tasks)
        assert [each for each in set(sessions) - own_sessions if not each.closed] == []
        assert not kcache_client.statistics().informers
        if not interrupted:
            break
    assert turns > 0
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []
