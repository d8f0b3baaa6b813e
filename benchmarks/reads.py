"""Drop-in reads from the cache beside the stock client's live ones, in alternating rounds."""

import statistics
import time
from types import SimpleNamespace

from kubernetes_asyncio import client

import kcache
from benchmarks.contestants import stock_configuration

ROUNDS = 15


async def _median_seconds(**calls):
    """`calls` maps a name to (function of the round, repeats in a round)."""
    times = {name: [] for name in calls}
    for round_number in range(ROUNDS):
        for name, (call, repeats) in calls.items():
            began = time.perf_counter()
            for _ in range(repeats):
                await call(round_number)
            times[name].append((time.perf_counter() - began) / repeats)
    return {name: statistics.median(each) for name, each in times.items()}


async def compare(kubeconfig):
    configuration = await stock_configuration(kubeconfig)
    async with (
        client.ApiClient(configuration) as stock_api,
        kcache.ApiClient(configuration, cache=[client.V1Pod], discovery_cache=None) as cached_api,
        kcache.ApiClient(configuration, cache=None, discovery_cache=None) as uncached_api,
    ):
        stock, cached, uncached = map(client.CoreV1Api, (stock_api, cached_api, uncached_api))
        await cached_api.wait_synced(600)

        def on_node(v1, number, **options):
            selector = f"spec.nodeName=node-{number}"
            return v1.list_pod_for_all_namespaces(field_selector=selector, **options)

        def lists(v1, **options):
            async def call(number):
                pods = (await on_node(v1, number, **options)).items
                return [(pod.metadata.name, pod.status.phase) for pod in pods]

            return call

        def deep_lists(v1, **options):
            async def call(number):
                pods = (await on_node(v1, number, **options)).items
                return [(pod.metadata.labels["app"], pod.spec.containers[0].image) for pod in pods]

            return call

        assert await deep_lists(cached)(0) == await deep_lists(stock)(0)
        assert await lists(cached)(0) == await lists(stock)(0) != []
        some = [pod.metadata for pod in (await on_node(stock, 0)).items]

        def gets(v1):
            async def call(number):
                wanted = some[number % len(some)]
                pod = await v1.read_namespaced_pod(wanted.name, wanted.namespace)
                return pod.metadata.name, pod.status.phase, pod.spec.containers[0].image

            return call

        text = await (await on_node(stock, 0, _preload_content=False)).text()

        async def stock_dicts(_):
            return stock_api.deserialize(SimpleNamespace(data=text), "V1PodList").to_dict()

        async def cached_dicts(_):
            return (await on_node(cached, 0)).to_dict()

        assert (await cached_dicts(0))["items"] == (await stock_dicts(0))["items"]
        return {
            "list": await _median_seconds(
                stock=(lists(stock, resource_version="0"), 1),
                uncached=(lists(uncached, resource_version="0"), 3),
                kcache=(lists(cached), 50),
            ),
            "deep_list": await _median_seconds(
                stock=(deep_lists(stock, resource_version="0"), 1),
                kcache=(deep_lists(cached), 30),
            ),
            "get": await _median_seconds(stock=(gets(stock), 30), kcache=(gets(cached), 500)),
            "to_dict": await _median_seconds(stock=(stock_dicts, 1), kcache=(cached_dicts, 3)),
        }
