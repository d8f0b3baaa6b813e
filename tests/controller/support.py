import asyncio
import contextlib
import functools
from unittest import mock

from tests.transport import simulation


def simulated(test):
    """Run an async test on a virtual event loop, whose time is kcache's clock too."""

    @functools.wraps(test)
    async def run(*arguments, **options):
        with mock.patch("kcache.util.clock.now", simulation.now):
            await test(*arguments, **options)

    return simulation.simulated(run)


@contextlib.asynccontextmanager
async def running(work):
    """A task for the length of a block. An error of its own fails the test."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


class Calls:
    """A reconcile function that records its keys, and then does what `then` does."""

    def __init__(self, then=None):
        self.keys, self.then = [], then

    async def __call__(self, key):
        self.keys.append(key)
        return await self.then(key) if self.then else None

    @property
    def names(self):
        return [key.name for key in self.keys]


def manifest(name, namespace="default", *, kind="ConfigMap", **metadata):
    metadata |= {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata}


def writes(api):
    """How many writes a client has sent, whether or not they were accepted."""
    by_method = api.statistics().requests.by_method
    return sum(sum(by_status.values()) for verb, by_status in by_method.items() if verb != "GET")
