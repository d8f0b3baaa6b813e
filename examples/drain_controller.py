"""Drain the nodes that ask for it, a few at a time.

    python examples/drain_controller.py --kubeconfig PATH --namespace default
    kubectl annotate node NODE drain.example.com/requested=true      # or a taint with that key
    kubectl wait node NODE --for=condition=Drained --timeout=2h

Progress shows in the node's `Drained` condition and in its Events. Withdrawing the request stops
the drain and removes the condition; as after `kubectl drain`, the node stays cordoned. Any number
of replicas may run: drain_controller.yaml deploys two, with the least rights that they need.
"""

import argparse
import asyncio
import contextlib
import datetime
import logging
import signal
import sys

import prometheus_client
from aiohttp import web
from kubernetes_asyncio import client

import kcache
from kcache.controller import Controller, Key, LeaderElection
from kcache.drain import Drainer, DrainError
from kcache.metrics import Collector

NAME = "drain-controller"
REQUEST = "drain.example.com/requested"
CONDITION = "Drained"
# A failed drain leaves its node cordoned, so it keeps its slot: or else one bad budget could end
# up cordoning the whole cluster.
HOLDS_A_SLOT = ("Draining", "DrainFailed")
REQUEST_TIMEOUT = 30
LONGEST_MESSAGE = 1000

log = logging.getLogger(NAME)


def is_requested(node):
    annotated = (node.metadata.annotations or {}).get(REQUEST) == "true"
    return annotated or any(taint.key == REQUEST for taint in node.spec.taints or ())


def condition_of(node):
    return next((each for each in node.status.conditions or () if each.type == CONDITION), None)


def reason_of(node):
    return getattr(condition_of(node), "reason", None)


class DrainController:
    """Drains take hours, so they run beside `reconcile`, which only starts and stops them."""

    def __init__(self, api, drainer, *, identity, max_concurrent, retry_after):
        self.core = client.CoreV1Api(api)
        self.drainer = drainer
        self.identity = identity
        self.max_concurrent = max_concurrent
        self.retry_after = retry_after
        self.controller = Controller(
            api,
            client.V1Node,
            self.reconcile,
            name=NAME,
            workers=4,
            timeout=120,
            max_backoff=60,
            update_filter=lambda old, new: (
                is_requested(new) or condition_of(new) or is_requested(old)
            ),
        )
        self.slots, self.waiting, self.drains = set(), {}, {}

    async def lead(self):
        """One term as the leader. All that the last leader left behind is on the nodes."""
        self.slots, self.waiting, self.drains = await self.find_unfinished(), {}, {}
        for name in self.slots:
            self.controller.enqueue(Key(name))
        async with asyncio.TaskGroup() as self.tasks:
            await self.controller.run()

    async def find_unfinished(self):
        with kcache.live():  # A standby's cache may lag behind the last leader's writes.
            nodes = (await self.core.list_node()).items
        return {node.metadata.name for node in nodes if reason_of(node) in HOLDS_A_SLOT}

    async def reconcile(self, key):
        was_draining = key.name in self.drains
        node = await self.read(key.name)
        if node is None or not is_requested(node):
            await self.withdraw(key.name, node)
        elif was_draining:
            pass
        elif reason_of(node) == "Drained" and node.spec.unschedulable:
            self.free_slot(key.name)
        elif key.name in self.slots or len(self.slots) < self.max_concurrent:
            self.slots.add(key.name)
            self.waiting.pop(key.name, None)
            self.drains[key.name] = self.tasks.create_task(self.drain(key.name))
        else:
            self.waiting[key.name] = None
            await self.report(key.name, "Waiting", "other nodes are being drained")

    async def withdraw(self, name, node):
        if drain := self.drains.pop(name, None):
            drain.cancel()
            await asyncio.wait([drain])
            node = await self.read(name)
        self.waiting.pop(name, None)
        self.free_slot(name)
        if node is not None and condition_of(node):
            await self.patch_condition(name, {"$patch": "delete"})
            await self.record_event(node, "DrainWithdrawn", "the request was removed")

    def free_slot(self, name):
        if name in self.slots:
            self.slots.remove(name)
            for other in self.waiting:
                self.controller.enqueue(Key(other))

    async def drain(self, name):
        while True:
            try:
                await self.report(name, "Draining", f"{self.identity} is evicting pods")
                try:
                    result = await self.drainer.drain(name, on_event=self.show_progress)
                except DrainError as error:
                    await self.report(name, "DrainFailed", str(error))
                else:
                    await self.report(name, "Drained", f"evicted {len(result.evicted)} pods")
                    break
            except Exception:
                log.exception("%s: cannot report on the drain", name)
            await asyncio.sleep(self.retry_after)
        self.drains.pop(name, None)
        self.controller.enqueue(Key(name))

    async def show_progress(self, event):
        log.info("%s", event)
        if event.type == "warning" and (node := await self.read(event.node)):
            await self.record_event(node, "DrainWarning", str(event))

    async def read(self, name):
        """From the cache, but unlike `controller.get` never older than our own last write."""
        try:
            return await self.core.read_node(name)
        except client.ApiException as error:
            if error.status != 404:
                raise
            return None

    async def report(self, name, reason, message):
        if (node := await self.read(name)) is None:
            return
        before, message = condition_of(node), message[:LONGEST_MESSAGE]
        if before and (before.reason, before.message) == (reason, message):
            return
        condition = {"status": str(reason == "Drained"), "reason": reason, "message": message}
        if not before or before.status != condition["status"]:
            condition["lastTransitionTime"] = now()
        await self.patch_condition(name, condition)
        await self.record_event(node, reason, message)

    async def patch_condition(self, name, fields):
        # A strategic merge, which leaves the kubelet's conditions alone.
        body = {"status": {"conditions": [{"type": CONDITION, **fields}]}}
        await self.core.patch_node_status(name, body)

    async def record_event(self, node, reason, message):
        name = node.metadata.name
        log.info("%s: %s: %s", name, reason, message)
        event = {
            "metadata": {"generateName": f"{NAME}-"},
            "involvedObject": {"kind": "Node", "name": name, "uid": node.metadata.uid},
            "type": "Warning" if reason in ("DrainFailed", "DrainWarning") else "Normal",
            "reason": reason,
            "message": message[:LONGEST_MESSAGE],
            "source": {"component": NAME},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        }
        try:
            await self.core.create_namespaced_event("default", event)
        except Exception as error:  # No drain should fail for want of an Event.
            log.warning("%s: cannot record an Event: %s", name, error)


