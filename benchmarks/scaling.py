"""Each feature at one size and at ten times that: how much more CPU and memory does it take?

    python -m benchmarks.scaling [--only watches]

The server is the fake, in this process. Each run of a feature has a process of its own.
"""

import argparse
import asyncio
import contextlib
import gc
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

from kubernetes_asyncio import client

import kcache
from benchmarks.contestants import stock_configuration
from benchmarks.meters import in_own_process
from benchmarks.report import duration, goals, mib, span, table, times
from kcache.controller import Controller
from kcache.drain import Drainer
from kcache.fleet import Fleet
from kcache.testing import FakeApiServer
from tests import population
from tests.discovery.crds import definition
from tests.support import until

OWN = {"discovery_cache": None}
ROUNDS = 3


class Feature(NamedTuple):
    """`use` yields once it is set up, and again once it has done the work that is measured."""

    title: str
    size: int
    objects: Callable
    use: Callable


FEATURES = {}


def feature(title, size, objects):
    def register(use):
        FEATURES[use.__name__] = Feature(title, size, objects, use)

    return register


def pods(count, *, nodes=1, namespaces=1):
    for number in range(count):
        body, status = population.varied_pod(number, nodes, 1)
        body["metadata"] |= {"name": f"pod-{number}", "namespace": f"team-{number % namespaces}"}
        body["metadata"]["ownerReferences"][0] |= {"uid": "owner", "kind": "Job"}
        yield body | {"status": status}


def five_pods_in_each(count):
    return pods(5 * count, namespaces=count)


def few_pods(_):
    return pods(20)


def ten_pods_on_each(count):
    for number in range(count):
        yield {"apiVersion": "v1", "kind": "Node", "metadata": {"name": f"node-{number}"}}
    yield from pods(10 * count, nodes=count)


def one_node(count):
    return [next(ten_pods_on_each(1)), *pods(count)]


def definitions(count):
    kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return (kind | definition(f"g{n // 8}.example.com", f"Kind{n}") for n in range(count))


@contextlib.asynccontextmanager
async def installed(configuration):
    kcache.install(**OWN)
    try:
        async with client.ApiClient(configuration) as api:
            yield client.CoreV1Api(api)
    finally:
        kcache.uninstall()


def touch(v1, name):
    change = {"metadata": {"annotations": {"changed": str(time.time_ns())}}}
    return v1.patch_namespaced_pod(name, "team-0", change)


@feature("`KCACHE=auto`: poll {} pods by name, 5 times", 100, pods)
async def polls(configuration, count):
    async with installed(configuration) as v1:
        yield
        for number in list(range(count)) * 5:
            await v1.read_namespaced_pod(f"pod-{number}", "team-0")
        assert kcache.statistics().hits > count
        yield


@feature("`KCACHE=auto`: list each of {} namespaces, 20 times", 10, five_pods_in_each)
async def namespaces(configuration, count):
    async with installed(configuration) as v1:
        yield
        for number in list(range(count)) * 20:
            assert len((await v1.list_namespaced_pod(f"team-{number}")).items) == 5
        assert kcache.statistics().hits > count
        yield


@feature("`KCACHE=auto`: {} clients, 10 gets each", 20, few_pods)
async def clients(configuration, count):
    async with installed(configuration), contextlib.AsyncExitStack() as stack:
        apis = [
            await stack.enter_async_context(client.ApiClient(configuration)) for _ in range(count)
        ]
        yield
        for api in apis * 10:
            await client.CoreV1Api(api).read_namespaced_pod("pod-0", "team-0")
        yield


@feature("A lister of {} namespaces", 20, five_pods_in_each)
async def lister(configuration, count):
    async with kcache.ApiClient(configuration, **OWN) as api:
        yield
        held = await api.lister("pods", namespace=[f"team-{number}" for number in range(count)])
        assert len(held.list()) == 5 * count
        yield


@feature("{} cached pods, in pages of 50", 1000, pods)
async def pages(configuration, count):
    async with kcache.ApiClient(configuration, cache=["pods"], **OWN) as api:
        await api.wait_synced()
        call, seen, token = client.CoreV1Api(api).list_pod_for_all_namespaces, 0, None
        yield
        while token or not seen:
            page = await call(limit=50, _continue=token)
            seen, token = seen + len(page.items), page.metadata._continue
        assert seen == count and not api.statistics().live_reads
        yield


@feature("{} served watches, and an event for each", 100, pods)
async def watches(configuration, count):
    async with kcache.ApiClient(configuration, cache=["pods"], **OWN) as api:
        v1, names = client.CoreV1Api(api), [f"pod-{number}" for number in range(count)]
        version = (await v1.list_namespaced_pod("team-0", limit=1)).metadata.resource_version
        options = {"watch": True, "resource_version": version, "_preload_content": False}
        yield
        selectors = (f"metadata.name={name}" for name in names)
        streams = [
            await v1.list_namespaced_pod("team-0", field_selector=each, **options)
            for each in selectors
        ]
        for name, stream in zip(names, streams, strict=True):
            await touch(v1, name)
            assert b"MODIFIED" in await stream.content.readline()
        assert api.statistics().watch_hits == count
        yield
        for stream in streams:
            stream.close()


