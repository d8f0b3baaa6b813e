"""KCACHE_METRICS: serves the totals of all this user's processes to Prometheus.

Each process tries for the port, so another takes over when the one that has it ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import json
import os
import socket
from collections import Counter
from typing import Any

from kcache.host.thread import import_module
from kcache.processes import board
from kcache.processes.report import printable
from kcache.util.stderr import complain

_SECONDS_BETWEEN_TRIES = 2.0
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def export(address: tuple[str, int]) -> None:
    """Runs until it is cancelled."""
    if (listener := await _listen(address)) is None:
        return
    with listener:
        # A forked child would hold the port without serving it.
        os.register_at_fork(after_in_child=listener.close)
        web = await import_module("aiohttp.web")
        server = web.Server(functools.partial(_answer, web), access_log=None)
        try:
            async with await asyncio.get_running_loop().create_server(server, sock=listener):
                try:
                    await asyncio.Future()
                finally:
                    await server.shutdown(0.1)
        finally:
            await asyncio.sleep(0)  # Connections close on the loop's next turn.


def exposition(entries: list[board.Entry]) -> str:
    """In Prometheus's text format."""
    families: dict[str, Counter[tuple[str, str]]] = {}

    def add(name: str, amount: int, resource: str = "", reason: str = "") -> None:
        families.setdefault(f"kcache_all_{name}", Counter())[printable(resource), reason] += amount

    for (measure, resource, reason), count in board.total(entries).items():
        add(f"{measure}_total", count, resource, reason)
    add("processes", sum(entry.process is not None for entry in entries))
    with contextlib.suppress(OSError):
        add("paused", board.is_paused())
    for cache in (cache for entry in entries for cache in entry.caches):
        add("caches", 1, cache.resource)
        add("cached_objects", cache.objects, cache.resource)
        add("cached_bytes", cache.bytes, cache.resource)
    lines = []
    for name, series in sorted(families.items()):
        lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
        for values, count in sorted(series.items()):
            # For printable text, JSON's quoting is that of a label.
            pairs = zip(("resource", "reason"), values, strict=True)
            labels = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in pairs if v)
            lines.append(f"{name}{{{labels}}} {count}" if labels else f"{name} {count}")
    return "\n".join(lines) + "\n"


async def _listen(address: tuple[str, int]) -> socket.socket | None:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    while True:
        try:
            return socket.create_server(address, family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                complain(f"cannot serve KCACHE_METRICS: {error}")
                return None
        await asyncio.sleep(_SECONDS_BETWEEN_TRIES)


async def _answer(web: Any, request: Any) -> Any:
    if request.path != "/metrics":
        return web.Response(status=404)
    text = await asyncio.to_thread(lambda: exposition(board.entries()))
    return web.Response(body=text.encode(), headers={"Content-Type": _CONTENT_TYPE})
