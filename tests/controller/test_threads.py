"""Plain functions, which run in threads that cannot be cancelled."""

import asyncio
import contextlib
import functools
import threading

import pytest
from kubernetes_asyncio import client

from kcache.controller import (
    Controller,
    Key,
    LeaderElection,
    StoppedError,
    apply,
    finalize,
    is_stopped,
)
from tests.controller.support import Calls, manifest, running
from tests.support import until

KEY = Key("a", "default")
QUICK = {"namespace": "default", "lease_duration": 120, "renew_deadline": 60, "retry_period": 0.02}


class Blocking:
    """A plain function that blocks until it is let go, and then tries to write."""

    def __init__(self, api):
        self.api, self.loop = api, asyncio.get_running_loop()
        self.gate, self.threads, self.outcomes = threading.Event(), [], []

    def __call__(self, *_):
        self.threads.append(threading.current_thread())
        assert self.gate.wait(120)

        async def write():
            body = manifest(f"written-{len(self.outcomes)}", kind="Secret")
            await client.CoreV1Api(self.api).create_namespaced_secret("default", body)

        error = asyncio.run_coroutine_threadsafe(write(), self.loop).exception()
        self.outcomes.append((is_stopped(), type(error) if error else "written"))


@pytest.fixture
async def blocking(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    yield (function := Blocking(kcache_client))
    function.gate.set()
    await until(lambda: not any(each.is_alive() for each in function.threads))


def holder(server):
    return server.objects.get("lease", "lock")["spec"]["holderIdentity"]


def hand_lease_to(server, identity):
    server.objects.patch("lease", "lock", body={"spec": {"holderIdentity": identity}})


async def test_a_plain_reconcile_can_use_its_controller(fake_apiserver, kcache_client):
    seen = []

    def reconcile(key):
        item = controller.get(key)
        seen.append((item and item.metadata.name, threading.current_thread().daemon))
        if key == KEY:
            controller.enqueue(Key("absent", "default"))

    fake_apiserver.objects.create(manifest("a"))
    controller = Controller(kcache_client, "configmaps", reconcile)
    async with running(controller.run()):
        await controller.wait_idle(60)
    assert seen == [("a", True), (None, True)]


@pytest.mark.parametrize("wrap", [functools.partial, lambda f: lambda key: f(key)])
async def test_a_wrapped_async_function_is_awaited(kcache_client, wrap):
    controller = Controller(kcache_client, "namespaces", wrap(calls := Calls()))
    async with running(controller.run()):
        await controller.wait_idle(60)
    assert "default" in calls.names


async def test_a_plain_cleanup_runs_in_a_thread(fake_apiserver, kcache_client, blocking):
    fake_apiserver.objects.create(manifest("b", finalizers=["example.com/a"]))
    fake_apiserver.objects.delete("cm", "b")
    item = fake_apiserver.objects.get("cm", "b")
    async with running(finalize(kcache_client, item, "example.com/a", blocking)) as finalizing:
        await until(lambda: blocking.threads)
        assert fake_apiserver.objects.get("cm", "b") == item
        blocking.gate.set()
        assert await finalizing
    assert fake_apiserver.objects.get("cm", "b") is None


async def test_one_that_times_out_keeps_its_key_but_not_its_worker(
    fake_apiserver, kcache_client, blocking
):
    others = []

    def reconcile(key):
        return blocking() if key == KEY and not blocking.outcomes else others.append(key.name)

    controller = Controller(kcache_client, "configmaps", reconcile, timeout=0.2)
    async with running(controller.run()):
        await until(lambda: controller.statistics().timeouts)
        controller.enqueue(KEY)
        fake_apiserver.objects.create(manifest("b"))
        await until(lambda: others)
        assert len(blocking.threads) == 1
        blocking.gate.set()
        await controller.wait_idle(60)
    assert (blocking.outcomes, set(others)) == ([(True, StoppedError)], {"a", "b"})
    assert not fake_apiserver.objects.list("secrets")


async def test_one_that_ends_within_the_grace_period_may_write(kcache_client, blocking):
    controller = Controller(kcache_client, "configmaps", blocking, grace=600)
    async with running(controller.run()) as task:
        await until(lambda: blocking.threads)
        task.cancel()
        await until(lambda: not controller.statistics().workers)
        blocking.gate.set()
        await asyncio.wait([task])
    assert blocking.outcomes == [(False, "written")]


@pytest.mark.parametrize("cancels", [1, 2])
async def test_the_lease_is_not_released_while_a_thread_runs(
    fake_apiserver, kcache_client, blocking, cancels
):
    election = LeaderElection(kcache_client, "lock", **QUICK)
    controller = Controller(kcache_client, "configmaps", blocking, grace=0)
    async with running(election.run(controller.run)) as task:
        await until(lambda: blocking.threads)
        task.cancel()
        fake_apiserver.requests.clear()
        await fake_apiserver.requests.wait_for(count=3, verb="update", timeout=60)
        assert (task.done(), holder(fake_apiserver)) == (False, election.identity)
        task.cancel() if cancels == 2 else blocking.gate.set()
        await asyncio.wait([task])
    assert holder(fake_apiserver) == (election.identity if cancels == 2 else "")


@pytest.mark.parametrize("in_controller", [True, False])
async def test_a_former_leader_s_thread_writes_nothing(
    fake_apiserver, kcache_client, blocking, in_controller
):
    election = LeaderElection(kcache_client, "lock", **QUICK)
    work = Controller(kcache_client, "configmaps", blocking).run if in_controller else blocking
    async with running(election.run(work)):
        await until(lambda: blocking.threads)
        hand_lease_to(fake_apiserver, "other")
        await until(lambda: not election.is_leader)
        hand_lease_to(fake_apiserver, "")
        blocking.gate.set()
        await until(lambda: len(blocking.outcomes) == 2)
    assert blocking.outcomes == [(True, StoppedError), (False, "written")]


async def test_a_thread_that_outlives_the_lease_ends_the_election(
    fake_apiserver, kcache_client, blocking
):
    election = LeaderElection(kcache_client, "lock", **QUICK | {"lease_duration": 61})
    task = asyncio.create_task(election.run(Controller(kcache_client, "cm", blocking).run))
    await until(lambda: blocking.threads)
    hand_lease_to(fake_apiserver, "other")
    with pytest.raises(StoppedError, match="a thread of its work runs on"):
        await task
    assert not election.healthy


async def test_a_task_that_the_work_left_behind_writes_nothing(fake_apiserver, kcache_client):
    async def write_later():
        await over.wait()
        await apply(kcache_client, manifest("late"), field_manager="me")

    async def work():
        return [asyncio.create_task(write_later())]

    over = asyncio.Event()
    (left,) = await LeaderElection(kcache_client, "lock", **QUICK).run(work)
    over.set()
    with pytest.raises(StoppedError, match="no longer leads"):
        await left
    assert fake_apiserver.objects.get("cm", "late") is None


async def test_a_write_that_waits_for_a_retry_is_not_sent_after_the_loss(
    fake_apiserver, kcache_client
):
    async def work():
        with contextlib.suppress(asyncio.CancelledError):
            left.append(
                asyncio.create_task(apply(kcache_client, manifest("a"), field_manager="me"))
            )
            await asyncio.Event().wait()

    left, election = [], LeaderElection(kcache_client, "lock", **QUICK)
    refusing = fake_apiserver.faults.respond(429, times=None, verb="patch")
    async with running(election.run(work)):
        await until(lambda: refusing.hits)
        hand_lease_to(fake_apiserver, "other")
        await until(lambda: not election.is_leader)
        with pytest.raises(StoppedError):
            await left[0]
