"""A program that makes its calls through one interface. It is told on its input which to time.

python -m benchmarks.calls.program LIBRARY WAY
"""

import asyncio
import contextlib
import importlib
import inspect
import json
import os
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from benchmarks.calls.work import WORK

OWN_CLASSES = {
    "kubernetes": "kcache.kubernetes",
    "kubernetes_asyncio": "kcache",
    "kubernetes.aio": "kcache.kubernetes.aio",
}
SECONDS = 0.25


async def settled(value):
    return await value if inspect.isawaitable(value) else value


class Apis:
    """What the calls are made on."""

    def __init__(self, library, api, listers):
        client = importlib.import_module(f"{library}.client")
        self.core, self.custom = client.CoreV1Api(api), client.CustomObjectsApi(api)
        self.listers = listers
        self.is_async = library != "kubernetes"
        self._watch = importlib.import_module(f"{library}.watch").Watch

    def watch_events(self, count):
        def watch():
            stream = self._watch().stream(self.core.list_namespaced_event, "team-0")
            with contextlib.closing(stream):
                return sorted(next(stream)["object"].metadata.name for _ in range(count))

        async def watch_async():
            async with self._watch().stream(self.core.list_namespaced_event, "team-0") as stream:
                return sorted([(await anext(stream))["object"].metadata.name for _ in range(count)])

        return watch_async() if self.is_async else watch()


async def connect(library, way):
    client, config = (importlib.import_module(f"{library}.{part}") for part in ("client", "config"))
    configuration = client.Configuration()
    kubeconfig = os.environ["KUBECONFIG"]
    await settled(config.load_kube_config(kubeconfig, client_configuration=configuration))
    configuration.connection_pool_maxsize = 200
    if way not in ("class", "lister"):
        return Apis(library, client.ApiClient(configuration), None)
    api = importlib.import_module(OWN_CLASSES[library]).ApiClient(configuration)
    names = ("pods", "events", "widgets") if way == "lister" else ()
    return Apis(library, api, {name: await settled(api.lister(name)) for name in names})


@contextlib.contextmanager
def busy_thread():
    def compute():
        while not is_over:
            sum(range(1000))

    is_over = False
    (thread := threading.Thread(target=compute)).start()
    try:
        yield
    finally:
        is_over = True
        thread.join()


async def measure(apis, work, least):
    """The seconds for each call, and a digest of the answer. `least` is for each caller."""
    call, answers = work.lister if apis.listers else work.call, []

    def is_due(made):
        return made < max(1, least) or time.perf_counter() < began + SECONDS

    def caller(_):
        made = 0
        while is_due(made):
            answers[:], made = [work.read(call(apis))], made + 1
        return made

    async def async_caller():
        made = 0
        while is_due(made):
            answers[:], made = [work.read(await settled(call(apis)))], made + 1
        return made

    with busy_thread() if work.is_crowded else contextlib.nullcontext():
        began = time.perf_counter()
        if apis.is_async:
            counts = await asyncio.gather(*(async_caller() for _ in range(work.callers)))
        else:
            with ThreadPoolExecutor(work.callers) as pool:
                counts = list(pool.map(caller, range(work.callers)))
        seconds = time.perf_counter() - began
    return seconds / sum(counts), zlib.crc32(repr(answers).encode())


async def main(library, way):
    apis = await connect(library, way)
    # Not a blocking read, since the loop must go on reading its watches.
    while line := await asyncio.to_thread(sys.stdin.readline):
        least, name = line.strip().split(" ", 1)
        print(json.dumps(await measure(apis, WORK[name], int(least))), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
