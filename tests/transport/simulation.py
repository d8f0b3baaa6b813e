"""A transport on a virtual clock, with a function in place of the network."""

import asyncio
import contextlib
import functools
import json
import random
import selectors
from types import SimpleNamespace
from unittest import mock

from multidict import CIMultiDict

from kcache.objects.paths import parse_path
from kcache.transport.backend import Backend
from kcache.transport.identity import Endpoint
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts
from kcache.transport.transport import Transport
from kcache.util import clock
from kcache.util.tasks import Tasks

HOST = "https://simulated.invalid"
PODS = "/api/v1/namespaces/a/pods"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/a/leases/leader"


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and nothing is due to wake one"
        # A real clock never stands still, and code that waits out a rounding error relies on it.
        self.now += max(timeout, 1e-9)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer whenever there is nothing to do."""

    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()
        done.set_result(function(*arguments))
        return done


def simulated(test):
    """Run an async test on a virtual clock, with repeatable jitter."""

    async def checked(*arguments, **options):
        await test(*arguments, **options)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    @functools.wraps(test)
    def run(*arguments, **options):
        random.seed(0)
        loop = VirtualLoop()
        with contextlib.closing(loop), mock.patch.object(clock, "now", loop.time):
            loop.run_until_complete(checked(*arguments, **options))

    return run


def now():
    return asyncio.get_running_loop().time()


@contextlib.asynccontextmanager
async def busy_loop(seconds):
    """Make each turn of the event loop take this long, as other work in a program does."""

    async def work():
        while True:
            asyncio.get_running_loop()._clock.now += seconds
            await asyncio.sleep(0)

    task = asyncio.create_task(work())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def response(status=200, body=b"{}", headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = CIMultiDict({"Content-Length": str(len(data)), **(headers or {})})
    return Response(status, headers, body=data)


def too_many(retry_after="1"):
    return response(
        429, b"Too many requests, please try again later.", {"Retry-After": retry_after}
    )


def status(code, message, *, cause=None, headers=None):
    details = {"causes": [{"reason": cause}]} if cause else {}
    return response(code, {"kind": "Status", "message": message, "details": details}, headers)


def request(method="POST", path=PODS, timeout=None, **fields):
    fields["timeouts"] = timeout if isinstance(timeout, Timeouts) else Timeouts.parse(timeout)
    body = fields.get("body") or b""
    fields["body_size"] = len(body if isinstance(body, bytes) else json.dumps(body))
    return Request(method=method, url=HOST + path, target=parse_path(path), **fields)


async def healthy(request):
    await asyncio.sleep(0.01)
    return response()


class Wire(Backend):
    """A backend whose server is `serve`, which takes a Request and gives a Response."""

    pool_size = 100

    def __init__(self, serve):
        self.settings = {"host": HOST}
        self.name = self.token = None
        self.serve = serve
        self.sent = []

    @property
    def endpoint(self):
        return Endpoint(**self.settings)

    @property
    def user(self):
        return self.host, self.name

    async def renew(self, rejected):
        return self.sent[-1].token != self.token

    async def send(self, request):
        path = request.url.removeprefix(self.host)
        sent = SimpleNamespace(at=clock.now(), path=path, request=request, token=self.token)
        sent.status = None
        self.sent.append(sent)
        async with asyncio.timeout(request.timeouts.total):
            reply = await self.serve(request)
        sent.status = reply.status
        return reply

    def classify(self, error):
        return "not_sent" if isinstance(error, ConnectionRefusedError) else super().classify(error)


@contextlib.asynccontextmanager
async def connected(serve=healthy, tasks=None, **options):
    """A transport, and the list of all that it sends."""
    wire, tasks = Wire(serve), tasks or Tasks()
    transport = Transport(wire, tasks, **options)
    try:
        yield transport, wire.sent
    finally:
        await tasks.close()
        await transport.close()


async def send_all(transport, count, *arguments, **fields):
    sending = (transport.send(request(*arguments, **fields)) for _ in range(count))
    return await asyncio.gather(*sending)


class Seats:
    """A priority level. Its Retry-After doubles while it refuses three requests a second."""

    def __init__(self, seats, queue=0, latency=0.01):
        self.capacity = seats + queue
        self.latency = latency
        self.retry_after = self.longest_retry_after = 1
        self._seats = asyncio.Semaphore(seats if queue else 10**6)
        self._inside = 0
        self._refusals = []
        self._changed = 0

    async def __call__(self, request):
        await asyncio.sleep(self.latency * random.uniform(0.05, 0.15))
        if self._inside >= self.capacity:
            self._note_refusal(int(now()))
            await asyncio.sleep(self.latency * 0.1)
            return too_many(str(self.retry_after))
        self._inside += 1
        try:
            async with self._seats:
                await asyncio.sleep(self.latency * random.uniform(0.6, 1.2))
        finally:
            self._inside -= 1
        return response(201)

    def _note_refusal(self, second):
        if self._refusals and self._refusals[-1] != second:
            recent = sum(second - each <= self.retry_after for each in self._refusals)
            if recent >= 3 * self.retry_after and second - self._changed >= self.retry_after:
                self.retry_after, self._changed = min(32, 2 * self.retry_after), second
            elif recent < self.retry_after:
                self.retry_after = max(1, self.retry_after - 1)
            self.longest_retry_after = max(self.longest_retry_after, self.retry_after)
        self._refusals.append(second)
