"""The commands, on the fake apiserver with its simulated controllers."""

import asyncio
import json
import os
import pty
import signal
from pathlib import Path

import pytest

from kcache.cli.main import main
from tests.cli.support import KCACHE, Finished, started
from tests.support import pod, status

DEMO = Path(__file__).parents[2] / "examples/node_drain_demo.yaml"
DRAIN = "drain --ignore-daemonsets"


@pytest.fixture
def server(fake_apiserver, monkeypatch):
    fake_apiserver.simulate()
    fake_apiserver.objects.load(DEMO)
    monkeypatch.setenv("KUBECONFIG", str(fake_apiserver.kubeconfig))
    monkeypatch.setattr("kcache.drain.failures._FORBIDDEN_FOR", 0.1)
    return fake_apiserver


@pytest.fixture
def kcache(server, capsys):
    return lambda line: Finished(main(line.split()), *capsys.readouterr())


def close_budget(server):
    server.objects.patch("pdb", "web", "shop", body={"spec": {"maxUnavailable": 0}})


def cordoned(server):
    nodes = server.objects.list("nodes")
    return [node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")]


def apps_on(server, node):
    pods = server.objects.list("pods", field_selector=f"spec.nodeName={node}")
    return {each["metadata"]["labels"]["app"] for each in pods}


def test_a_drain_prints_kubectls_lines(kcache, server):
    code, out, error = kcache(f"{DRAIN} node-1")
    lines = out.splitlines()
    assert (code, lines[0], lines[-1]) == (0, "node/node-1 cordoned", "node/node-1 drained")
    assert {"evicting pod shop/db-0", "pod/db-0 evicted"} < set(lines)
    assert len(lines) == 2 + 2 * 8
    assert "it belongs to a DaemonSet" in error
    assert apps_on(server, "node-1") == {"logs"}


def test_cordon_and_uncordon(kcache, server):
    assert kcache("cordon node-1 --dry-run=server").out == "node/node-1 cordoned (server dry run)\n"
    assert kcache("cordon node-1") == (0, "node/node-1 cordoned\n", "")
    assert kcache("cordon node-1").out == "node/node-1 already cordoned\n"
    assert kcache("uncordon node-1 node-9").code == 5
    assert cordoned(server) == ["node-1"]
    nodes = json.loads(kcache("uncordon node-1 node-2 -o json").out)["nodes"]
    assert [(each["status"], each["changed"]) for each in nodes] == [
        ("uncordoned", True),
        ("uncordoned", False),
    ]
    assert kcache("cordon -l pool=none") == (0, "", "No node matches pool=none\n")
    assert cordoned(server) == []


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        (f"{DRAIN} Node_1", 2, "not a node name"),
        (f"{DRAIN} node-1 --context=nobody", 2, "nobody"),
        ("drain node-1", 3, "(use --ignore-daemonsets)"),
        (f"{DRAIN} node-2", 3, "shop/bare: no controller would replace it (use --force)"),
        (f"{DRAIN} node-1 --dry-run=server", 3, "would not let 4 pods go"),
        (f"{DRAIN} node-1 --timeout=200ms", 4, "the budget shop/web allows no eviction"),
        (f"{DRAIN} node-9", 5, "not found"),
        (f"{DRAIN} node-1 --as=alice", 6, 'User "alice" cannot get'),
    ],
)
def test_exit_codes(kcache, server, line, code, text):
    close_budget(server)
    bare = pod("bare", nodeName="node-2") | {"apiVersion": "v1", "kind": "Pod"}
    bare["metadata"]["namespace"] = "shop"
    server.objects.create(bare)
    finished = kcache(line)
    assert (finished.code, text in finished.error) == (code, True), finished


def test_flags_choose_the_user_and_the_cluster(kcache, server):
    assert 'User "bob"' in kcache("cordon node-1 --user=bob").error
    assert kcache("cordon node-1 --cluster=nowhere").code == 2
    assert kcache(f"--server={server.url} --token=admin --context= cordon node-1").code == 0


def test_a_missing_right_is_mentioned_once(kcache, server):
    server.faults.deny(resource="volumeattachments")
    code, _, error = kcache(f"{DRAIN} node-1 node-2")
    assert (code, error.count("volumeattachments"), "would be safer" in error) == (0, 1, True)


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ("", ["pod/db-0 deleted"]),
        ("--dry-run=client", ["evicting pod shop/db-0 (dry run)"]),
        ("--dry-run=server", []),
    ],
)
def test_disable_eviction_prints_kubectls_lines(kcache, flags, lines):
    selector = "--pod-selector=statefulset.kubernetes.io/pod-name=db-0"
    assert (
        kcache(f"drain node-1 --disable-eviction {selector} {flags}").out.splitlines()[1:-1]
        == lines
    )


@pytest.mark.parametrize(("flags", "code"), [("", 0), ("--warnings-as-errors", 1)])
def test_the_servers_warnings_are_printed_once(kcache, server, flags, code):
    headers = {"Warning": '299 - "a \\"frozen\\" node, mind", 299 - "another"'}
    node = server.objects.get("nodes", "node-1")
    server.faults.respond(200, body=node, headers=headers, times=None, resource="nodes")
    finished = kcache(f"cordon node-1 {flags}")
    assert finished.error.splitlines()[:2] == ['Warning: a "frozen" node, mind', "Warning: another"]
    assert (finished.code, finished.error.count("Warning:")) == (code, 2)


