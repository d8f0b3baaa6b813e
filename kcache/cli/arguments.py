"""The commands and their flags."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Sequence
from typing import Any

from kcache.cli import caching
from kcache.cli.parser import (
    ArgumentError,
    Parser,
    any_selector,
    dry_run,
    duration,
    node_name,
    seconds_or_duration,
    selector,
    whole_number,
)
from kcache.config.kuberc import Preferences, load_preferences
from kcache.util.version import VERSION

_COMMANDS = {
    "drain": "Cordon nodes and evict their pods, as kubectl drain does.",
    "cordon": "Mark nodes as unschedulable.",
    "uncordon": "Mark nodes as schedulable again.",
}
_DRAIN_EPILOG = """\
examples:
  kcache drain node-1 --ignore-daemonsets --timeout=10m
  kcache drain -l pool=old --ignore-daemonsets --dry-run=client
  kcache drain -l pool=old --ignore-daemonsets --max-concurrent=2

exit codes:
  0  drained                       4  timed out on a pod, a volume or a workload
  1  any other failure             5  no such node
  2  bad arguments or kubeconfig   6  forbidden
  3  a pod may not be evicted    130  interrupted (SIGTERM: 143); run it again to go on
"""
# These change nothing that kubectl does to a node, and a script that passes them must still run.
_IGNORED = ("-n", "--namespace", "--log-flush-frequency", "--vmodule")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Raises ArgumentError or ConfigurationError, or SystemExit once it has printed help."""
    arguments = _parse_words(words)
    preferences = load_preferences(arguments.kuberc, arguments.command)
    if defaults := _default_flags(preferences, arguments.command, words):
        arguments = _parse_words(words, defaults)
    arguments.preferences = preferences
    if arguments.match_server_version:
        raise ArgumentError("--match-server-version cannot be met: kcache has no kubectl's version")
    if arguments.nodes and arguments.selector:
        raise ArgumentError("give either names of nodes or --selector, not both")
    if not arguments.nodes and not arguments.selector:
        usage = f"kcache {arguments.command} --help"
        raise ArgumentError(f"name a node, or select some with -l; see '{usage}'")
    return arguments


def _parse_words(words: Sequence[str], defaults: Sequence[str] = ()) -> argparse.Namespace:
    # As in kubectl, the flags that choose the cluster may stand before the command.
    first = Parser(add_help=False)
    _add_cluster_flags(first)
    arguments, default_rest = first.parse_known_args(defaults)
    arguments, rest = first.parse_known_args(list(first.with_values(words)), arguments)
    if rest[:1] in (["help"], ["version"]):
        rest = [*rest[1:2], f"--{rest[0]}"]
    if not rest or rest[0] not in _COMMANDS:
        _answer_without_command(rest)
    arguments.command, *rest = rest
    parser = _command_parser(arguments.command)
    rest = [*default_rest, *parser.with_values(rest)]
    _, unknown = parser.parse_known_intermixed_args(rest, arguments)
    if unknown:
        raise ArgumentError(_explain_unknown(unknown[0], parser))
    return arguments


def _default_flags(preferences: Preferences, command: str, words: Sequence[str]) -> list[str]:
    """A kuberc's defaults for the flags that are not given. Short flags win by coming later."""
    given = {word.partition("=")[0] for word in words}
    flags = [
        f"--{name}={value}" for name, value in preferences.defaults if f"--{name}" not in given
    ]
    try:
        _parse_words([command, *flags])
    except ArgumentError as error:
        raise ArgumentError(f"{preferences.where}: {error}") from None
    return flags


