"""Recorded pods, replayed faster and in greater numbers than an apiserver here could serve them.

Run as a program, it is the server: `python -m benchmarks.replay RECORDING`. A request's
path begins with `/PODS/EVENTS`: how many pods to list, and how many changes to send after them.
"""

import asyncio
import contextlib
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgspec
from aiohttp import web
from kubernetes_asyncio import client, watch

from benchmarks.meters import measuring, memory
from kcache import ApiClient  # Now, or the first measurement would include its import.

PODS_PER_NODE = 100
_RESOURCE = {"name": "pods", "kind": "Pod", "namespaced": True, "verbs": ["get", "list", "watch"]}
_DISCOVERY = {
    "api": {"kind": "APIVersions", "versions": ["v1"]},
    "apis": {"kind": "APIGroupList", "groups": []},
    "api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [_RESOURCE]},
    "version": {"major": "1", "minor": "34"},
}
_BATCH = 50


def _template(pod):
    """A pod's watch event, with holes for what differs between its replays."""
    metadata = pod["metadata"]
    metadata |= {"name": f"{metadata['name']}-@n", "uid": "uid-@n", "resourceVersion": "@v"}
    metadata["labels"]["app"] = "app-@a"
    metadata["ownerReferences"][0]["uid"] = "owner-@a"
    pod["spec"]["nodeName"] = "node-@h"
    pod["status"]["podIP"] = "ip-@n"
    event = {"type": "@t", "object": {"kind": "Pod", "apiVersion": "v1", **pod}}
    text = msgspec.json.encode(event).decode().replace("%", "%%")
    return re.sub(r'@([nvaht])"', r'%(\1)s"', text) + "\n"


def _serve(recording):
    templates = [_template(pod) for pod in msgspec.json.decode(recording)["items"]]

    def event(change, number, version, pods):
        holes = {"n": number, "a": number // 50, "h": number % pods // PODS_PER_NODE}
        return templates[number % len(templates)] % (holes | {"t": change, "v": version})

    def stream(pods, changes, *, listing):
        if listing:
            yield from (event("ADDED", number, number + 1, pods) for number in range(pods))
            marker = {
                "resourceVersion": f"{pods}",
                "annotations": {"k8s.io/initial-events-end": "true"},
            }
            yield (
                msgspec.json.encode({"type": "BOOKMARK", "object": {"metadata": marker}}).decode()
                + "\n"
            )
        # In each ten changes, eight pods are updated and the oldest is replaced by a new one.
        for step in range(changes):
            oldest, place = divmod(step, 10)
            change, number = {0: ("DELETED", oldest), 1: ("ADDED", oldest + pods)}.get(
                place, ("MODIFIED", oldest + 1 + step % (pods - 1))
            )
            yield event(change, number, pods + step + 1, pods)

    async def handle(request):
        _, pods, changes, path = request.path.split("/", 3)
        if path.rstrip("/") in _DISCOVERY:
            return web.json_response(_DISCOVERY[path.rstrip("/")])
        response, batch = web.StreamResponse(headers={"Content-Type": "application/json"}), []
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for line in stream(
                int(pods), int(changes), listing="sendInitialEvents" in request.query
            ):
                batch.append(line)
                if len(batch) == _BATCH:
                    await response.write("".join(batch).encode())
                    batch.clear()
            await response.write("".join(batch).encode())
            await asyncio.sleep(3600)
        return response

    async def main():
        runner = web.ServerRunner(web.Server(handle, handler_cancellation=True, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # Ends with the benchmark.

    asyncio.run(main())


@contextlib.contextmanager
def serving(recording):
    command = [sys.executable, "-m", __spec__.name, recording]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.kill()


def _client(url, pods, changes=0):
    configuration = client.Configuration(host=f"{url}/{pods}/{changes}")
    return ApiClient(configuration, max_staleness=3600, discovery_cache=None)


async def stock_events(url, pods, changes):
    """Events for each second of CPU, through the stock Watch into a dict."""
    store, seen = {}, 0
    configuration = client.Configuration(host=f"{url}/{pods}/{changes}")
    async with client.ApiClient(configuration) as api, watch.Watch() as watcher:
        began = time.process_time()
        async for event in watcher.stream(client.CoreV1Api(api).list_pod_for_all_namespaces):
            store[event["object"].metadata.name] = event["object"]
            if (seen := seen + 1) == changes:
                return changes / (time.process_time() - began)


async def kcache_events(url, pods, changes):
    """The same into the store and one handler, and the memory held as the churn goes on."""
    async with _client(url, pods, changes) as api:
        informer, handled, held = api.informer(client.V1Pod), [], []
        count = 0

        def handle(pod):
            nonlocal count
            count += 1
            handled[:] = [pod.metadata.name]

        informer.add_handler(on_add=handle, on_update=handle, on_delete=handle)
        baseline = memory()
        await informer.wait_synced(600)
        began, before = time.process_time(), count
        for quarter in range(1, 5):
            while informer.statistics()[0].events < changes * quarter // 4:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            held.append(memory() - baseline)
        while informer.statistics()[0].handler_backlog:  # noqa: ASYNC110
            await asyncio.sleep(0)
        seconds = time.process_time() - began
        assert len(informer.by_key) == pods
        # Changes that were merged in the handler's backlog do not count.
        return {"rate": min(count - before, changes) / seconds, "held": held}


async def growth(url, pods):
    async with measuring() as result:
        api = _client(url, pods)
        informer = api.informer(client.V1Pod)
        await informer.wait_synced(600)
    assert len(informer.by_key) == pods
    v1, times = client.CoreV1Api(api), []
    for node in range(50):
        began = time.perf_counter()
        listed = await v1.list_pod_for_all_namespaces(field_selector=f"spec.nodeName=node-{node}")
        assert len([(pod.metadata.name, pod.status.phase) for pod in listed.items]) == PODS_PER_NODE
        times.append(time.perf_counter() - began)
    return result | {"read": statistics.median(times)}


if __name__ == "__main__":
    _serve(Path(sys.argv[1]).read_bytes())
