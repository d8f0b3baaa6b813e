import asyncio
import gc
import subprocess
import sys
import weakref

import pytest
from kubernetes_asyncio import client

import kcache
from tests.support import until


class Counted(kcache.ApiClient):
    closes = 0

    async def close(self):
        self.closes += 1
        await super().close()


class Factory:
    """Makes clients that send nothing, once `ready` is set."""

    def __init__(self):
        self.calls = 0
        self.made = []
        self.error = None
        self.ready = asyncio.Event()
        self.ready.set()

    async def __call__(self):
        self.calls += 1
        await self.ready.wait()
        if self.error:
            raise self.error
        return self.plain()

    def plain(self):
        self.made.append(Counted(client.Configuration("http://127.0.0.1:1")))
        return self.made[-1]


@pytest.fixture
def factory():
    return Factory()


async def borrow(key, factory, linger=60):
    async with kcache.shared(key, factory, linger=linger) as api:
        return api


async def turns():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_one_key_shares_and_different_keys_do_not(factory):
    clients = await asyncio.gather(*(borrow(("key", n % 2), factory) for n in range(100)))
    assert clients == factory.made * 50
    assert await borrow(("key", 0), factory.plain) is factory.made[0]
    assert await borrow("other", factory.plain) is factory.made[2]
    assert [api.closes for api in factory.made] == [0, 0, 0]


async def test_a_client_is_closed_after_its_linger_and_then_made_anew(factory):
    first = await borrow("key", factory, linger=0.01)
    assert first.closes == 0
    await until(lambda: first.closes)
    second = await borrow("key", factory, linger=0)
    assert (second is first, first.closes, second.closes) == (False, 1, 1)


async def test_a_new_borrower_stops_the_countdown(factory):
    first = await borrow("key", factory, linger=0.001)
    async with kcache.shared("key", factory, linger=0) as api:
        await borrow("key", factory, linger=0)
        await asyncio.sleep(0.02)  # Its timer fires after the one that must have been stopped.
        assert (api, api.closes) == (first, 0)
    assert api.closes == 1


async def test_a_cancelled_or_failing_borrower_harms_no_other(factory):
    factory.ready.clear()
    first, second = (asyncio.create_task(borrow("key", factory)) for _ in range(2))
    await turns()
    first.cancel()
    await turns()
    factory.ready.set()
    api = await second
    with pytest.raises(KeyError):
        async with kcache.shared("key", factory):
            raise KeyError
    assert (first.cancelled(), factory.calls, api.closes) == (True, 1, 0)
    await borrow("key", factory, linger=0)
    assert api.closes == 1


async def test_a_factory_s_error_reaches_its_waiters_and_is_not_remembered(factory):
    factory.error = OSError("no configuration")
    waiters = [borrow("key", factory) for _ in range(5)]
    assert await asyncio.gather(*waiters, return_exceptions=True) == [factory.error] * 5
    factory.error = None
    assert await borrow("key", factory) is factory.made[0]
    assert factory.calls == 2


async def test_waiters_take_over_from_a_factory_that_was_cancelled(factory):
    async def cancelled():
        raise asyncio.CancelledError

    outcomes = await asyncio.gather(
        borrow("key", cancelled), borrow("key", factory), return_exceptions=True
    )
    assert isinstance(outcomes[0], asyncio.CancelledError)
    assert outcomes[1:] == factory.made


async def test_a_hung_factory_is_dropped_once_nobody_has_waited_for_a_linger(factory):
    factory.ready.clear()
    before = asyncio.all_tasks()
    waiter = asyncio.create_task(borrow("key", factory, linger=0.01))
    await turns()
    waiter.cancel()
    await until(lambda: asyncio.all_tasks() == before)
    assert await borrow("key", factory.plain) is factory.made[0]


async def test_misuse(factory):
    with pytest.raises(TypeError, match="hashable"):
        kcache.shared({"a": 1}, factory)
    with pytest.raises(TypeError, match="must be a function"):
        kcache.shared("key", None)
    with pytest.raises(ValueError, match="linger"):
        kcache.shared("key", factory, linger=-1)
    with pytest.raises(TypeError, match="must return an ApiClient, not NoneType"):
        await borrow("key", lambda: None)
    with pytest.raises(kcache.UsageError, match="its own key"):
        await borrow("key", lambda: borrow("key", factory))
    api = await borrow("key", factory)
    with pytest.raises(kcache.UsageError, match="already shared"):
        await borrow("other", lambda: api)
    assert api.closes == 0


