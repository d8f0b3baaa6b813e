"""The faults of a run. Each is a coroutine that begins one, lets it last, and lifts it."""

import asyncio
import contextlib
import zlib

from tests.history.others import from_program


def _some_watches(run):
    """All of the program's watches, or half of its scopes, so that some caches run ahead."""
    salt = run.random.random()
    spare_half = run.setup.caches != "whole" and run.random.random() < 0.7

    def matches(request):
        selectors = map(request.query.get, ("labelSelector", "fieldSelector"))
        scope = repr((salt, request.path, *selectors)).encode()
        return from_program(request) and not (spare_half and zlib.crc32(scope) % 1000 < 500)

    return {"where": matches}


async def slow_watches(run):
    with run.faults.delay_watches(run.random.uniform(0.05, 0.3), **_some_watches(run)):
        await asyncio.sleep(0.6)


async def held_watches(run):
    with run.faults.hold_watches(**_some_watches(run)):
        await asyncio.sleep(run.random.uniform(0.2, 0.8))


async def silent_watches(run):
    with run.faults.silence_watches(**_some_watches(run)):
        await asyncio.sleep(0.7)


async def cut_watches(run):
    run.faults.cut_watches(mid_event=run.random.random() < 0.5, **_some_watches(run))
    await asyncio.sleep(0.2)


async def expired_watches(run):
    """The watches miss changes, and then have to list again, which takes a while."""
    watches = _some_watches(run)
    with run.faults.delay(0.1, applied=True, verb="list", where=from_program):
        with run.faults.hold_watches(**watches):
            await asyncio.sleep(0.2)
            run.faults.cut_watches(**watches)
            run.faults.respond(410, verb="watch", times=3, **watches)
        run.faults.end_watches(error=410, **watches)
        await asyncio.sleep(0.4)


async def late_replies(run):
    """What a reply shows has been overtaken by the time it arrives."""
    verbs = run.random.choice([["get", "list"], ["create", "update", "patch", "delete"]])
    with run.faults.delay(0.1, applied=True, verb=verbs, where=from_program):
        await slow_watches(run)


async def refusals(run):
    status, wait = run.random.choice([429, 503]), {"Retry-After": "0"}
    with run.faults.respond(status, headers=wait, times=5, where=from_program):
        await asyncio.sleep(0.2)


async def restart(run):
    with run.faults.hold_watches(where=from_program):
        await asyncio.sleep(0.2)
        async with run.gate.closed(), run.observer.interrupted():
            await asyncio.to_thread(run.faults.restart)
    await asyncio.sleep(0.3)


async def ever_slower_watches(run):
    """Events keep coming, but later than `max_staleness`, and only the clock can tell."""
    run.only_poll()
    step = run.history.max_staleness / 10
    with contextlib.ExitStack() as stack:
        for count in range(25):
            stack.enter_context(run.faults.delay_watches(0.7 * count * step, where=from_program))
            await asyncio.sleep(step)


async def empty_watches(run):
    """Watches end cleanly and bring nothing, as those of an apiserver that has lost etcd do."""
    run.only_poll()
    with run.faults.respond(200, body=b"", times=None, verb="watch", where=from_program):
        run.faults.end_watches(where=from_program)
        await asyncio.sleep(1.5 * run.history.max_staleness)


LAGS = [slow_watches, slow_watches, held_watches, held_watches, silent_watches, late_replies]
BREAKS = [cut_watches, expired_watches, refusals, restart]
# These last for a multiple of `max_staleness`.
STALLS = [ever_slower_watches, empty_watches]
