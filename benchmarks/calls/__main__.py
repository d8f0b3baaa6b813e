"""Each kind of call through each interface, beside the stock client on the same real apiserver.

    python -m benchmarks.calls [--libraries kubernetes] [--only Get Patch] [--rounds 5]

Each interface has a process of its own, and they take turns. All must give the same answers.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile

from benchmarks.calls.program import OWN_CLASSES
from benchmarks.calls.work import GETS, LIVE, WORK, fill
from benchmarks.report import duration, goals, span, table, times
from kcache.testing import ControlPlane

WAYS = {
    "stock": "Stock",
    "auto": "`KCACHE=auto`",
    "run": "`kcache run`",
    "class": "kcache's class",
    "lister": "Lister",
}
# Automatic caches begin only once the reads have paid for them.
WARM_UP_CALLS = 20


@contextlib.contextmanager
def program(plane, library, way):
    """Gives a function that has the program time one kind of work."""
    command = [sys.executable, "-m", "benchmarks.calls.program", library, way]
    if way == "run":
        command = [sys.executable, "-m", "kcache", "run", "--", *command]
    with tempfile.TemporaryDirectory() as home:
        environment = {"KUBECONFIG": str(plane.kubeconfig), "HOME": home}
        # Or each would be told of the others' writes.
        environment |= {"KCACHE_RUNTIME_DIR": home} | ({"KCACHE": "auto"} if way == "auto" else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:

            def measure(name, least=2):
                print(least, name, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield measure


def compare(plane, library, names, rounds):
    """The median seconds for each call, by its name and the way."""
    figures = {}
    with contextlib.ExitStack() as stack:
        programs = {way: stack.enter_context(program(plane, library, way)) for way in WAYS}
        for name in names:
            ways = [way for way in WAYS if way != "lister" or WORK[name].lister]
            for way in ways:
                programs[way](name, 1 if way == "stock" else WARM_UP_CALLS // WORK[name].callers)
            runs = [[programs[way](name) for way in ways] for _ in range(rounds)]
            assert len({answer for run in runs for _, answer in run}) == 1, name
            columns = zip(ways, *runs, strict=True)
            figures[name] = {way: statistics.median(s for s, _ in each) for way, *each in columns}
    return figures


def row(name, seconds):
    ratios = (times(seconds["stock"] / seconds[way]) if way in seconds else "" for way in WAYS)
    return [name, duration(seconds["stock"]), *list(ratios)[1:]]


def verdicts(by_library):
    def faster(work, names, ways, goal):
        rows = (figures[name] for figures in by_library for name in names)
        ratios = [each["stock"] / each[way] for each in rows for way in ways]
        return work, f"{goal}x", span(ratios, times), min(ratios) >= goal

    one_node = ["List a node's 100 pods"]
    yield faster("One node's 100 pods: a lister", one_node, ["lister"], 150)
    yield faster("The same: kcache's classes", one_node, ["class"], 25)
    yield faster("The same: `KCACHE=auto`", one_node, ["auto"], 3)
    yield faster("A get, from 1 or 200 callers", list(GETS)[:2], ["auto", "class"], 1)
    yield faster("The same beside a busy thread", list(GETS)[2:], ["auto", "class"], 1)
    yield faster("A get on kcache's classes, idle", ["Get a pod"], ["class"], 10)
    more = [each[name]["auto"] - each[name]["stock"] for each in by_library for name in LIVE]
    work = "A live call or write, `KCACHE=auto`"
    yield work, "300 µs more", f"{span(more, duration)} more", max(more) <= 300e-6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=OWN_CLASSES, default=[*OWN_CLASSES])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the calls' names")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    names = [name for name in WORK if any(part in name for part in options.only)]
    by_library = []
    with ControlPlane() as plane:
        asyncio.run(fill(plane.configuration))
        for library in options.libraries:
            by_library.append(figures := compare(plane, library, names, options.rounds))
            table([f"{library}: times faster", *WAYS.values()], map(row, figures, figures.values()))
    if len(names) == len(WORK):
        goals(verdicts(by_library))


if __name__ == "__main__":
    main()
