"""Another process, which changes objects behind the program's back.

It speaks plain HTTP, since under `kcache.install()` any client library would be the program's own.
"""

import asyncio
import contextlib

import aiohttp

from tests.history.records import COLORS, NODES, new_tag

_USER_AGENT = "another-process"


def from_program(request):
    return request.headers.get("User-Agent") != _USER_AGENT


def plural_of(kind):
    return f"{kind.replace('_', '')}s"


def manifest(kind, key, *, color, node=None, finalizer=False):
    metadata = {"name": key.name, "labels": {"color": color}, "annotations": {"tag": new_tag()}}
    document = {"metadata": metadata | ({"finalizers": ["example.com/hold"]} if finalizer else {})}
    if kind == "pod":
        document["spec"] = {"containers": [{"name": "main", "image": "registry.example/main"}]}
        document["spec"] |= {"nodeName": node} if node else {}
    return document


def any_color(random):
    return random.choice(sorted(COLORS[None]))


def any_traits(random):
    node, finalizer = random.choice([None, *NODES]), random.random() < 0.2
    return {"color": any_color(random), "node": node, "finalizer": finalizer}


def connect(server):
    headers = {"Authorization": server.configuration.api_key["BearerToken"]}
    return aiohttp.ClientSession(
        server.url, headers=headers | {"User-Agent": _USER_AGENT}, timeout=aiohttp.ClientTimeout()
    )


class WriteGate:
    """Lets all writers be stopped, so that no change goes unrecorded during a restart."""

    def __init__(self, server):
        self._server, self._writers, self._is_open = server, 0, asyncio.Event()
        self._is_open.set()

    @contextlib.asynccontextmanager
    async def writing(self):
        while not self._is_open.is_set():
            await self._is_open.wait()
        self._writers += 1
        try:
            yield
        finally:
            self._writers -= 1

    @contextlib.asynccontextmanager
    async def closed(self):
        self._is_open.clear()
        while self._writers or self._has_abandoned_writes():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        yield
        self._is_open.set()

    def _has_abandoned_writes(self):
        return any(each.open and each.method != "GET" for each in self._server.requests.copy())


class Others:
    """Each write is tried once, and may find that the object has changed meanwhile."""

    def __init__(self, http, kind, random, gate):
        self._http, self._kind, self._random, self._gate = http, kind, random, gate

    async def create_namespace(self, name):
        await self._send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    async def create(self, key, **traits):
        body = manifest(self._kind, key, **any_traits(self._random) | traits)
        await self._send("POST", self._path(key).rpartition("/")[0], body)

    async def touch(self, key, **metadata):
        body = {"metadata": metadata | {"annotations": {"tag": new_tag()}}}
        return await self._send("PATCH", self._path(key), body)

    async def relabel(self, key):
        await self.touch(key, labels={"color": any_color(self._random)})

    async def delete(self, key):
        await self._send("DELETE", self._path(key), {})

    async def remove(self, key):
        left = await self._send("DELETE", self._path(key), {"gracePeriodSeconds": 0})
        if left["metadata"].get("finalizers"):
            await self.touch(key, finalizers=None)

    async def recreate(self, key, **traits):
        await self.remove(key)
        await self.create(key, **traits)

    async def recreate_unbound(self, key):
        await self.recreate(key, node=None)

    async def recreate_terminating(self, key):
        await self.recreate(key, node=None, finalizer=True)
        await self.delete(key)

    def _path(self, key):
        return f"/api/v1/namespaces/{key.namespace}/{plural_of(self._kind)}/{key.name}"

    async def _send(self, method, path, body):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        request = self._http.request(method, path, json=body, headers=headers)
        async with self._gate.writing(), request as reply:
            assert reply.ok or reply.status in (404, 409), await reply.text()
            return await reply.json()
