"""Records the server's change log over a watch of its own, which no fault touches."""

import asyncio
import contextlib
import json
import time

from tests.history.others import Others, WriteGate, plural_of
from tests.history.records import NAMESPACES, ChangeLog, Key, Query, State

_MARKER = Key("east", "marker")


class Observer:
    """Keeps `log` complete. Nothing may be written while it is `interrupted`."""

    def __init__(self, server, http, kind, random):
        self.log = None
        self._http, self._path = http, f"/api/v1/{plural_of(kind)}"
        self._writer = Others(http, kind, random, WriteGate(server))

    async def __aenter__(self):
        for name in NAMESPACES:
            await self._writer.create_namespace(name)
        await self._writer.create(_MARKER, color="green")
        await self._start()
        return self

    async def __aexit__(self, *_):
        await self._stop()

    async def catch_up(self):
        """Make one more change, and wait for it: all earlier ones are then in the log."""
        version = State.of(await self._writer.touch(_MARKER)).version
        while self.log.last_version < version:
            if (await asyncio.wait([self._task], timeout=0.005))[0]:
                raise AssertionError("the observer's watch ended") from self._task.exception()

    @contextlib.asynccontextmanager
    async def interrupted(self):
        await self.catch_up()
        await self._stop()
        yield
        await self._start()

    async def _start(self):
        query = {"labelSelector": "color"}
        async with self._http.get(self._path, params=query, raise_for_status=True) as reply:
            listed = await reply.json()
        version = int(listed["metadata"]["resourceVersion"])
        states = [State.of(item) for item in listed["items"]]
        self.log = self.log or ChangeLog(version, states)
        assert states == self.log.snapshot(Query(), version), "the observer missed a change"
        query |= {"watch": "true", "resourceVersion": version}
        self._watch = await self._http.get(self._path, params=query, raise_for_status=True)
        self._task = asyncio.create_task(self._record())

    async def _stop(self):
        self._task.cancel()
        await asyncio.wait([self._task])
        self._watch.close()

    async def _record(self):
        async for line in self._watch.content:
            event = json.loads(line)
            assert event["type"] != "ERROR", event
            state = State.of(event["object"])
            after = None if event["type"] == "DELETED" else state
            self.log.append(state.version, state.key, after, time.monotonic())