def now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@contextlib.asynccontextmanager
async def serving(host, port, api, controller, election):
    """Served from the event loop, so that the liveness probe fails if that is stuck."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(api, controller, election))

    def probe(passes):
        async def answer(request):
            return web.Response(text="ok") if passes() else web.Response(status=503)

        return answer

    async def metrics(request):
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=prometheus_client.generate_latest(registry), headers=headers)

    application = web.Application()
    application.router.add_get("/healthz", probe(lambda: election.healthy))
    application.router.add_get("/readyz", probe(lambda: api.statistics().ready))
    application.router.add_get("/metrics", metrics)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        log.info("serving /healthz, /readyz and /metrics on port %d", runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


async def run(options):
    configuration = await kcache.load_configuration(options.kubeconfig, namespace=options.namespace)
    async with kcache.ApiClient(
        configuration, cache=[client.V1Node], request_timeout=REQUEST_TIMEOUT, discovery_cache=None
    ) as api:
        election = LeaderElection(
            api,
            NAME,
            lease_duration=options.lease_duration,
            renew_deadline=options.lease_duration * 2 / 3,
            retry_period=options.lease_duration * 2 / 15,
        )
        drainer = Drainer(
            api,
            timeout=options.timeout,
            allow_empty_dir=options.allow_empty_dir,
            allow_unmanaged=options.allow_unmanaged,
        )
        drains = DrainController(
            api,
            drainer,
            identity=election.identity,
            max_concurrent=options.max_concurrent,
            retry_after=options.retry_after,
        )
        # Entered before the election, so that a standby's caches are warm too.
        endpoints = serving(options.host, options.port, api, drains.controller, election)
        async with endpoints, drainer, drains.controller:
            log.info("standing for election as %s", election.identity)
            await election.run(drains.lead)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--kubeconfig", help="by default as kubectl finds it, or the pod's service account")
    add("--namespace", help="where the Lease is kept; by default the context's or the pod's")
    add("--max-concurrent", type=int, default=1, help="nodes drained at once (1)")
    add("--timeout", type=float, default=7200, help="seconds until a drain fails (7200)")
    add("--retry-after", type=float, default=60, help="seconds until it is tried again (60)")
    add("--allow-empty-dir", action="store_true", help="evict pods whose emptyDir data is lost")
    add("--allow-unmanaged", action="store_true", help="evict pods that nothing will replace")
    add("--lease-duration", type=int, default=15, help="seconds until a standby takes over (15)")
    add("--host", default="127.0.0.1", help="address for health and metrics (127.0.0.1)")
    add("--port", type=int, default=8080, help="(8080)")
    options = parser.parse_args(arguments)
    if not all(n > 0 for n in (options.max_concurrent, options.timeout, options.retry_after)):
        parser.error("--max-concurrent, --timeout and --retry-after must be above 0")
    if options.lease_duration < 3:
        parser.error("--lease-duration must be at least 3")
    return options


async def main(arguments=None):
    """Runs until SIGTERM or SIGINT, then stops its drains and hands the Lease over."""
    running = asyncio.create_task(run(parse(arguments)))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    except (kcache.Error, OSError) as error:
        return f"{NAME}: {error}"


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    sys.exit(asyncio.run(main()))
