"""The commands about caching: `run`, `status`, `pause` and `resume`."""

from __future__ import annotations

import asyncio
import errno
import json
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

import msgspec

from kcache.cli.parser import ArgumentError, Parser
from kcache.clients.startup import begin_report, end_report, hook
from kcache.errors import ConfigurationError
from kcache.processes import board
from kcache.processes.report import printable, report, summary
from kcache.util.stderr import complain

COMMANDS = {
    "run": "Run a command, with one cache for it and all its descendants.",
    "status": "Show what kcache does in this user's processes.",
    "pause": "Send all reads of those processes to the server, and stop their automatic caches.",
    "resume": "Undo a pause.",
}
# As `env` and `timeout` have them, so that they differ from the command's own.
_NOT_STARTED, _NOT_EXECUTABLE, _NOT_FOUND = 125, 126, 127


def main(words: Sequence[str]) -> int:
    try:
        arguments = _parse(*words)
        if words[0] == "run":
            return _run(arguments)
        if words[0] == "status":
            print(_status(as_json=arguments.output == "json"))
        else:
            board.set_paused(words[0] == "pause")
            time.sleep(board.SECONDS_BETWEEN_CHECKS)  # So that it holds once this has returned.
            print("Reads go to the server." if words[0] == "pause" else "Caches may answer again.")
    except (ArgumentError, ConfigurationError, ValueError, OSError) as error:
        complain(printable(str(error)))
        return _NOT_STARTED if words[0] == "run" else 2 if isinstance(error, ArgumentError) else 1
    return 0


def _parse(command: str, *words: str) -> Namespace:
    parser = Parser(prog=f"kcache {command}", description=COMMANDS[command])
    if command == "status":
        parser.add_argument("-o", "--output", choices=["json"])
    if command != "run":
        return parser.parse_args(words)
    parser.usage = "kcache run [--kubeconfig FILE] [--context NAME] -- COMMAND..."
    parser.add_argument("--kubeconfig", metavar="FILE")
    parser.add_argument("--context", metavar="NAME")
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end], Namespace(command=words[end + 1 :]))
    if unknown or not arguments.command:
        raise ArgumentError(f"usage: {parser.usage}")
    if sys.platform == "win32":
        raise ArgumentError("kcache run does not work on Windows")
    return arguments


def _run(arguments: Namespace) -> int:
    # Imported late, so that the other commands do not wait for kubernetes-asyncio to load.
    from kcache.proxy.command import NotStartedError, end_on_signals, exit_as

    end_on_signals()
    hook.disarm()  # KCACHE is meant for the proxy's engine, and must not put a second before it.
    from kcache.proxy.run import run

    logging.getLogger().addHandler(logging.NullHandler())  # stderr belongs to the command.
    begin_report()
    try:
        options = {"kubeconfig": arguments.kubeconfig, "context": arguments.context}
        status = asyncio.run(run(arguments.command, **options))
    except NotStartedError as error:
        complain(printable(f"cannot run {arguments.command[0]}: {error.strerror}"))
        return _NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE
    end_report()
    return exit_as(status)


def _status(*, as_json: bool) -> str:
    is_paused, entries = board.is_paused(), board.entries()
    running = [(entry.process, entry) for entry in entries if entry.process is not None]
    running.sort(key=lambda each: each[0].pid)
    if as_json:
        processes = [
            {"pid": process.pid, "program": process.program, "mode": process.mode}
            | {"totals": summary(entry.counts), "caches": msgspec.to_builtins(entry.caches)}
            for process, entry in running
        ]
        totals = summary(board.total(entries))
        return json.dumps({"paused": is_paused, "totals": totals, "processes": processes}, indent=2)
    lines = ["Paused: reads go to the server until `kcache resume`."] if is_paused else []
    lines += [*report(board.total(entries)).splitlines(), "", f"Running processes: {len(running)}"]
    for process, entry in running:
        sums = summary(entry.counts)
        lines.append(
            f"{process.pid:>8} {process.program} ({process.mode}):"
            f" {sums['hits']:,} hits, {sums['requests']:,} requests"
        )
        for cache in entry.caches:
            balance = "named" if not cache.automatic else f"balance {cache.balance or 0:,.0f}"
            lines.append(
                f"{'':8}   {cache.resource} {cache.scope}: {cache.objects:,} objects,"
                f" {cache.bytes:,} bytes, {cache.age:,.0f} s old, {balance}"
                + ("" if cache.fresh else ", not fresh")
            )
    return "\n".join(map(printable, lines))