@feature("{} handlers, and 20 events", 100, few_pods)
async def handlers(configuration, count):
    async with kcache.ApiClient(configuration, **OWN) as api, api.informer("pods") as informer:
        calls = []
        yield
        for _ in range(count):
            informer.add_handler(on_update=lambda pod: calls.append(None))
        await api.wait_caught_up()
        for number in range(20):
            await touch(client.CoreV1Api(api), f"pod-{number}")
        await until(lambda: len(calls) == 20 * count)
        yield


async def create_all(api, count):
    create = client.CoreV1Api(api).create_namespaced_config_map
    body = {"metadata": {"generateName": "batch-"}}
    await asyncio.gather(*(create(f"team-{n % (count // 10)}", body) for n in range(count)))


@feature("The throttle: {} creates at once", 300, lambda count: five_pods_in_each(count // 10))
async def throttle(configuration, count):
    async with kcache.ApiClient(configuration, **OWN) as api:
        yield
        await create_all(api, count)
        yield


@feature("{} write budgets, with 10 creates each", 30, five_pods_in_each)
async def budgets(configuration, count):
    limits = {"writes_per_second": 20, "burst": 1}
    each = [kcache.WriteBudget(namespace=f"team-{number}", **limits) for number in range(count)]
    async with kcache.ApiClient(configuration, write_budgets=each, **OWN) as api:
        yield
        await create_all(api, 10 * count)
        yield


@feature("Discovery: 50 kinds among {} CRDs", 100, definitions)
async def discovery(configuration, count):
    async with kcache.ApiClient(configuration, **OWN) as api:
        yield
        for number in range(50):
            await api.discovery.resolve(f"Kind{number}")
        yield


@feature("A controller of {} pods", 1000, pods)
async def controller(configuration, count):
    async def reconcile(key):
        phases.append((await running.read(key)).status.phase)

    async with kcache.ApiClient(configuration, **OWN) as api:
        running, phases = Controller(api, client.V1Pod, reconcile, workers=8), []
        yield
        task = asyncio.create_task(running.run())
        await until(lambda: len(phases) == count)
        yield
        task.cancel()
        await asyncio.wait([task])


@feature("A lister on a fleet of {} clusters", 10, few_pods)
async def fleet(configuration, count):
    async with Fleet(**OWN) as clusters:
        yield
        for number in range(count):
            await clusters.join(f"cluster-{number}", configuration)
        assert len((await clusters.lister("pods", timeout=600)).list()) == count
        yield


async def drain(configuration, nodes, pods):
    async with kcache.ApiClient(configuration, **OWN) as api:
        yield
        names = [f"node-{number}" for number in range(nodes)]
        results = await Drainer(api, replacement_timeout=0).drain_many(names, max_concurrent=nodes)
        assert sum(len(result.evicted) for result in results.values()) == pods
        yield


@feature("Drain {} nodes at once", 10, ten_pods_on_each)
def drain_nodes(configuration, count):
    return drain(configuration, count, 10 * count)


@feature("Drain a node of {} pods", 100, one_node)
def drain_pods(configuration, count):
    return drain(configuration, 1, count)


async def measure(name, kubeconfig, count, traces_memory):
    """The CPU seconds, or the MiB at the peak. Tracing memory is too slow to do both at once."""
    import kcache.host.session  # noqa: F401 (or the work would include its import)

    steps = FEATURES[name].use(await stock_configuration(kubeconfig), count)
    await anext(steps)
    gc.collect()
    if traces_memory:
        tracemalloc.start()
    began = time.process_time()
    await anext(steps)
    seconds, peak = time.process_time() - began, tracemalloc.get_traced_memory()[1]
    await anext(steps, None)
    return peak / 2**20 if traces_memory else seconds


def costs(name, count):
    def run(traces_memory):
        with FakeApiServer() as server:
            server.objects.seed(*objects)
            arguments = name, server.kubeconfig, count, traces_memory
            return in_own_process("scaling", "measure", *arguments)

    objects = list(FEATURES[name].objects(count))
    # Noise only adds.
    return min(run(False) for _ in range(ROUNDS)), run(True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=[*FEATURES])
    ratios = []

    def row(name):
        title, size = FEATURES[name][:2]
        few, many = costs(name, size), costs(name, 10 * size)
        ratios.extend(more := [b / a for a, b in zip(few, many, strict=True)])
        title = title.format(f"{10 * size:,}")
        return [title, duration(many[0]), times(more[0]), mib(many[1]), times(more[1])]

    header = ["Beside a tenth as many", "CPU", "Times more", "Memory", "Times more"]
    table(header, map(row, parser.parse_args().only))
    goals([("Ten times as many of anything", "10x", span(ratios, times), max(ratios) <= 10)])


if __name__ == "__main__":
    main()
