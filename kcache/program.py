"""Runs controllers as a program: signals, leader election, health probes and metrics."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from aiohttp import web

from kcache.controller import Controller, LeaderElection
from kcache.controller.stopping import run_together, stop
from kcache.util.log import get_logger
from kcache.util.tasks import start

__all__ = ["run_controllers"]

_Handler = Callable[[web.Request], Awaitable[web.Response]]

_log = get_logger(__name__)


async def run_controllers(
    *controllers: Controller,
    election: LeaderElection | None = None,
    port: int | None = None,
    host: str | None = None,
) -> None:
    """Run controllers until SIGTERM or SIGINT, and return once they have stopped.

    A second signal ends their grace period. If one of them fails, all stop and its error is raised.

    Args:
        election: Reconcile only while leading. A standby keeps its caches warm.
        port: Serve `/healthz`, `/readyz` and `/metrics` there. Needs the `metrics` extra.
        host: The address to serve on. By default all, since the kubelet probes the pod's own.
    """
    loop = asyncio.get_running_loop()
    running = start(serve(controllers, election, port, host), "controllers")
    try:
        with on_signals(lambda: loop.call_soon_threadsafe(running.cancel)):
            await asyncio.wait([running])
    finally:
        await stop(running)
    if not running.cancelled():
        running.result()


async def serve(
    controllers: Sequence[Controller],
    election: LeaderElection | None,
    port: int | None,
    host: str | None,
) -> None:
    """All of `run_controllers` but the signals, which belong to the main thread."""
    if not controllers or not all(isinstance(each, Controller) for each in controllers):
        raise TypeError("run_controllers takes one or more Controllers, as separate arguments")

    async def reconcile() -> None:
        await run_together([each.run for each in controllers], "controller")

    async with contextlib.AsyncExitStack() as stack:
        if port is not None:
            await stack.enter_async_context(_serving(controllers, election, host, port))
        for controller in controllers:
            await stack.enter_async_context(controller)
        await (reconcile() if election is None else election.run(reconcile))


@contextlib.contextmanager
def on_signals(callback: Callable[[], object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            before = signal.signal(number, lambda *_: callback())
            stack.callback(signal.signal, number, before)
        yield


@contextlib.asynccontextmanager
async def _serving(
    controllers: Sequence[Controller], election: LeaderElection | None, host: str | None, port: int
) -> AsyncIterator[None]:
    """Serves from the controllers' own event loop, so that the probes fail if that is stuck."""
    application = web.Application()
    application.router.add_get("/healthz", _probe(lambda: election is None or election.healthy))
    application.router.add_get("/readyz", _probe(lambda: all(each.ready for each in controllers)))
    application.router.add_get("/metrics", _metrics(controllers, election))
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        _log.info("serving /healthz, /readyz and /metrics", port=runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


def _probe(passes: Callable[[], bool]) -> _Handler:
    async def answer(request: web.Request) -> web.Response:
        return web.Response(text="ok") if passes() else web.Response(status=503)

    return answer


def _metrics(controllers: Sequence[Controller], election: LeaderElection | None) -> _Handler:
    # Imported here because prometheus-client is optional. Without it, the first import says so.
    from kcache.metrics import Collector  # noqa: I001
    import prometheus_client

    clients = cast("list[Mapping[str, Any]]", [api for each in controllers for api in each.clients])
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(*clients, *controllers, *([election] if election else [])))

    async def answer(request: web.Request) -> web.Response:
        # The default registry has the process's metrics, and the program's own.
        text = b"".join(
            map(prometheus_client.generate_latest, (registry, prometheus_client.REGISTRY))
        )
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    return answer
