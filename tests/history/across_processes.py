"""Checks that no read misses a write which kcache could have known of, across several processes.

Each worker is an unchanged program under `KCACHE=auto` or `kcache run`, which carries out commands
from its standard input. Each object holds a number that only rises, and the checker knows which
write has finished before each read begins.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kcache.testing.access import ADMIN, write_kubeconfig
from tests.run.running import running
from tests.support import config_map, until

WITH_OWN_CACHE = """
import kcache
kcache.install()
api = client.ApiClient(client.Configuration(host={host!r}), "Authorization", {token!r})

def warm():
    for _ in range(3):
        v1.list_namespaced_config_map(namespace, _preload_content=False).data
    now = kcache.statistics()
    return now.hits if all(each.watching for each in now.informers) else 0
"""

IN_A_TREE = """
api, hits = config.new_client_from_config(), 0

def warm():
    global hits
    reply = v1.list_namespaced_config_map(namespace, _preload_content=False)
    hits += bool(reply.data) and "X-Kcache-Source" in reply.headers
    return hits
"""

WORKER = """
import json, subprocess, sys
from kubernetes import client, config
namespace, setup, *kubectl = sys.argv[1:]
exec(setup)
v1 = client.CoreV1Api(api)

def put(name, number):
    v1.patch_namespaced_config_map(name, namespace, {"data": {"n": str(number)}})

def child(name, number):
    patch = json.dumps({"data": {"n": str(number)}})
    command = [*kubectl, "--namespace", namespace, "patch", "configmap", name, "--patch", patch]
    subprocess.run(command, check=True, capture_output=True)

def get(name):
    return int(v1.read_namespaced_config_map(name, namespace).data["n"])

def select(name):
    found = v1.list_namespaced_config_map(namespace, label_selector=f"group={name[-1]}")
    return next(int(each.data["n"]) for each in found.items if each.metadata.name == name)

for line in sys.stdin:
    command, *arguments = json.loads(line)
    print(json.dumps(globals()[command](*arguments)), flush=True)
"""

SWITCHES = {
    "own": "from kcache.consistency import writes; writes.record = lambda *arguments: None",
    "child": "from kcache.engine import other_writers; other_writers.usage_of_children = int",
    "sibling": "from kcache.processes.journal import Journal; Journal.read = lambda self: []",
    "pause": "from kcache.informers import reflector; reflector._QUIET_TURNS = 0",
    "cut": "from kcache.consistency import Freshness; Freshness.is_watched = lambda *_: True",
}
"""For each kind of step, code that switches off the mechanism which it relies on."""


class Worker:
    def __init__(self, process):
        self.process = process

    def tell(self, *command):
        self.process.stdin.write(json.dumps(command).encode() + b"\n")

    async def answer(self):
        return json.loads(await self.process.stdout.readline())

    async def do(self, *command):
        self.tell(*command)
        return await self.answer()

    async def warm(self):
        async def hits():
            return 0 < await self.do("warm") < await self.do("warm")

        await until(hits, timeout=120)


class Checker:
    """`proxy` stands before the workers alone. `stranger` is a stock `CoreV1Api`."""

    def __init__(self, proxy, stranger, namespace, kubectl, seed):
        self.proxy, self.stranger, self.namespace = proxy, stranger, namespace
        self.kubectl, self.random = kubectl, random.Random(seed)
        self.numbers, self.workers = {}, []
        self.reads, self.missed = Counter(), Counter()

    @contextlib.asynccontextmanager
    async def running(self, workers, objects, switch_off=""):
        for name in (f"o{n}" for n in range(objects)):
            made = config_map(name, {"group": name[-1]}, n="0")
            await self.stranger.create_namespaced_config_map(self.namespace, made)
            self.numbers[name] = 0
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        with self._surroundings(switch_off) as (setup, environment):
            command = sys.executable, "-c", WORKER, self.namespace, setup, *self.kubectl
            try:
                for _ in range(workers):
                    process = await asyncio.create_subprocess_exec(
                        *command, env=environment, **pipes
                    )
                    self.workers.append(Worker(process))
                yield self
            finally:
                for worker in self.workers:
                    worker.process.kill()
                    await worker.process.communicate()

    @contextlib.contextmanager
    def _surroundings(self, switch_off):
        """A worker's first code, and its environment."""
        token = self.proxy.upstream.api_key["BearerToken"]
        yield switch_off + WITH_OWN_CACHE.format(host=self.proxy.url, token=token), None

    def _holder_of_cache(self, reader):
        return reader.process

    async def step(self, kind):
        """A write that `kind` makes knowable, under a fault that would hide it, and then a read."""
        reader, sibling = self.random.sample(self.workers, 2)
        name = self.random.choice(list(self.numbers))
        self.numbers[name] += 1
        read = self.random.choice(["get", "select"]), name
        await reader.warm()
        if kind == "pause":
            seen = await self._read_after_a_pause(reader, read)
        elif kind == "cut":
            seen = await self._read_with_no_watch(reader, read)
        else:
            faults = self.proxy.faults
            with self.random.choice([faults.hold_watches, faults.silence_watches])():
                writer, how = sibling if kind == "sibling" else reader, "put"
                await writer.do("child" if kind == "child" else how, name, self.numbers[name])
                seen = await reader.do(*read)
            faults.end_watches()
        self.reads[kind] += 1
        self.missed[kind] += seen != self.numbers[name]

    async def _read_after_a_pause(self, reader, read):
        os.kill(paused := self._holder_of_cache(reader).pid, signal.SIGSTOP)
        try:
            for name in [*self.random.sample(list(self.numbers), 20), read[1]]:
                await self._write_as_stranger(name, note=str(self.random.random()))
            await asyncio.sleep(0.5)  # The pause is the fault.
            reader.tell(*read)
        finally:
            os.kill(paused, signal.SIGCONT)
        return await reader.answer()

    async def _read_with_no_watch(self, reader, read):
        with self.proxy.faults.respond(503, times=None, verb="watch"):
            self.proxy.faults.cut_watches()
            await self._write_as_stranger(read[1])
            await asyncio.sleep(1)  # The guarantee allows this long.
            return await reader.do(*read)

    async def _write_as_stranger(self, name, **more):
        data = {"n": str(self.numbers[name]), **more}
        await self.stranger.patch_namespaced_config_map(name, self.namespace, {"data": data})


class TreeChecker(Checker):
    """Its workers and their kubectl run under one `kcache run`, and have no kcache in them."""

    @contextlib.contextmanager
    def _surroundings(self, switch_off):
        token = self.proxy.upstream.api_key["BearerToken"].removeprefix("Bearer ")
        with tempfile.TemporaryDirectory() as folder:
            write_kubeconfig(path := Path(folder, "kubeconfig"), self.proxy.url, {ADMIN: token})
            with running(path, prelude=switch_off) as self._tree:
                yield IN_A_TREE, self._tree.environment | {"KCACHE": "off"}

    def _holder_of_cache(self, reader):
        return self._tree.process