def test_flags_for_the_client(kcache, server, tmp_path):
    assert kcache(f"{DRAIN} node-1 --disable-compression --cache-dir={tmp_path}").code == 0
    assert {each.headers["Accept-Encoding"] for each in server.requests} == {"identity"}
    assert list((tmp_path / "kcache").iterdir())


def test_a_warning_about_the_kubeconfig_is_shown(kcache, server, tmp_path):
    document = json.loads(server.kubeconfig.read_text())
    document["users"][0]["user"]["token-file"] = "x"
    (tmp_path / "config").write_text(json.dumps(document))
    assert (
        "Warning: ignoring a field" in kcache(f"cordon node-1 --kubeconfig={tmp_path}/config").error
    )


def test_the_report_in_json_after_a_node_that_fails(kcache, server):
    close_budget(server)
    code, out, _ = kcache(f"{DRAIN} node-1 node-2 --timeout=1s -o json")
    report = json.loads(out)
    first, second = report["nodes"]
    assert (code, report["version"], report["error"]["code"]) == (4, 1, "timeout")
    assert (first["status"], second["status"]) == ("failed", "drained")
    web = [why for name, why in first["blocked"].items() if name.startswith("shop/web")]
    assert [why["budgets"] for why in web] == [["shop/web"]] * 4


def test_a_roll_goes_on_after_a_failure_only_if_told_to(kcache, server):
    code, _, error = kcache("drain node-1 node-2 --max-concurrent=1")
    assert (code, cordoned(server)) == (3, ["node-1"])
    assert "Not begun: node-2" in error
    code = kcache("drain node-1 node-2 --max-concurrent=1 --max-failed=1").code
    assert (code, cordoned(server)) == (3, ["node-1", "node-2"])


def test_a_roll_names_the_workload_that_is_short(kcache, server):
    kcache("cordon " + " ".join(node["metadata"]["name"] for node in server.objects.list("nodes")))
    roll = "drain node-1 node-2 --pod-selector=app=mailer --max-concurrent=1"
    code, out, error = kcache(f"{roll} --replacement-timeout=100ms")
    assert (code, "drained" in out) == (4, False)
    assert "the ReplicaSet shop/mailer" in error
    assert "has no node to run on" in error
    assert kcache(f"{roll} --replacement-timeout=0").code == 0


def test_a_dry_run_says_what_would_wait(kcache, server):
    code, out, error = kcache(f"{DRAIN} node-1 --dry-run=client")
    assert (code, out.count("evicting pod"), error.count("would wait: the budget")) == (0, 8, 3)
    assert all(line.endswith(" (dry run)") for line in out.splitlines())
    assert {request.method for request in server.requests} == {"GET"}


def test_rules(kcache, server):
    rules = "--skip-pods app=web --evict-first app=mailer --evict-last app=db"
    lines = kcache(f"{DRAIN} node-1 {rules}").out.splitlines()
    apps = [line.partition("/")[2].partition("-")[0] for line in lines if "pod" in line]
    assert apps == ["mailer"] * 4 + ["db"] * 4
    assert apps_on(server, "node-1") == {"logs", "web"}


def test_a_log_names_a_pod_that_is_slow_to_terminate(kcache, server, monkeypatch):
    monkeypatch.setattr("kcache.cli.live._SUMMARY_INTERVAL", 0.05)
    server.objects.patch("pods", "db-0", "shop", body={"metadata": {"finalizers": ["a.io/b"]}})
    selector = "statefulset.kubernetes.io/pod-name=db-0"
    error = kcache(f"drain node-1 --pod-selector={selector} --timeout=1s").error
    assert (
        "node-1: waiting for 1 pod\n  shop/db-0: it is still terminating, held by a.io/b" in error
    )


def test_a_servers_message_cannot_control_the_terminal(kcache, server):
    refusal = status(400, "BadRequest", "no\x1b[2J")
    server.faults.respond(400, body=refusal, times=None, resource="pods/eviction")
    error = kcache(f"{DRAIN} node-1 --timeout=200ms").error
    assert ("no?[2J" in error, "\x1b" in error) == (True, False)


async def test_a_terminal_shows_what_blocks_until_it_is_interrupted(server, monkeypatch):
    close_budget(server)
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 4096)

    try:
        async with started(*KCACHE, *DRAIN.split(), "node-1", stderr=terminal) as process:
            os.close(terminal)
            await asyncio.to_thread(read_until, b"and 3 more: the budget shop/web")
            process.send_signal(signal.SIGINT)
            await asyncio.to_thread(read_until, b"kcache uncordon node-1")
            out, _ = await process.communicate()
    finally:
        os.close(screen)
    assert (process.returncode, b"\x1b" in out) == (130, False)
    assert out.startswith(b"node/node-1 cordoned\n")


async def test_a_drain_outlives_the_reader_of_its_output_until_sigterm(server):
    close_budget(server)
    reader, writer = os.pipe()
    os.close(reader)
    async with started(*KCACHE, *DRAIN.split(), "node-1", stdout=writer) as process:
        os.close(writer)
        await server.requests.wait_for(count=4, timeout=60, resource="pods/eviction")
        process.terminate()
        _, error = await process.communicate()
    assert (process.returncode, b"Traceback" in error) == (143, False), error
