"""Drain a node with kcache.drain, then show what that cost the server.

    python examples/node_drain.py NODE
    python examples/node_drain.py --demo

This shows how a program uses the library. At a terminal, use the command `kcache drain`.
"""

import argparse
import asyncio
import contextlib
import signal
import sys
from pathlib import Path

import kcache
from kcache.drain import Drainer, DrainError

EXIT_CODES = {
    "pods_refused": 3,
    "timeout": 4,
    "volumes_attached": 4,
    "node_not_found": 5,
    "forbidden": 6,
}


def print_event(event):
    if event.type != "found":
        print(event, flush=True)


async def drain(api, node, uncordon, **options):
    drainer = Drainer(api, **options, on_event=print_event)
    if uncordon:
        done = "would be uncordoned" if options["dry_run"] else "uncordoned"
        print(f"{node}: {done if await drainer.uncordon(node) else 'was not cordoned'}")
        return
    result = await drainer.drain(node)
    evicted = "could go now" if result.dry_run else "evicted"
    print(f"\nPods: {len(result.evicted)} {evicted}, {len(result.skipped)} skipped")
    statistics = api.statistics()
    print(f"Requests: {statistics.requests.total}")
    for method, statuses in sorted(statistics.requests.by_method.items()):
        print(f"  {method:6}", ", ".join(f"{n} x {status}" for status, n in statuses.items()))
    print("Cached:", ", ".join(f"{e.objects:,} {e.resource}" for e in statistics.informers))


@contextlib.asynccontextmanager
async def connect(demo, kubeconfig, context):
    if not demo:
        configuration = await kcache.load_configuration(kubeconfig, context=context)
        async with kcache.ApiClient(configuration) as api:
            yield api
        return
    # A fake apiserver, whose simulated kubelets and disks take their time.
    async with kcache.testing.FakeApiServer() as server:
        server.simulate()
        server.objects.load(Path(__file__).with_name("node_drain_demo.yaml"))
        server.simulate(delays={"start": 0.6, "stop": 0.3, "detach": 0.3, "attach": 0.3})
        async with kcache.ApiClient(server.configuration, discovery_cache=None) as api:
            yield api


async def main(demo, kubeconfig, context, **options):
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        async with connect(demo, kubeconfig, context) as api:
            await drain(api, **options)
    except (kcache.Error, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, DrainError):
            return EXIT_CODES.get(error.code, 1)
        if isinstance(error, kcache.ApiError):
            return {401: 6, 403: 6, 404: 5}.get(error.status, 1)
        return 2 if isinstance(error, ValueError | kcache.ConfigurationError) else 1


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, switch, seconds = parser.add_argument, {"action": "store_true"}, {"metavar": "SECONDS"}
    add("node", nargs="?")
    add("--demo", **switch, help="drain a node of an embedded fake apiserver")
    add("--kubeconfig", help="by default, found as kubectl finds it")
    add("--context")
    add("--uncordon", **switch, help="make the node schedulable again, and drain nothing")
    add("--dry-run", **switch, help="change nothing; show what could be evicted now")
    add("--timeout", type=float, default=7200, **seconds, help="default: %(default)s")
    add("--pod-selector", metavar="LABELS", help="drain only the pods that match")
    add("--grace-period", type=int, **seconds, help="in place of each pod's own")
    add("--allow-empty-dir", **switch, help="evict pods whose emptyDir data will be lost")
    add("--allow-unmanaged", **switch, help="evict pods that no controller will replace")
    add("--skip-terminating-after", type=float, **seconds, help="counted from the grace's end")
    add(
        "--delete-when-stuck",
        **switch,
        help="at the timeout, or on a dead node, delete pods regardless of their budgets",
    )
    arguments = parser.parse_args()
    if arguments.node is None:
        if not arguments.demo:
            parser.error("name a node, or try --demo")
        arguments.node = "node-1"
    return arguments


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main(**vars(parse_arguments()))))
    except (KeyboardInterrupt, asyncio.CancelledError) as stop:
        print("interrupted; a cordon stays until --uncordon", file=sys.stderr)
        sys.exit(130 if isinstance(stop, KeyboardInterrupt) else 143)
