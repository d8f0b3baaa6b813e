import asyncio
import contextlib
import itertools
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from kcache.errors import UsageError
from kcache.util.runtime import Cancelled
from kcache.util.thread_runtime import ThreadRuntime
from tests.interruptions import is_interrupted


@pytest.fixture
def runtime():
    before = set(threading.enumerate())
    yield (runtime := ThreadRuntime())
    runtime.run(runtime.close())
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_coroutine_runs_on_the_callers_thread(runtime):
    async def work():
        await runtime.sleep(0)
        return threading.current_thread()

    assert runtime.run(work()) is threading.current_thread()


def test_no_other_code_runs_between_two_waits(runtime):
    inside = []

    async def work():
        for _ in range(50):
            inside.append(None)
            threading.Event().wait(0.00001)  # Gives up the GIL, but is no wait of the runtime's.
            assert len(inside) == 1
            inside.pop()
            await runtime.sleep(0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: runtime.run(work()), range(4)))


def test_a_task_starts_at_the_next_wait_and_inherits_no_context(runtime):
    variable, seen = ContextVar("variable", default="default"), []

    async def task():
        seen.append(variable.get())
        return 7

    async def work():
        variable.set("set")
        started = runtime.spawn(task(), "test")
        assert not seen
        assert await runtime.wait(started)
        return started.result()

    assert (runtime.run(work()), seen) == (7, ["default"])


def test_a_timeout_passes_through_except_exception_and_inner_timeouts(runtime):
    async def work():
        with pytest.raises(TimeoutError):
            async with runtime.timeout(0.01) as outer, runtime.timeout(60) as inner:
                with contextlib.suppress(Exception):
                    await runtime.sleep(60)
        return outer.expired(), inner.expired()

    assert runtime.run(work()) == (True, False)


def test_another_task_can_expire_a_timeout(runtime):
    async def expire(timeout):
        timeout.expire()

    async def work():
        async with runtime.timeout(None) as timeout:
            runtime.spawn(expire(timeout), "test")
            await runtime.signal().until(bool)

    with pytest.raises(TimeoutError):
        runtime.run(work())


def test_cancelling_interrupts_a_read_and_lets_clean_up_wait(runtime):
    reading, steps = threading.Event(), []
    near, far = socket.socketpair()

    def read():
        reading.set()
        if not near.recv(1):
            raise ConnectionError

    async def task():
        try:
            runtime.call_unlocked(read, lambda: near.shutdown(socket.SHUT_RDWR))
        except Cancelled:
            await runtime.sleep(0.001)
            steps.append("cleaned up")
            raise

    async def work():
        started = runtime.spawn(task(), "test")
        runtime.call_unlocked(reading.wait)
        await runtime.cancel(started)
        return started.cancelled()

    with near, far:
        assert (runtime.run(work()), steps) == (True, ["cleaned up"])


def test_a_task_that_is_cancelled_before_it_starts_never_runs(runtime):
    async def task():
        pytest.fail("it ran")

    async def work():
        await runtime.cancel(started := runtime.spawn(task(), "test"))
        return started.cancelled()

    assert runtime.run(work())


def test_a_handler_that_closes_the_runtime_is_not_cancelled(runtime):
    async def task():
        runtime.call_unlocked(lambda: runtime.run(runtime.close()))
        await runtime.sleep(0)
        return "finished"

    async def work():
        await runtime.wait(started := runtime.spawn(task(), "test"))
        return started.result()

    assert runtime.run(work()) == "finished"


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_at_any_moment_leaves_the_lock_free(runtime):
    async def work():
        pass

    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(60):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.0001)
                while True:
                    runtime.run(work())
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    with pytest.raises(RuntimeError, match="un-acquired"):
        runtime.lock.release()


def test_ctrl_c_at_each_point_of_a_wait_lets_clean_up_run_under_the_lock(runtime):
    held = []

    async def work():
        try:
            await runtime.sleep(0)
            await runtime.sleep(0.001)
        finally:
            held.append(runtime.lock._is_owned())

    for point in itertools.count():
        was_interrupted = is_interrupted(lambda: runtime.run(work()), point)
        assert not runtime.lock._is_owned()
        if not was_interrupted:
            break
    assert len(held) > 20 and all(held)


def test_a_task_never_runs_if_ctrl_c_came_while_its_thread_started(runtime, monkeypatch):
    threads, ran = [], []

    def start(thread, start=threading.Thread.start):
        threads.append(thread)
        start(thread)
        raise KeyboardInterrupt

    async def task():
        ran.append(True)

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt), runtime.lock:
        runtime.spawn(task(), "test")
    threads[0].join()
    assert not ran


def test_awaiting_asyncio_is_a_clear_error(runtime):
    with pytest.raises(RuntimeError, match="asyncio"):
        runtime.run(asyncio.sleep(0))


def test_an_abandoned_runtime_refuses_rather_than_waits_for_its_lock():
    runtime = ThreadRuntime()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runtime.lock.acquire).result()
        runtime.abandon()
        with pytest.raises(UsageError, match="before a fork"):
            runtime.run(runtime.sleep(0))