def _answer_without_command(words: Sequence[str]) -> None:
    commands = caching.COMMANDS | _COMMANDS
    parser = Parser(
        prog="kcache",
        usage="kcache COMMAND [arguments]",
        description="commands:\n" + "".join(f"  {c:10}{text}\n" for c, text in commands.items()),
        epilog="'kcache COMMAND --help' lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"kcache {VERSION}")
    parser.parse_known_args(words[:1] or ["--help"])
    raise ArgumentError(f"{words[0]!r} is not a command; start with {', '.join(commands)}")


def _explain_unknown(word: str, parser: Parser) -> str:
    flag = word.partition("=")[0]  # Its value may be a secret.
    close = difflib.get_close_matches(flag, re.findall(r"--[a-z-]+", parser.format_help()), 1, 0.75)
    advice = f"did you mean {close[0]}?" if close else f"see '{parser.prog} --help'"
    return f"unknown flag {flag}; {advice}"


def _command_parser(command: str) -> Parser:
    parser = Parser(
        prog=f"kcache {command}",
        usage="%(prog)s (NODE ... | -l SELECTOR) [flags]",
        description=_COMMANDS[command],
        epilog=_DRAIN_EPILOG if command == "drain" else None,
    )
    add = parser.add_argument
    add("nodes", nargs="*", type=node_name, help=argparse.SUPPRESS)
    add("-l", "--selector", type=selector, help="choose the nodes by their labels")
    add(
        "--dry-run",
        **parser.switch("--dry-run", implied="client", type=dry_run, default=None),
        help="change nothing: =client predicts, =server asks the apiserver",
    )
    add("-o", "--output", choices=["json"], metavar="json", help="print one report, at the end")
    if command == "drain":
        _add_kubectl_drain_flags(parser)
        _add_rolling_flags(parser)
        _add_policy_flags(parser)
    _add_cluster_flags(parser)
    return parser


def _add_kubectl_drain_flags(parser: Parser) -> None:
    add = parser.add_argument_group("as in kubectl drain").add_argument
    for flag, text in {
        "--ignore-daemonsets": "leave DaemonSet pods, which otherwise stop the drain",
        "--delete-emptydir-data": "evict pods whose emptyDir data will be lost",
        "--force": "evict pods that no controller will replace",
        "--disable-eviction": "delete pods, regardless of their disruption budgets",
    }.items():
        add(flag, **parser.switch(flag), help=text)
    old_name = parser.switch("--delete-local-data", dest="delete_emptydir_data")
    add("--delete-local-data", **old_name, help=argparse.SUPPRESS)
    add("--pod-selector", type=any_selector, metavar="SELECTOR", help="drain only these pods")
    add(
        "--timeout",
        type=duration,
        metavar="DURATION",
        help="for each node, such as 1m30s. The default is 0, for no limit, or 30m with"
        " --max-concurrent",
    )
    seconds: dict[str, Any] = {"type": whole_number(), "metavar": "SECONDS", "default": -1}
    add("--grace-period", **seconds, help="in place of each pod's own, unless negative")
    add(
        "--skip-wait-for-delete-timeout",
        **seconds,
        help="if above 0, stop waiting for a pod this long after its grace period ended",
    )
    add("--chunk-size", type=whole_number(), help=argparse.SUPPRESS)


def _add_rolling_flags(parser: Parser) -> None:
    add = parser.add_argument_group("rolling through a node pool").add_argument
    add(
        "--max-concurrent",
        type=whole_number(1),
        metavar="N",
        help="drain N nodes at a time, and cordon the next only when the workloads are whole"
        " again (without it, as kubectl: cordon all, then drain one by one)",
    )
    add(
        "--max-failed",
        type=whole_number(0),
        metavar="N",
        help="begin no further node once more than N have failed (0 with --max-concurrent)",
    )
    for flag, text in {
        "--replacement-timeout": "for workloads to be whole, unless 0 (5m with --max-concurrent)",
        "--detach-timeout": "for a pod's volumes to detach, after its grace period (2m)",
        "--reattach-timeout": "for them to attach elsewhere (90s with --max-concurrent)",
    }.items():
        add(flag, type=duration, metavar="DURATION", help=text)


def _add_policy_flags(parser: Parser) -> None:
    add = parser.add_argument_group("rules for pods (each may be repeated)").add_argument
    for flag, text in {
        "--skip-pods": "leave them on the node",
        "--wait-for-pods": "wait until they finish by themselves",
        "--evict-first": "evict them before the others",
        "--evict-last": "evict them after the others, but before system-critical pods",
    }.items():
        add(flag, type=selector, action="append", default=[], metavar="SELECTOR", help=text)


def _add_cluster_flags(parser: Parser) -> None:
    add = parser.add_argument_group("the cluster, as in kubectl").add_argument
    for flag in ("--kubeconfig", "--certificate-authority", "--client-certificate", "--client-key"):
        add(flag, metavar="FILE")
    for flag in ("--context", "--cluster", "--user", "--tls-server-name"):
        add(flag, metavar="NAME")
    add("-s", "--server", metavar="URL")
    add("--token")
    add("--insecure-skip-tls-verify", **parser.switch("--insecure-skip-tls-verify"))
    add("--as", dest="as_user", metavar="USER")
    add("--as-group", action="append", metavar="GROUP")
    add("--as-uid", metavar="UID")
    add("--request-timeout", type=seconds_or_duration, metavar="DURATION")
    add("-v", "--v", type=whole_number(), default=0, metavar="LEVEL", help="log to stderr")
    add("--kuberc", metavar="FILE", help="kubectl's preferences; by default ~/.kube/kuberc")
    add("--cache-dir", metavar="FOLDER")
    for flag in ("--disable-compression", "--warnings-as-errors"):
        add(flag, **parser.switch(flag))
    add("--match-server-version", **parser.switch("--match-server-version"), help=argparse.SUPPRESS)
    add(*_IGNORED, dest="ignored", help=argparse.SUPPRESS)
