"""Cordon and drain a node, then show what that cost the server.

    python examples/node_drain.py NODE
    python examples/node_drain.py NODE --uncordon
    python examples/node_drain.py --demo

Progress is live in a terminal if rich is installed, and plain lines otherwise.

Exit codes:
    0  drained                       4  timed out, or a volume did not detach
    1  any other failure             5  no such node
    2  bad arguments or kubeconfig   6  forbidden
    3  a pod may not be evicted    130  interrupted (SIGTERM: 143); run it again to go on
"""

import argparse
import asyncio
import contextlib
import importlib.util
import signal
import sys
from collections import Counter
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
DEMO_NODE = "node-1"


class LiveProgress:
    """Prints what is worth keeping, above a bar and the reasons that pods are waiting."""

    def __init__(self, node):
        from rich.live import Live
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        self._bar = Progress(node, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._task = self._bar.add_task(node, total=None)
        self._gone = 0
        self._waiting = {}
        self.live = Live(get_renderable=self._render, transient=True)

    def __call__(self, event):
        from rich.text import Text

        self._gone += event.type == "gone"
        self._bar.update(self._task, completed=self._gone, total=self._gone + event.remaining)
        if event.type == "blocked":
            self._waiting[event.pod] = event.message
        elif event.type in ("evicted", "deleted"):
            self._waiting[event.pod] = "terminating"
        elif event.type in ("gone", "skipped"):
            self._waiting.pop(event.pod, None)
        if event.type not in ("found", "blocked", "gone"):
            colours = {"warning": "yellow", "stuck": "red", "failed": "red", "skipped": "dim"}
            # As Text, since brackets in a server's message are not markup.
            self.live.console.print(Text(str(event), colours.get(event.type, "")))

    def _render(self):
        from rich.console import Group
        from rich.text import Text

        reasons = Counter(list(self._waiting.values())).most_common()  # Runs in rich's thread.
        lines = [f"{count:4} waiting: {reason}" for reason, count in reasons[:8]]
        if rest := sum(count for _, count in reasons[8:]):
            lines.append(f"{rest:4} waiting for other reasons")
        return Group(self._bar, *(Text(line, "cyan", no_wrap=True) for line in lines))


def print_event(event):
    if event.type != "found":
        print(event, flush=True)


@contextlib.contextmanager
def progress(node):
    """Gives a handler for the drain's events."""
    if sys.stdout.isatty() and importlib.util.find_spec("rich"):
        display = LiveProgress(node)
        with display.live:
            yield display
    else:
        yield print_event


def print_result(result):
    done, waiting = ("could go now", "would wait") if result.dry_run else ("evicted", "left")
    counts = {
        done: result.evicted,
        "deleted": result.deleted,
        "skipped": result.skipped,
        waiting: result.blocked,
    }
    summary = ", ".join(f"{len(pods)} {word}" for word, pods in counts.items() if pods)
    print(f"\nPods: {summary or 'none'}, in {result.seconds:.1f} s")
    for pod, reason in result.blocked.items():
        print(f"  {pod}: {reason}")


def print_requests(statistics):
    print(f"Requests: {statistics.requests.total}")
    for method, statuses in sorted(statistics.requests.by_method.items()):
        answers = (
            f"{count} x {status or 'no reply'}" for status, count in sorted(statuses.items())
        )
        print(f"  {method:6} {', '.join(answers)}")
    if synced := [each for each in statistics.informers if each.synced]:
        print("Cached:")
        for each in synced:
            print(f"  {each.objects:6,} {each.resource}")


async def drain(configuration, arguments, **client_options):
    """Returns the exit code."""
    async with kcache.ApiClient(configuration, **client_options) as api:
        drainer = Drainer(
            api,
            timeout=arguments.timeout,
            pod_selector=arguments.pod_selector,
            grace_period=arguments.grace_period,
            allow_empty_dir=arguments.allow_empty_dir,
            allow_unmanaged=arguments.allow_unmanaged,
            skip_terminating_after=arguments.skip_terminating_after,
            delete_when_stuck=arguments.delete_when_stuck,
            dry_run=arguments.dry_run,
        )
        if arguments.uncordon:
            done = "would be uncordoned" if arguments.dry_run else "uncordoned"
            changed = await drainer.uncordon(arguments.node)
            print(f"{arguments.node}: {done if changed else 'was not cordoned'}")
            return 0
        try:
            with progress(arguments.node) as on_event:
                result = await drainer.drain(arguments.node, on_event=on_event)
        except DrainError as error:
            print_result(error.result)
            print_requests(api.statistics())
            print(f"error: {str(error).splitlines()[0]}", file=sys.stderr)
            return EXIT_CODES.get(error.code, 1)
        print_result(result)
        print_requests(api.statistics())
        return 0


async def demo(arguments):
    """Drain a node of a fake apiserver, whose simulated kubelets and disks take their time."""
    from kcache.testing import FakeApiServer

    async with FakeApiServer() as server:
        server.simulate()
        server.objects.load(Path(__file__).with_name("node_drain_demo.yaml"))
        server.simulate(delays={"start": 0.6, "stop": 0.3, "detach": 0.3, "attach": 0.3})
        return await drain(server.configuration, arguments, discovery_cache=None)


async def run(arguments):
    # As for Ctrl-C: evictions in flight are dropped, and the terminal is restored.
    with contextlib.suppress(NotImplementedError):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    try:
        if arguments.demo:
            return await demo(arguments)
        configuration = await kcache.load_configuration(
            arguments.kubeconfig, context=arguments.context
        )
        return await drain(configuration, arguments)
    except (kcache.Error, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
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
        arguments.node = DEMO_NODE
    return arguments


def main():
    try:
        return asyncio.run(run(parse_arguments()))
    except (KeyboardInterrupt, asyncio.CancelledError) as stop:
        print("interrupted; a cordon stays until --uncordon", file=sys.stderr)
        return 130 if isinstance(stop, KeyboardInterrupt) else 143


if __name__ == "__main__":
    sys.exit(main())
