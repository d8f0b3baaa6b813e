"""The transport and discovery in a synchronous program: the callers' threads do all the work."""

import concurrent.futures
import contextlib
import threading
import time
from unittest import mock

import pytest

import kcache
from kcache import Discovery, Throttle, WriteBudget
from kcache.transport.transport import Transport
from kcache.util.thread_runtime import ThreadRuntime
from tests.discovery.server import FORMATS, Server
from tests.transport.simulation import Wire, request, response, too_many


@pytest.fixture
def runtime():
    """Fails the test if kcache starts a thread."""
    runtime = ThreadRuntime()
    with mock.patch.object(runtime, "spawn") as spawn:
        yield runtime
    spawn.assert_not_called()


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        yield pool


@contextlib.contextmanager
def connected(serve, runtime, **options):
    transport = Transport(Wire(serve), runtime, **options)
    try:
        yield transport
    finally:
        runtime.run(transport.close())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_threads_share_the_throttle_and_the_budgets(runtime, threads):
    seats = threading.Semaphore(4)

    async def serve(request):
        if not seats.acquire(blocking=False):
            return too_many("0")
        await runtime.sleep(0.01)
        seats.release()
        return response(201)

    budgets = [WriteBudget(writes_per_second=2000, burst=16)]
    options = {"throttle": Throttle(), "write_budgets": budgets, "retries": 100}
    with connected(serve, runtime, **options) as transport:
        replies = list(threads.map(lambda _: runtime.run(transport.send(request())), range(100)))
        counts = transport.statistics()
    assert {reply.status for reply in replies} == {201}
    assert counts.writes.total.writes == 100
    assert counts.throttle.refusals == counts.retries.total < 50
    assert (counts.throttle.in_flight, counts.throttle.queued, counts.writes.queued) == (0, 0, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"throttle": Throttle(qps=1e-3)}, "queued in the client"),
        ({"write_budgets": [WriteBudget(writes_per_second=1e-3)]}, "waiting for the write budget"),
    ],
)
def test_a_wait_ends_at_its_timeout_or_when_the_client_closes(runtime, threads, options, words):
    async def serve(request):
        return response()

    def queued():
        counts = transport.statistics()
        return counts.throttle.queued + counts.writes.queued

    with connected(serve, runtime, **options) as transport:
        runtime.run(transport.send(request()))
        for timeout in (0.01, (0.01, 60)):
            with pytest.raises(TimeoutError, match=words):
                runtime.run(transport.send(request(timeout=timeout)))
        calls = [threads.submit(runtime.run, transport.send(request())) for _ in range(5)]
        wait_until(lambda: queued() == 5)
    for call in calls:
        with pytest.raises(kcache.UsageError, match=f"closed while.*{words}"):
            call.result(60)
    assert (len(transport.backend.sent), queued()) == (1, 0)


@pytest.mark.parametrize("format", FORMATS)
def test_threads_share_each_request_of_discovery(runtime, threads, tmp_path, format):
    server = Server(format, runtime.sleep)
    with connected(server, runtime) as transport:
        discovery = Discovery(transport, runtime, cache_folder=tmp_path)
        names = ["po", "deploy", "wd", "relics"] * 8
        kinds = list(threads.map(lambda name: runtime.run(discovery.resolve(name)).kind, names))
        second = Discovery(transport, runtime, cache_folder=tmp_path)
        assert runtime.run(second.resolve("relics")).kind == "Relic"
    assert kinds == ["Pod", "Deployment", "Widget", "Relic"] * 8
    assert len(server.paths) == len(set(server.paths))


def test_a_thread_that_gives_up_on_discovery_leaves_the_work_to_the_next(runtime, threads):
    server, deadlines = Server(sleep=runtime.sleep), []
    server.hanging.add("/api")

    async def resolve():
        async with runtime.timeout(None) as deadline:
            deadlines.append(deadline)
            return await discovery.resolve("pods")

    with connected(server, runtime) as transport:
        discovery = Discovery(transport, runtime, cache_folder=None)
        first = threads.submit(runtime.run, resolve())
        wait_until(lambda: server.in_flight)
        second = threads.submit(runtime.run, resolve())
        wait_until(lambda: len(deadlines) == 2)
        with runtime.lock:
            server.hanging.clear()
            deadlines[0].expire()
        assert isinstance(first.exception(60), TimeoutError)
        assert second.result(60).kind == "Pod"
