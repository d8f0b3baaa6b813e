"""Work that several threads want at once."""

import signal
import threading

import pytest

from kcache.discovery.jobs import SharedJobs
from kcache.util.thread_runtime import ThreadRuntime


def test_a_signal_handler_fails_only_the_caller_that_it_interrupts():
    runtime = ThreadRuntime()
    jobs, joined, done = SharedJobs(runtime), runtime.signal(), []

    def give_up(number, frame):
        raise RuntimeError("time is up")

    async def succeed():
        done.append("work")

    async def join():
        done.append("joined")
        joined.notify()  # The lock is held until this caller waits for the job.
        await jobs.run({"key": succeed})

    other = threading.Thread(target=lambda: runtime.run(join()))

    async def be_interrupted():
        other.start()
        await joined.until(lambda: done)
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, give_up)
    try:
        with pytest.raises(RuntimeError, match="time is up"):
            runtime.run(jobs.run({"key": be_interrupted}))
    finally:
        signal.signal(signal.SIGINT, before)
    other.join()
    assert done == ["joined", "work"]
