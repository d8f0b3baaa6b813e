"""What the command prints: kubectl's lines or one JSON report on stdout, the rest on stderr."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from kcache.drain import DrainError, DrainEvent, DrainResult

_REPORT_VERSION = 1
_DRY_RUN_MARKS = {None: "", "client": " (dry run)", "server": " (server dry run)"}
# The library's messages name its arguments.
_FLAGS = {
    "(see allow_empty_dir)": "(use --delete-emptydir-data)",
    "(see allow_unmanaged)": "(use --force)",
    "(see skip_daemon_sets)": "(use --ignore-daemonsets)",
    "pass context=...": "use --context",
    " (plugin_timeout)": "",
    "; parse it and pass the dict": "",
    "load_configuration: certificate_authority": "--certificate-authority",
    "load_configuration: client_certificate": "--client-certificate",
    "load_configuration: client_key": "--client-key",
    "load_configuration (": "the command line (",
    "to impersonate (as)": "to impersonate (use --as)",
}
_ADVICE = {
    "workload_short": "Make room for the pods or mend the workload, and run the same command again."
    " To go on regardless: --replacement-timeout=0"
}


class Output:
    """Prints events as they happen, and remembers what came of each node for the final report."""

    def __init__(self, *, as_json: bool = False, dry_run: str | None = None) -> None:
        self.is_drain = False
        self.is_live = False
        """Whether a live display shows why pods wait, so that no line need say it."""
        self.nodes: dict[str, dict[str, Any]] = {}
        self.server_warnings: set[str] = set()
        self._as_json = as_json
        self._dry_run = dry_run
        self._cordoned: set[str] = set()
        self._removals: dict[str | None, str] = {}
        self._warned: set[tuple[str | None, str]] = set()
        self._error: dict[str, str] | None = None

    def expect(self, nodes: Iterable[str]) -> None:
        self.nodes = {node: {"node": node, "status": "not_started"} for node in nodes}

    def cordon(self, node: str, *, cordoned: bool, changed: bool) -> None:
        state = "cordoned" if cordoned else "uncordoned"
        self.nodes[node] |= {"status": state, "changed": changed}
        if cordoned:
            self._cordoned.add(node)
        self._say(f"node/{node} {'' if changed else 'already '}{state}")

    def event(self, event: DrainEvent) -> None:
        node, pod = event.node, event.pod
        match event.type:
            case "cordoned":
                if node not in self._cordoned:
                    self.cordon(node, cordoned=True, changed=event.message == "cordoned")
                self.nodes[node]["status"] = "draining"
            case "evicted" | "deleted":
                self._removals[pod] = event.type
                # kubectl announces no deletion, except in a client dry run, as an eviction.
                if event.type == "evicted" or self._dry_run == "client":
                    self._say(f"evicting pod {pod}")
            case "gone" if pod in self._removals:
                self._say(f"pod/{str(pod).partition('/')[2]} {self._removals.pop(pod)}")
            case "skipped" if event.reason and event.reason.code != "not_selected":
                self.complain(str(event))
            case "blocked" if self._dry_run:
                self.complain(f"{node}: {pod} would wait: {event.message}")
                # kubectl's dry run lists every pod that it would try to evict.
                if event.reason and event.reason.code != "not_finished":
                    self._say(f"evicting pod {pod}")
            case "blocked" if self.is_live:
                pass
            case "blocked" if event.reason and event.reason.code == "replacement_not_ready":
                if (node, event.message) not in self._warned:  # It comes for each of the pods.
                    self._warned.add((node, event.message))
                    self.complain(f"{node} waits: {event.message}")
            case "blocked":
                self.complain(f"{node}: {pod} waits: {event.message}")
            case "detached" | "reattached":
                self.complain(str(event))
            # Every running drain hears of a watch that fails, and of a budget that they share.
            case "warning" if (pod, event.message) not in self._warned:
                self._warned.add((pod, event.message))
                self.warn(str(event))
            case "drained":
                self.nodes[node]["status"] = "drained"
                self._say(f"node/{node} drained")
            case "failed":
                self.nodes[node]["status"] = "failed"
                if self.count("not_started", "cordoned", "draining"):
                    self.complain(f"{event.message} (details at the end)")

    def outcomes(self, outcomes: Mapping[str, DrainResult | DrainError]) -> None:
        for node, outcome in outcomes.items():
            result = outcome.result if isinstance(outcome, Exception) else outcome
            self.nodes[node] |= dataclasses.asdict(result)
            if isinstance(outcome, Exception) and outcome.code == "not_started":
                self.nodes[node]["status"] = "cordoned" if node in self._cordoned else "not_started"
            elif isinstance(outcome, Exception):
                self.nodes[node]["error"] = self.fail(outcome.code, str(outcome))

    def fail(self, code: str, message: str) -> dict[str, str]:
        error = {"code": code, "message": _with_flags(message)}
        self._error = self._error or error
        self.complain(f"error: {message}")
        return error

    def finish(self) -> str | None:
        """Print the report. Returns the code of the first failure, if there was one."""
        if self.is_drain and not self._dry_run:
            self._summarise()
        if self._as_json:
            report = {"version": _REPORT_VERSION, "dry_run": self._dry_run, "error": self._error}
            _write(sys.stdout, json.dumps(report | {"nodes": [*self.nodes.values()]}, indent=2))
        return self._error["code"] if self._error else None

    def count(self, *statuses: str) -> int:
        return sum(node["status"] in statuses for node in self.nodes.values())

    def warn(self, text: str) -> None:
        self.complain(f"Warning: {text}")

    def server_warning(self, text: str) -> None:
        if text not in self.server_warnings:
            self.server_warnings.add(text)
            self.warn(text)

    def complain(self, text: str) -> None:
        _write(sys.stderr, printable(text))

    def _say(self, line: str) -> None:
        if not self._as_json:
            _write(sys.stdout, line + _DRY_RUN_MARKS[self._dry_run])

    def _summarise(self) -> None:
        left = [name for name, node in self.nodes.items() if node["status"] != "drained"]
        untouched = " ".join(name for name in left if self.nodes[name]["status"] == "not_started")
        if len(self.nodes) > 1:
            rest = f" Not begun: {untouched}" if untouched else ""
            self.complain(f"{self.count('drained')} of {len(self.nodes)} nodes drained.{rest}")
        if self._error and self._error["code"] in _ADVICE:
            self.complain(_ADVICE[self._error["code"]])
        if cordoned := " ".join(name for name in left if name in self._cordoned):
            self.complain(f"Not finished, and still cordoned. To undo: kcache uncordon {cordoned}")


def printable(text: str) -> str:
    """Messages quote the server and its webhooks, whose text must not control the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", _with_flags(text))


def _with_flags(text: str) -> str:
    for argument, flag in _FLAGS.items():
        text = text.replace(argument, flag)
    return text


def _write(stream: TextIO, text: str) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        # A reader that has had enough, such as `head`, must not leave a node half drained.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
