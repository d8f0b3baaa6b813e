"""The history checker for ten minutes on a real apiserver, through relists and restarts.

Each round takes another program and shuffles all the faults. Every third round is that of one
long-lived client, whose memory must stay flat although one of its handlers is stuck throughout.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from collections import Counter
from unittest import mock

import pytest

from kcache.testing import ControlPlane, FakeApiServer
from kcache.testing.proxy import ProxyServer
from kcache.util.backoff import Backoff
from tests.history.faults import BREAKS, LAGS, STALLS
from tests.history.programs import KCACHE_MODULES, Program, Setup
from tests.history.run import run
from tests.support import until

LONG_LIVED = Setup(caches="overlapping", max_staleness=10)
SHORT_BOUND = 3
MOST_GROWTH = 1.05
# With their real bounds these would still be filling up after ten minutes, which would look like a
# leak. Short ones also make some watches and pages outlive them.
HISTORIES = ["kcache.informers.change_log.MOST_CHANGES", "kcache.informers.snapshots.MOST_CHANGES"]
SHORT_HISTORY = 100
# Faults come too often for the real backoff to reset, so a long-lived client would spend whole
# rounds without a watch, and its reads would not test the caches.
SHORT_BACKOFF = Backoff(0.4, 2.0)
# By then each library has run in each way, so its modules are imported and its models built.
WARM_UP_SAMPLES = 3


def setups(chance):
    """Any six in a row have each library in each way, and all kinds of caches."""
    ways = itertools.cycle(["client", "installed"])
    for library, way in zip(itertools.cycle(KCACHE_MODULES), ways):
        yield Setup(
            library,
            way,
            caches=chance.choice(["whole", "overlapping", "automatic"]),
            kind=chance.choice(["pod", "pod", "config_map"]),
            trust_misses=chance.random() < 0.5,
            max_staleness=chance.choice([SHORT_BOUND, 30, 30]),
        )


async def play_round(program, seed):
    faults = LAGS * 2 + BREAKS + STALLS * (program.setup.max_staleness == SHORT_BOUND)
    result = await run(program, seed, random.Random(seed).sample(faults, len(faults)), calm=0.5)
    counts = f"{result.made.total()} calls, {result.cached.total()} from a cache"
    print(f"seed {seed}, {program.setup}: {counts}: {result.report()}", flush=True)
    return result


async def settled_memory(program):
    """Counted once all caches have passed the round, as its observations are kept until then."""
    ended = time.monotonic()

    def has_passed(informer):
        return informer.synced and informer.staleness < time.monotonic() - ended

    await until(lambda: all(map(has_passed, program.statistics().informers)))
    program.server.requests.clear()
    gc.collect()
    return sys.getallocatedblocks()


def is_flat(blocks):
    print("blocks of memory after each round of the long-lived client:", *blocks)
    warm = blocks[WARM_UP_SAMPLES:]
    if len(warm) < 2:
        print("too few rounds to judge memory")
        return True
    print(f"memory is {warm[-1] / warm[0]:.1%} of what it was after the warm-up")
    return warm[-1] < MOST_GROWTH * warm[0]


async def soak(server, seconds, first_seed):
    """Returns whether all was well."""
    results, blocks, end = [], [], time.monotonic() + seconds
    others = setups(random.Random(first_seed))
    async with Program(server, LONG_LIVED) as long_lived:
        long_lived.shared.informer("pods").add_handler(on_add=lambda _: asyncio.Event().wait())
        while time.monotonic() < end:
            seed = first_seed + len(results)
            if len(results) % 3:
                async with Program(server, next(others)) as program:
                    results.append(await play_round(program, seed))
            else:
                results.append(await play_round(long_lived, seed))
                blocks.append(await settled_memory(long_lived))
    made, cached = (sum((getattr(r, n) for r in results), Counter()) for n in ("made", "cached"))
    print(f"{len(results)} rounds, each with a restart; {sum(r.changes for r in results)} changes")
    for verb, count in made.most_common():
        print(f"{verb}: {count}, {cached[verb]} from a cache")
    return is_flat(blocks) and not any(result.violations for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--server", choices=["real", "streaming-lists", "fake"], default="real")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        for bound in HISTORIES:
            stack.enter_context(mock.patch(bound, SHORT_HISTORY))
        stack.enter_context(mock.patch("kcache.informers.failures.RECONNECT", SHORT_BACKOFF))
        if options.server == "fake":
            server = stack.enter_context(FakeApiServer(bookmark_interval=2, history=1000))
            server.simulate(parts=[])
        else:
            plane = ControlPlane(streaming_lists=options.server == "streaming-lists")
            server = stack.enter_context(ProxyServer(stack.enter_context(plane), pytest.fail))
        passed = asyncio.run(soak(server, options.seconds, options.seed))
    sys.exit(None if passed else "The soak failed.")


if __name__ == "__main__":
    main()
