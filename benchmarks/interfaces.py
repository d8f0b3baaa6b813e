"""What a read and a write cost the program through each interface, beside the stock client.

python -m benchmarks.interfaces
"""

import asyncio
import contextlib
import json
import os
import ssl
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import kubernetes
import kubernetes_asyncio
import psutil

import kcache
import kcache.kubernetes
from kcache.testing import ControlPlane
from tests.population import populate

ROUNDS = 9
PODS = 100


def calls_of(v1, name):
    """Each call, and how often it is made in a round."""
    return {
        "get": (lambda: v1.read_namespaced_pod(name, "team-0"), 50),
        f"list of {PODS}": (lambda: v1.list_namespaced_pod("team-0"), 3),
        "write": (lambda: v1.patch_namespace("default", {"metadata": {}}), 50),
    }


async def measure(v1, name):
    """Microseconds of CPU, with kcache's thread, and of waiting, for each kind of call."""
    figures = {}
    for kind, (call, repeats) in calls_of(v1, name).items():
        for timed in (False, True):
            cpu, began = time.process_time(), time.perf_counter()
            for _ in range(repeats if timed else 2):
                result = await result if asyncio.iscoroutine(result := call()) else result
                pods = [] if kind == "write" else getattr(result, "items", [result])
                assert all(pod.metadata.name and pod.status.phase for pod in pods)
        spent = time.process_time() - cpu, time.perf_counter() - began
        figures[kind] = [1e6 * each / repeats for each in spent]
    return figures


@contextlib.asynccontextmanager
async def interface(library, how, plane):
    options = {"cache": [kcache.Cached("pods", namespace="team-0")]}
    is_async, kubeconfig = library is kubernetes_asyncio, str(plane.kubeconfig)
    configuration = library.client.Configuration()
    loading = library.config.load_kube_config(kubeconfig, client_configuration=configuration)
    await (loading if is_async else asyncio.sleep(0))
    async with contextlib.AsyncExitStack() as stack:
        if how == "install()":
            kcache.install(**options)
            stack.callback(kcache.uninstall)
        own = kcache.ApiClient if is_async else kcache.kubernetes.ApiClient
        is_own = how == "kcache's class"
        api = own(configuration, **options) if is_own else library.client.ApiClient(configuration)
        await stack.enter_async_context(api) if is_async else stack.enter_context(api)
        yield library.client.CoreV1Api(api)


async def compare_clients(plane, name):
    for library in (kubernetes, kubernetes_asyncio):
        rounds = {how: [] for how in ("stock", "install()", "kcache's class")}
        for _ in range(ROUNDS):
            for how, figures in rounds.items():
                async with interface(library, how, plane) as v1:
                    figures.append(await measure(v1, name))
        print(f"\n{library.__name__}: µs of CPU, and of waiting")
        for kind in rounds["stock"][0]:
            row = [
                "{} {:,.0f} / {:,.0f}".format(
                    how, *map(statistics.median, zip(*(r[kind] for r in each), strict=True))
                )
                for how, each in rounds.items()
            ]
            print(f"  {kind:12}", *row, sep="   ")


async def load(session, url, callers, seconds=3):
    """Gets a second, and their median latency in µs."""
    latencies, end = [], time.perf_counter() + seconds

    async def caller():
        while (began := time.perf_counter()) < end:
            async with session.get(url) as reply:
                await reply.read()
                reply.raise_for_status()
            latencies.append(time.perf_counter() - began)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return len(latencies) / seconds, 1e6 * statistics.median(latencies)


async def compare_proxies(plane, name):
    path, environment = (
        f"/api/v1/namespaces/team-0/pods/{name}",
        {"KUBECONFIG": str(plane.kubeconfig)},
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | environment}
    run = [sys.executable, "-m", "kcache", "run", "--", "sh", "-c", "echo $KCACHE_PROXY_FILE; cat"]
    ours = await asyncio.create_subprocess_exec(*run, **pipes)
    theirs = await asyncio.create_subprocess_exec(plane.kubectl, "proxy", "--port=0", **pipes)
    try:
        file = Path((await ours.stdout.readline()).decode().strip())
        found, admin = json.loads(file.read_text()), plane.configuration  # noqa: ASYNC240
        address = (await theirs.stdout.readline()).split()[-1].decode()
        targets = {
            "apiserver": (plane.url, admin.api_key["BearerToken"], {"cafile": admin.ssl_ca_cert}),
            "kubectl proxy": (f"http://{address}", "", {}),
            "kcache run": (
                found["url"],
                f"Bearer {found['token']}",
                {"cadata": found["authority"]},
            ),
        }
        print("\nA get through a proxy")
        for label, (url, token, trust) in targets.items():
            connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(**trust))
            headers = {"Authorization": token} if token else {}
            async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:
                _, latency = await load(session, path, 1)
                rate, _ = await load(session, path, 16)
                print(
                    f"  {label:14}{latency:,.0f} µs from one caller; {rate:,.0f} a second from 16"
                )
                if label == "kcache run":
                    await print_rate_for_one_core(session, ours, path)
    finally:
        theirs.terminate()
        ours.stdin.close()
        await asyncio.gather(ours.wait(), theirs.wait())


async def print_rate_for_one_core(session, proxy, path):
    process = psutil.Process(proxy.pid)
    before = sum(process.cpu_times()[:2])
    rate, _ = await load(session, path, 16)
    per_second = 3 * rate / (sum(process.cpu_times()[:2]) - before)
    print(f"  {'':14}{per_second:,.0f} for each second of its CPU")


async def main():
    async with ControlPlane() as plane:
        await populate(plane.configuration, nodes=1, pods=PODS, namespaces=1)
        async with kcache.ApiClient(plane.configuration) as api:
            name = (await api.lister("pods")).list()[0].metadata.name
        await compare_clients(plane, name)
        await compare_proxies(plane, name)


if __name__ == "__main__":
    asyncio.run(main())
