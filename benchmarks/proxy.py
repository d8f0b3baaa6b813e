"""What `kcache run` serves on one core, beside the apiserver and `kubectl proxy`. Linux only.

python -m benchmarks.proxy [--rounds 7] [--processes 100]
"""

import argparse
import asyncio
import contextlib
import os
import re
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil
from kubernetes_asyncio import client

from benchmarks.meters import memory
from kcache.testing import ControlPlane
from tests.population import pod, send
from tests.run.running import running
from tests.support import config_map, until

PODS = "/api/v1/namespaces/default/pods"
MAPS = "/api/v1/namespaces/default/configmaps"
SECONDS_A_TURN = 0.5
CONNECTIONS = 8
WATCHES_EACH = 10

WATCHER = """
import http.client, json, ssl, sys
address, authorization, authority, path, count = sys.argv[1:]
tls, watches = ssl.create_default_context(cadata=authority), []
for _ in range(int(count)):
    connection = http.client.HTTPSConnection(address, context=tls, timeout=120)
    connection.request("GET", path, headers={"Authorization": authorization})
    watches.append((connection, connection.getresponse()))
print(flush=True)
print(sum(json.loads(each.readline())["type"] == "ADDED" for _, each in watches), flush=True)
sys.stdin.read()
"""


class Contestant(NamedTuple):
    port: int
    tls: ssl.SSLContext | None
    authorization: str


async def gets(contestant, connections):
    """The seconds that each took. It is written on bare streams, to leave the servers the CPU."""
    head = f"GET {PODS}/a HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: {contestant.authorization}"
    request, times = f"{head}\r\n\r\n".encode(), []

    async def ask(reader, writer):
        while (began := time.perf_counter()) < end:
            writer.write(request)
            reply = await reader.readuntil(b"\r\n\r\n")
            assert reply.startswith(b"HTTP/1.1 200"), reply
            if length := re.search(rb"Content-Length: (\d+)", reply):
                await reader.readexactly(int(length[1]))
            else:
                await reader.readuntil(b"\r\n0\r\n\r\n")
            times.append(time.perf_counter() - began)
        writer.transport.abort()

    address = "127.0.0.1", contestant.port
    opened = [
        await asyncio.open_connection(*address, ssl=contestant.tls) for _ in range(connections)
    ]
    end = time.perf_counter() + SECONDS_A_TURN
    await asyncio.gather(*(ask(*each) for each in opened))
    return times


async def compare_gets(contestants, rounds, proxy):
    served, before = 0, sum(proxy.cpu_times()[:2])
    latencies, rates = ({name: [] for name in contestants} for _ in range(2))
    for _ in range(rounds):
        for name, each in contestants.items():
            alone, together = await gets(each, 1), await gets(each, CONNECTIONS)
            latencies[name].append(statistics.median(alone))
            rates[name].append(len(together) / SECONDS_A_TURN)
            served += len(alone + together) * (name == "kcache run")
    base = statistics.median(latencies["apiserver"])
    print(f"Gets of one pod: the median of {rounds} alternating rounds")
    for name in contestants:
        latency, rate = statistics.median(latencies[name]), statistics.median(rates[name])
        print(
            f"  {name:<14}{latency * 1e6:7,.0f} µs ({latency / base:.2f} of the apiserver's),"
            f" {rate:6,.0f} a second on {CONNECTIONS} connections"
        )
    # On a busy machine, the proxy gets less than a whole core.
    spent = sum(proxy.cpu_times()[:2]) - before
    print(f"  kcache run served {served / spent:,.0f} for each second of its CPU")


async def count_watches(plane, api, tree, processes):
    """By the server's own metrics."""

    def on_server():
        text = subprocess.check_output(
            [plane.kubectl, "--kubeconfig", plane.kubeconfig, "get", "--raw", "/metrics"], text=True
        )
        line = r'^apiserver_longrunning_requests\{.*resource="configmaps".*verb="WATCH".* (\d+)$'
        return sum(map(int, re.findall(line, text, re.MULTILINE)))

    before, address = on_server(), tree.url.removeprefix("https://")
    arguments = address, tree.authorization, tree.authority, f"{MAPS}?watch=1", str(WATCHES_EACH)
    command = [sys.executable, "-Sc", WATCHER, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    print(f"{processes * WATCHES_EACH:,} watches from {processes} processes")
    # The first few watches go to the server, and so earn the cache.
    for title in ("from cold", "once cached"):
        with contextlib.ExitStack() as stack:
            watchers = [subprocess.Popen(command, **pipes) for _ in range(processes)]  # noqa: ASYNC220
            for each in watchers:
                stack.enter_context(each)
                stack.callback(each.kill)
            for each in watchers:
                each.stdout.readline()
            await send(api, "POST", MAPS, config_map("a"))
            delivered = sum(int(each.stdout.readline()) for each in watchers)
            print(
                f"  {title:<14}{on_server() - before} on the server; {delivered:,} got the event;"
                f" the proxy holds {memory(pid=tree.process.pid):.0f} MiB"
            )
        await send(api, "DELETE", f"{MAPS}/a")


@contextlib.contextmanager
def kubectl_proxy(plane):
    command = [plane.kubectl, "--kubeconfig", plane.kubeconfig, "proxy", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Contestant(port_in(process.stdout.readline()), None, "")
        finally:
            process.kill()


def port_in(text):
    return int(text.rpartition(":")[2])


async def measure(plane, tree, plain, options):
    configuration = plane.configuration
    trust = ssl.create_default_context
    contestants = {
        "apiserver": Contestant(
            port_in(plane.url),
            trust(cafile=configuration.ssl_ca_cert),
            configuration.api_key["BearerToken"],
        ),
        "kubectl proxy": plain,
        "kcache run": Contestant(
            port_in(tree.url), trust(cadata=tree.authority), tree.authorization
        ),
    }
    # Only its main thread serves requests.
    os.sched_setaffinity(tree.process.pid, [max(os.sched_getaffinity(0))])
    async with client.ApiClient(configuration) as api:
        body, _ = pod(0, 1, 1)
        body["metadata"] |= {"name": "a", "namespace": "default", "ownerReferences": []}
        await send(api, "POST", PODS, body)
        await until(lambda: tree.is_hit(f"{PODS}/a"))
        await compare_gets(contestants, options.rounds, psutil.Process(tree.process.pid))
        await count_watches(plane, api, tree, options.processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--processes", type=int, default=100)
    options = parser.parse_args()
    with (
        ControlPlane() as plane,
        tempfile.TemporaryDirectory() as folder,
        running(plane.kubeconfig, KCACHE="auto", XDG_CACHE_HOME=folder) as tree,
        kubectl_proxy(plane) as plain,
    ):
        asyncio.run(measure(plane, tree, plain, options))


if __name__ == "__main__":
    main()