def test_loops_do_not_share_and_are_not_kept_alive():
    loops = []

    async def main():
        factory = Factory()
        loops.append(weakref.ref(asyncio.get_running_loop()))
        api = await borrow("key", factory)
        assert factory.made == [api]
        return api

    closes = [asyncio.run(main()).closes for _ in range(2)]
    gc.collect()
    assert (closes, [loop() for loop in loops]) == ([1, 1], [None, None])


def test_a_borrower_keeps_its_client_when_every_other_task_is_cancelled():
    async def main():
        async with kcache.shared("key", Factory()) as api:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await turns()
            assert api.closes == 0
        return api

    assert asyncio.run(main()).closes == 1


SHUTDOWN = """
import asyncio, kcache
from kubernetes_asyncio.client import Configuration

made, kept = [], []

class Client(kcache.ApiClient):
    async def close(self):
        await asyncio.sleep(0.01)
        await super().close()
        made.remove(self)

def factory():
    made.append(Client(Configuration("http://127.0.0.1:1")))
    return made[-1]

async def trigger():
    async with kcache.shared("generator", factory):
        yield

async def borrow(key, factory=factory, **options):
    async with kcache.shared(key, factory, **options):
        pass

async def cleans_up():
    async with kcache.shared("task", factory):
        try:
            await asyncio.Event().wait()
        finally:
            await borrow("made during shutdown")

async def main():
    await borrow("lingering")
    kept.append(trigger())
    await anext(kept[0])
    kept.append(asyncio.create_task(cleans_up()))
    kept.append(asyncio.create_task(borrow("opening", asyncio.Event().wait)))
    kept.append(asyncio.create_task(borrow("closing", linger=0)))
    for _ in range(20):
        await asyncio.sleep(0)

asyncio.run(main())
print(len(made), "open")
"""


def test_nothing_leaks_or_warns_when_asyncio_run_ends():
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", SHUTDOWN]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("0 open\n", "")


@pytest.mark.parametrize("kind", [kcache.ApiClient, client.ApiClient])
async def test_a_borrower_s_close_does_not_close_it_for_others(cluster, kind):
    def factory():
        return kind(cluster.configuration)

    async with kcache.shared("key", factory, linger=0) as api:
        async with kcache.shared("key", factory) as same, same:
            await same.close()
        assert type(api) is kind
        assert (await client.CoreV1Api(api).read_namespace("default")).metadata.name == "default"


async def test_a_thousand_borrowers_that_poll_their_own_pods_end_up_on_one_watch(
    cluster, namespace
):
    names = [f"task-{number}" for number in range(1000)]
    spec = {"containers": [{"name": "base", "image": "worker"}]}
    async with client.ApiClient(cluster.configuration) as stock:
        create = client.CoreV1Api(stock).create_namespaced_pod

        async def fill(share):
            for name in share:
                body = {"metadata": {"name": name}, "spec": spec}
                await (await create(namespace, body, _preload_content=False)).read()

        await asyncio.gather(*(fill(names[start::8]) for start in range(8)))

    def factory():
        return kcache.ApiClient(cluster.configuration)

    async def poll(name):
        async with kcache.shared("cluster", factory) as borrowed:
            pod = await client.CoreV1Api(borrowed).read_namespaced_pod(name, namespace)
            await borrowed.close()
        return pod.metadata.name

    async with kcache.shared("cluster", factory, linger=0) as api:
        for _ in range(30):
            before = api.statistics()
            assert await asyncio.gather(*map(poll, names)) == names
            after = api.statistics()
            if after.hits - before.hits == len(names):
                break
        assert after.hits - before.hits == len(names)
        assert after.live_reads == before.live_reads
        await until(lambda: len(api.statistics().informers) == 1)
        # The real cluster serves the whole suite.
        response = await client.CoreV1Api(api).delete_collection_namespaced_pod(
            namespace, _preload_content=False
        )
        await response.read()
