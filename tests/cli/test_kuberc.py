"""kubectl's file of preferences."""

import json

import pytest

from kcache.cli.arguments import parse
from kcache.cli.main import main
from tests.config.support import SECRET, ScriptedPlugin, write

HEAD = "apiVersion: kubectl.config.k8s.io/v1beta1\nkind: Preference\n"


def defaults(command="drain", **flags):
    options = [{"name": name.replace("_", "-"), "default": value} for name, value in flags.items()]
    return HEAD + f"defaults: {json.dumps([{'command': command, 'options': options}])}\n"


DRY = defaults(dry_run="client")
ALPHA = """\
apiVersion: kubectl.config.k8s.io/v1alpha1
kind: Preference
overrides:
- command: drain
  flags: [{name: dry-run, default: client}]
"""


@pytest.fixture(autouse=True)
def kuberc(monkeypatch, tmp_path):
    """The path of the default file."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBERC", "KUBECTL_KUBERC"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / ".kube/kuberc"


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        (DRY, "drain a", {"dry_run": "client"}),
        (ALPHA, "drain a", {"dry_run": "client"}),
        (f"---\nkind: Other\n---\n{DRY}---\n{HEAD}", "drain a", {"dry_run": "client"}),
        ("\ufeff" + DRY.replace("\n", "\r\n"), "drain a", {"dry_run": "client"}),
        (DRY, "drain a --dry-run=none", {"dry_run": None}),
        (DRY, "cordon a", {"dry_run": None}),
        ("# Nothing yet.\n", "drain a", {"dry_run": None}),
        (defaults("get", output="wide"), "drain a", {"output": None}),
        (defaults("cordon", context="test"), "cordon a", {"context": "test"}),
        (defaults(context="test"), "--context live drain a", {"context": "live"}),
        (defaults(selector="a=b"), "drain -lc=d", {"selector": "c=d"}),
        (defaults(server="https://a"), "drain a -s https://b", {"server": "https://b"}),
        (defaults(as_group="a"), "drain a --as-group b", {"as_group": ["b"]}),
        (defaults(force="true", timeout="1m"), "drain a", {"force": True, "timeout": 60}),
    ],
)
def test_defaults_fill_in_the_flags_that_are_not_given(kuberc, text, line, expected):
    write(kuberc, text)
    arguments = vars(parse(line.split()))
    assert {name: arguments[name] for name in expected} == expected


def test_the_flag_wins_over_the_variable_and_that_over_the_default(kuberc, tmp_path, monkeypatch):
    def context(*flags):
        return parse(["drain", "a", *flags]).context

    assert context() is None
    write(kuberc, defaults(context="default"))
    assert context() == "default"
    monkeypatch.setenv("KUBERC", str(write(tmp_path / "b", defaults(context="variable"))))
    assert context() == "variable"
    assert context("--kuberc", str(write(tmp_path / "c", defaults(context="flag")))) == "flag"
    monkeypatch.setenv("KUBECTL_KUBERC", "false")
    assert context() is None
    monkeypatch.delenv("KUBECTL_KUBERC")
    monkeypatch.setenv("KUBERC", "off")
    assert context() is None
    assert main(["drain", "a", f"--kuberc={kuberc}"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"token: {SECRET}: x", "not valid YAML at line 1"),
        (DRY.replace("v1beta1", "v9"), "holds no Preference"),
        ("[]", "holds no Preference"),
        (defaults(force=True), "default must be text, not bool; put it in quotes"),
        (defaults(dry_run="yes"), "not none, client or server"),
        (defaults(password=SECRET), "unknown flag --password"),
        (defaults(__force="true"), "without dashes"),
        (HEAD + "credentialPluginPolicy: Some", "must be AllowAll, DenyAll or Allowlist"),
        (HEAD + "credentialPluginPolicy: Allowlist", "must name commands"),
        (HEAD + "credentialPluginAllowlist: [{name: a}]", "must name commands"),
    ],
)
def test_a_file_that_cannot_be_heeded_is_refused(kuberc, capsys, text, message):
    write(kuberc, text)
    assert main(["drain", "a"]) == 2
    error = capsys.readouterr().err
    assert (str(kuberc) in error, message in error, SECRET in error) == (True, True, False), error


def test_a_file_that_is_asked_for_must_exist(kuberc, capsys):
    assert main(["drain", "a", f"--kuberc={kuberc}"]) == 2
    assert "No such file" in capsys.readouterr().err


def test_a_misspelt_field_draws_a_warning(kuberc, capsys):
    write(kuberc, DRY.replace("options", "option"))
    main(["drain", "a"])
    assert "ignoring a field that is none of command, options" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("policy", "allowed", "runs"),
    [
        ("AllowAll", None, True),
        ("DenyAll", None, False),
        ("Allowlist", [{"command": "plugin"}], True),
        ("Allowlist", [{"name": "{path}"}], True),
        ("Allowlist", [{"command": "other"}, {"command": "/elsewhere/plugin"}], False),
    ],
)
def test_the_plugin_policy(kuberc, tmp_path, fake_apiserver, monkeypatch, policy, allowed, runs):
    plugin = ScriptedPlugin(tmp_path / "bin")
    plugin.gives(token="admin")
    monkeypatch.setenv("PATH", str(plugin.folder), prepend=":")
    document = json.loads(fake_apiserver.kubeconfig.read_text())
    document["users"] = [{"name": "admin", "user": plugin.user()}]
    allowlist = json.dumps(allowed).replace("{path}", str(plugin.path))
    write(kuberc, f"{HEAD}credentialPluginPolicy: {policy}\ncredentialPluginAllowlist: {allowlist}")
    words = ["cordon", "-l", "a=b", f"--kubeconfig={write(tmp_path / 'config', document)}"]
    assert (main(words), plugin.runs) == ((0, 1) if runs else (2, 0))
    assert main([*words, "--token=admin"]) == 0
