"""Command lines, as scripts write them for kubectl and as people mistype them."""

import pytest

from kcache.cli.arguments import parse
from kcache.cli.main import main


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("drain a", {"force": False, "ignore_daemonsets": False, "dry_run": None, "timeout": None}),
        ("drain --force a --ignore-daemonsets b", {"nodes": ["a", "b"], "force": True}),
        ("drain node/a nodes/b no/c", {"nodes": ["a", "b", "c"]}),
        ("drain a --force=true --ignore-daemonsets=False", {"force": True, "ignore_daemonsets": 0}),
        ("drain a --delete-local-data", {"delete_emptydir_data": True}),
        ("drain a --timeout=1m30s", {"timeout": 90}),
        ("drain a --timeout 1.5h --request-timeout=5", {"timeout": 5400, "request_timeout": 5}),
        ("drain a --timeout=0 --grace-period -1", {"timeout": 0, "grace_period": -1}),
        ("drain --dry-run a", {"dry_run": "client", "nodes": ["a"]}),
        ("drain a --dry-run=server", {"dry_run": "server"}),
        ("drain a --dry-run=none", {"dry_run": None}),
        ("drain -lpool=old -ojson", {"selector": "pool=old", "output": "json"}),
        ("drain -l=pool=old -o=json -v=4", {"selector": "pool=old", "output": "json", "v": 4}),
        ("drain --selector=pool=old --pod-selector=", {"selector": "pool=old"}),
        ("drain a -n x --chunk-size=0 --cache-dir= --disable-compression", {"nodes": ["a"]}),
        ("--context drain cordon drain", {"context": "drain", "command": "cordon"}),
        ("--as-group=a uncordon n --as b --as-group c", {"as_user": "b", "as_group": ["a", "c"]}),
        ("drain -- a", {"nodes": ["a"]}),
    ],
)
def test_kubectls_spellings(line, expected):
    arguments = vars(parse(line.split()))
    assert {name: arguments[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("drain", "name a node"),
        ("drian a", "'drian' is not a command"),
        ("drain a -l b", "not both"),
        ("drain --selector=", "selector is empty"),
        ("drain -l a=b=c", "--selector"),
        ("drain a --timeout=90", "'90' is not a duration with a unit"),
        ("drain a --timeout=-5s", "negative"),
        ("drain a --timeout", "expected one argument"),
        ("drain a --grace-period=30s", "not a whole number"),
        ("drain a --max-concurrent=0", "at least 1"),
        ("drain a --dry-run=yes", "not none, client or server"),
        ("drain a --force=maybe", "neither true nor false"),
        ("drain a --ignore-daemonset", "did you mean --ignore-daemonsets?"),
        ("drain a --password=hunter2", "unknown flag --password;"),
        ("cordon a --force", "unknown flag --force"),
        ("drain a --match-server-version", "cannot be met"),
        ("drain a --server=https://a.invalid --as-group=g", "the command line (with as-groups"),
        ("drain a --server=https://a.invalid --client-key={}", "--client-key must be a file"),
        ("drain a -o yaml", "invalid choice"),
        ("drain a --kubeconfig=/no/such/file", "/no/such/file"),
    ],
)
def test_bad_arguments_get_one_line(line, text, capsys):
    assert main(line.split()) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n"), error[:7]) == ("", 1, "error: ")
    assert text in error


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("", "uncordon"),
        ("--version", "kcache 0."),
        ("drain --help", "exit codes"),
        ("help drain", "exit codes"),
    ],
)
def test_help(line, text, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    assert text in capsys.readouterr().out
