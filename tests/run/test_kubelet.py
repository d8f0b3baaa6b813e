"""kubectl, through the proxy and the real server, to a stand-in for the kubelet."""

import asyncio
import contextlib
import os
import re
from asyncio.subprocess import PIPE

import pytest

from tests.run.kubelet import Kubelet
from tests.run.running import running
from tests.support import other, pod, stock  # noqa: F401

# Larger than any buffer on the way.
PAYLOAD = os.urandom(1_500_000).hex().encode()
protocols = pytest.mark.parametrize("protocol", ["websocket", "SPDY"])


@pytest.fixture
def cluster(control_plane):
    return control_plane


@pytest.fixture(scope="module")
def tree(control_plane, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("tree"))
    variables = {"KCACHE_RUNTIME_DIR": folder, "XDG_CACHE_HOME": folder, "KUBERC": "off"}
    with running(control_plane.kubeconfig, **variables) as tree:
        yield tree


@pytest.fixture
async def kubelet(other, namespace):  # noqa: F811
    async with (kubelet := Kubelet()).listening() as port:
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        await other.create_node({"metadata": {"name": namespace}, "status": status})
        await other.create_namespaced_pod(namespace, pod("a", nodeName=namespace))
        await other.patch_namespaced_pod_status("a", namespace, {"status": {"phase": "Running"}})
        yield kubelet
        await other.delete_namespaced_pod("a", namespace, grace_period_seconds=0)
        await other.delete_node(namespace)


@pytest.fixture
def kubectl(cluster, tree, namespace, kubelet):
    @contextlib.asynccontextmanager
    async def kubectl(line, protocol="websocket"):
        names = "KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"
        environment = tree.environment | dict.fromkeys(names, str(protocol == "websocket").lower())
        command = cluster.kubectl, "-v=6", "--namespace", namespace, *line.split()
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        process = await asyncio.create_subprocess_exec(*command, env=environment, **pipes)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    return kubectl


def upgrades(log, tree):
    """kubectl falls back from a websocket to SPDY unasked, so only its log tells which it used."""
    lines = (line for line in log.decode().splitlines() if tree.url in line)
    found = (re.search(r"(GET|POST)\b.*/pods/a/(exec|portforward)", line) for line in lines)
    return {{"GET": "websocket", "POST": "SPDY"}[each[1]] for each in found if each}


@protocols
async def test_exec(kubectl, tree, protocol):
    async with kubectl("exec -i a -- shout", protocol) as process:
        process.stdin.write(b"hello\n")
        assert await process.stdout.readline() == b"HELLO\n"
        output, log = await process.communicate(PAYLOAD)
    assert (process.returncode, output) == (3, PAYLOAD.upper())
    assert upgrades(log, tree) == {protocol}


@protocols
async def test_port_forward(kubectl, tree, protocol):
    async with kubectl("port-forward --address=127.0.0.1 a :80", protocol) as process:
        port = int(re.search(rb":(\d+) ->", await process.stdout.readline())[1])
        for payload in (b"hello", PAYLOAD):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(payload)
                writer.write_eof()
                assert await reader.read() == payload.upper()
        process.terminate()
        assert upgrades(await process.stderr.read(), tree) == {protocol}


async def test_a_followed_log(kubectl, kubelet):
    async with kubectl("logs -f a") as process:
        for line in (b"one\n", b"two\n"):
            kubelet.log.put_nowait(line)
            assert await process.stdout.readline() == line
        kubelet.log.put_nowait(None)
        assert (await process.stdout.read(), await process.wait()) == (b"", 0)
