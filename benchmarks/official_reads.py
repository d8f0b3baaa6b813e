"""The synchronous `kubernetes` client: reads from the cache beside live ones, in turns."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from kubernetes import client, config

import kcache.kubernetes

ROUNDS = 15
THREADS = 16


def _median_seconds(threads, **calls):
    """The time for each call. `calls` maps a name to (function of the round, calls in a thread)."""

    def repeat(call, repeats, round_number):
        for _ in range(repeats):
            call(round_number)

    times = {name: [] for name in calls}
    with ThreadPoolExecutor(threads) as pool:
        for round_number in range(ROUNDS):
            for name, (call, repeats) in calls.items():
                began = time.perf_counter()
                for each in [
                    pool.submit(repeat, call, repeats, round_number) for _ in range(threads)
                ]:
                    each.result()
                times[name].append((time.perf_counter() - began) / repeats / threads)
    return {name: statistics.median(each) for name, each in times.items()}


def _on_node(v1, number, **options):
    selector = f"spec.nodeName=node-{number}"
    return v1.list_pod_for_all_namespaces(field_selector=selector, **options).items


def _compare(stock, cached):
    some = [pod.metadata for pod in _on_node(stock, 0)]

    def lists(v1, **options):
        return lambda number: [
            (pod.metadata.name, pod.status.phase) for pod in _on_node(v1, number, **options)
        ]

    def gets(v1, read=lambda pod: (pod.metadata.name, pod.status.phase)):
        def call(number):
            wanted = some[number % len(some)]
            return read(v1.read_namespaced_pod(wanted.name, wanted.namespace))

        return call

    def image(pod):
        return pod.metadata.name, pod.status.phase, pod.spec.containers[0].image

    assert lists(cached)(0) == lists(stock)(0) != []
    assert gets(cached, image)(0) == gets(stock, image)(0)
    # The server answers version 0 from memory, which is the fastest that a live list can be.
    live_list = lists(stock, resource_version="0")
    return {
        "get": _median_seconds(1, stock=(gets(stock), 30), kcache=(gets(cached), 500)),
        "threads": _median_seconds(THREADS, stock=(gets(stock), 6), kcache=(gets(cached), 200)),
        "image": _median_seconds(
            1, stock=(gets(stock, image), 30), kcache=(gets(cached, image), 500)
        ),
        "list": _median_seconds(1, stock=(live_list, 1), kcache=(lists(cached), 50)),
    }


async def compare(kubeconfig):
    configuration = client.Configuration()
    config.load_kube_config(kubeconfig, client_configuration=configuration)
    configuration.connection_pool_maxsize = THREADS
    options = {"cache": [client.V1Pod], "discovery_cache": None, "sync_timeout": 600}
    with (
        client.ApiClient(configuration) as stock,
        kcache.kubernetes.ApiClient(configuration, **options) as cached,
    ):
        cached.wait_synced()
        result = _compare(client.CoreV1Api(stock), client.CoreV1Api(cached))
        assert not cached.statistics().live_reads
    return result
