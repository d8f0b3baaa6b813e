"""A loopback proxy that logs requests and injects faults, in front of the fake or a real server."""

import asyncio
import contextlib
import copy
import math
import ssl
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from yarl import URL

from kcache.adapters.aio.sockets import Sockets

_HOP_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "accept-encoding"}


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict = field(repr=False)

    @property
    def verb(self):
        """`watch`, `get` (lists too), or the method."""
        watching = self.query.get("watch", "false").lower() != "false"
        return "watch" if watching else self.method.lower()


@dataclass
class Rule:
    """What to do with the next `times` requests that match."""

    matches: object
    action: object
    times: float


class Proxy:
    def __init__(self, configuration):
        self.upstream = configuration
        self.requests = []
        self.rules = []
        self.chunk_size = None
        """Split what watches send into pieces of this many bytes."""
        self.mute_watches = False
        """Drop every event, and still let watches end on time."""
        self.waiting_watches = 0
        """How many have an event that is being held back."""
        self._credit = math.inf
        self._changed = asyncio.Event()
        self._watches = {}
        self._silenced = set()

    async def __aenter__(self):
        authority = self.upstream.ssl_ca_cert
        trust = ssl.create_default_context(cafile=authority) if authority else True
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trust, limit=0),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**24,
            skip_auto_headers=["Content-Type"],
        )
        self._sockets = Sockets()
        self._sockets.follow(self._http)
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.configuration = self.route(self.upstream)
        return self

    async def __aexit__(self, *_):
        self.cut_watches()
        await self._runner.cleanup()
        await self._http.close()
        self._sockets.abort()
        await asyncio.sleep(0)

    def route(self, configuration):
        """A copy of a configuration that goes through the proxy."""
        routed = copy.deepcopy(configuration)
        routed.host = self.url
        return routed

    def seen(self, verb, plural):
        """Requests for a resource or its objects, apart from those of `wait_caught_up`."""
        return [
            each
            for each in self.requests
            if each.verb == verb
            and plural in each.path.split("/")[-2:]
            and "X-Kcache-Purpose" not in each.headers
        ]

    @property
    def open_watches(self):
        return len(self._watches.keys() - self._silenced)

    def hold_watches(self):
        """Delay every watch's events until `release_watches`."""
        self._credit = 0

    def release_watches(self, events=math.inf):
        self._credit += events
        self._changed.set()

    def silence_watches(self, count=None):
        """The watches that are open now, or the oldest, keep their sockets and never send again."""
        self._silenced.update(list(self._watches)[:count])

    def cut_watches(self):
        for transport in list(self._watches):
            self._silenced.add(transport)
            transport.abort()

    def answer(self, matches, status, body=b"", *, headers=None, times=1):
        """Answer without asking the server. `body` is bytes or a dict."""

        async def action(request, seen):
            if isinstance(body, dict):
                return web.json_response(body, status=status, headers=headers)
            return web.Response(status=status, body=body, headers=headers)

        return self._add(matches, action, times)

    def hang(self, matches, *, times=1, forward=False):
        """Never answer. With `forward`, the server gets the request first."""

        async def action(request, seen):
            if forward:
                await self._forward(request, seen)
            await asyncio.Event().wait()

        return self._add(matches, action, times)

    def lose_reply(self, matches, *, times=1):
        async def action(request, seen):
            response = await self._forward(request, seen)
            request.transport.abort()
            return response

        return self._add(matches, action, times)

    def hold_reply(self, matches, until, *, times=1):
        """Ask the server now, and answer once the event `until` is set. Returns the replies."""
        held = []

        async def action(request, seen):
            held.append(response := await self._forward(request, seen))
            await until.wait()
            return response

        self._add(matches, action, times)
        return held

    def _add(self, matches, action, times):
        self.rules.append(rule := Rule(matches, action, times))
        return rule

    async def _handle(self, request):
        seen = Seen(request.method, request.path, dict(request.query), dict(request.headers))
        self.requests.append(seen)
        for rule in self.rules:
            if rule.times > 0 and rule.matches(seen):
                rule.times -= 1
                return await rule.action(request, seen)
        return await self._forward(request, seen)

    async def _forward(self, request, seen):
        url = URL(self.upstream.host + request.raw_path, encoded=True)
        headers = [(k, v) for k, v in request.headers.items() if k.lower() not in _HOP_HEADERS]
        body = await request.content.read()
        try:
            async with self._http.request(seen.method, url, headers=headers, data=body) as reply:
                kept = {k: v for k, v in reply.headers.items() if k.lower() not in _HOP_HEADERS}
                kept.pop("Content-Encoding", None)
                if seen.verb == "watch" and reply.status == 200:
                    return await self._relay(request, reply, web.StreamResponse(headers=kept))
                return web.Response(status=reply.status, body=await reply.read(), headers=kept)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
            return web.Response(status=502)

    async def _relay(self, request, reply, response):
        transport = request.transport
        self._watches[transport] = None
        try:
            await response.prepare(request)
            async for line in reply.content:
                if self.mute_watches:
                    continue
                await self._wait_turn(transport)
                self._credit -= 1
                size = self.chunk_size or len(line)
                for start in range(0, len(line), size):
                    await response.write(line[start : start + size])
                    await asyncio.sleep(0)
            await self._wait_turn(transport)
            return response
        finally:
            del self._watches[transport]
            self._silenced.discard(transport)
            with contextlib.suppress(AttributeError):
                reply.connection.transport.abort()

    async def _wait_turn(self, transport):
        while self._credit <= 0 or transport in self._silenced:
            self._changed.clear()
            self.waiting_watches += 1
            try:
                await self._changed.wait()
            finally:
                self.waiting_watches -= 1
