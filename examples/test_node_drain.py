"""Runs the example as a user would."""

import asyncio
import re
import signal
import sys
from pathlib import Path

import pytest

from kcache.testing import ControlPlane
from tests.population import populate

SCRIPT = Path(__file__).with_name("node_drain.py")


async def start(*arguments):
    return await asyncio.create_subprocess_exec(
        sys.executable,
        SCRIPT,
        *arguments,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )


async def run(*arguments):
    process = await start(*arguments)
    output, _ = await process.communicate()
    return process.returncode, output.decode()


@pytest.fixture
def server(fake_apiserver, monkeypatch):
    fake_apiserver.simulate()
    fake_apiserver.objects.load(SCRIPT.with_name("node_drain_demo.yaml"))
    monkeypatch.setenv("KUBECONFIG", str(fake_apiserver.kubeconfig))
    return fake_apiserver


def close_budget(server):
    server.objects.patch("pdb", "web", "shop", body={"spec": {"maxUnavailable": 0}})


async def test_the_demo_waits_for_a_budget_and_moves_volumes_with_no_refusal():
    code, output = await run("--demo")
    assert code == 0, output
    assert "the budget shop/web" in output
    steps = re.findall(r"shop/(db-\d): (evicted|detached|reattached)", output)
    assert steps == [
        (db, s) for db in ("db-0", "db-1") for s in ("evicted", "detached", "reattached")
    ]
    assert "Pods: 8 evicted, 1 skipped" in output
    assert "POST   10 x 201\n" in output  # Two ask for the rights to list webhooks.
    assert "\x1b" not in output


@pytest.mark.slow
async def test_exit_codes(server):
    close_budget(server)
    spec = {"nodeName": "node-2", "containers": [{"name": "main", "image": "main"}]}
    metadata = {"name": "bare", "namespace": "shop"}
    server.objects.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    cases = [
        (2, "name a node", []),
        (2, "timeout must be", ["node-1", "--timeout=0"]),
        (2, "nobody", ["node-1", "--context=nobody"]),
        (3, "shop/bare: no controller", ["node-2"]),
        (4, "the budget shop/web allows no eviction", ["node-1", "--timeout=0.2"]),
        (5, "no such node", ["node-9"]),
        (6, "forbidden", ["node-1", "--context=alice"]),
    ]
    outcomes = await asyncio.gather(*(run(*arguments) for *_, arguments in cases))
    for (expected, text, _), (code, output) in zip(cases, outcomes, strict=True):
        assert (code, text in output, "Traceback" in output) == (expected, True, False), output


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_interrupted_then_uncordoned(server, stop):
    close_budget(server)
    process = await start("node-1")
    async for line in process.stdout:
        if b"allows no eviction" in line:
            break
    process.send_signal(stop)
    output, _ = await process.communicate()
    assert (process.returncode, b"Traceback" in output) == (128 + stop, False), output
    assert server.objects.get("node", "node-1")["spec"]["unschedulable"]
    assert await run("node-1", "--uncordon") == (0, "node-1: uncordoned\n")


@pytest.mark.real
@pytest.mark.since(27, "aggregated discovery")
async def test_drains_a_node_of_a_real_cluster_of_2000_pods():
    async with ControlPlane() as plane:
        await populate(plane.configuration, nodes=20, pods=2000, namespaces=20)
        code, output = await run("node-3", f"--kubeconfig={plane.kubeconfig}")
    assert code == 0, output
    assert "Pods: 100 evicted" in output
    assert "POST   100 x 201\n" in output
    assert "Cached: 20 nodes" in output
    assert int(re.search(r"Requests: (\d+)", output)[1]) < 140
