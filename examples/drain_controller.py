"""Drain the nodes that ask for it, a few at a time.

    python examples/drain_controller.py --kubeconfig PATH --namespace default
    kubectl annotate node NODE drain.example.com/requested=true      # or a taint with that key
    kubectl wait node NODE --for=condition=Drained --timeout=2h

The node's `Drained` condition names the pods and budgets that block, and its Events keep the
history. A node begins when its workloads are whole, and keeps its turn until they are whole again.
One that fails lets the next begin, and queues again. Withdrawing the request stops the drain and
removes the condition; as after `kubectl drain`, the node stays cordoned. Any number of replicas
may run: drain_controller.yaml deploys two, with the least rights that they need.

The condition's reason is `Waiting`, then `Draining`, or after a timeout `DrainFailed`. While more
than `--max-failed` nodes have failed, only those are tried. A new leader resumes from the nodes.
"""

import argparse
import asyncio
import logging
import sys
import time

from kubernetes_asyncio import client
from prometheus_client import REGISTRY

import kcache
from kcache.controller import (
    Controller,
    EventRecorder,
    Key,
    LeaderElection,
    find_condition,
    make_condition,
)
from kcache.drain import Drainer, DrainError
from kcache.metrics import Collector
from kcache.program import run_controllers

NAME = "drain-controller"
REQUEST = "drain.example.com/requested"
CONDITION = "Drained"
# The drainer keeps this on a node until its workloads are whole again.
WORKLOADS_ANNOTATION = "drain.kcache.io/workloads"
REQUEST_TIMEOUT = 30
LONGEST_MESSAGE = 1000
# Seconds between looks at what blocks a drain. The condition is written only if that has changed.
REPORT_INTERVAL = 2

log = logging.getLogger(NAME)


def is_requested(node):
    annotated = (node.metadata.annotations or {}).get(REQUEST) == "true"
    return annotated or any(taint.key == REQUEST for taint in node.spec.taints or ())


def condition_of(node):
    return find_condition(node, CONDITION)


def reason_of(node):
    return getattr(condition_of(node), "reason", None)


def is_empty(node):
    return reason_of(node) == "Drained" and node.spec.unschedulable


def describe(blocked):
    """Those that only wait their turn come last, since the message may be cut short."""
    pods = sorted(blocked, key=lambda pod: (blocked[pod].code == "queued", pod))
    return "".join(f"\n{pod}: {blocked[pod]}" for pod in pods)


class DrainController(Controller):
    """Drains take hours, so they run beside `reconcile`, which only starts and stops them."""

    def __init__(self, api, drainer, identity, options):
        super().__init__(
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
        self.core = client.CoreV1Api(api)
        self.recorder = EventRecorder(api, NAME)
        self.drainer = drainer
        self.identity = identity
        self.options = options

    async def run(self):
        """One term as the leader. All that the last leader left behind is on the nodes."""
        with kcache.live():  # A standby's cache may lag behind the last leader's writes.
            nodes = (await self.core.list_node()).items
        reasons = {node.metadata.name: reason_of(node) for node in nodes}
        self.slots = {name for name in reasons if reasons[name] == "Draining"}
        self.slots |= {node.metadata.name for node in nodes if self.awaits_workloads(node)}
        retry_at = time.monotonic() + self.options.retry_after
        self.failed = {name: retry_at for name in reasons if reasons[name] == "DrainFailed"}
        self.waiting, self.drains = {}, {}
        for name in (*self.slots, *self.failed):
            self.enqueue(Key(name))
        async with asyncio.TaskGroup() as self.tasks:
            await super().run()

    async def reconcile(self, key):
        name, was_draining = key.name, key.name in self.drains
        node = await self.read(Key(name))
        if node is None or not is_requested(node):
            await self.withdraw(name, node)
        elif was_draining:
            pass
        elif is_empty(node) and not self.awaits_workloads(node):
            self.release(name)
        elif (pause := self.failed.get(name, 0) - time.monotonic()) > 0:
            self.enqueue(key, after=pause)
        elif self.take_slot(name):
            self.drains[name] = self.tasks.create_task(self.drain(name, is_empty(node)))
        elif name not in self.failed:
            why = "too many drains have failed" if self.halted else "other nodes are being drained"
            await self.report(name, "Waiting", why)

    def awaits_workloads(self, node):
        """Whether a node is empty, but the pods that left it have yet to be replaced."""
        is_noted = WORKLOADS_ANNOTATION in (node.metadata.annotations or {})
        return is_noted and is_empty(node) and self.options.replacement_timeout > 0

    @property
    def halted(self):
        """Failed nodes stay cordoned, so with no limit one bad budget could cordon them all."""
        return len(self.failed) > self.options.max_failed

    def take_slot(self, name):
        """First come, first served, so that retries cannot keep other nodes out."""
        if name not in self.slots:
            self.waiting.setdefault(name)
            queue = [each for each in self.waiting if each in self.failed or not self.halted]
            if name in queue[: max(self.options.max_concurrent - len(self.slots), 0)]:
                del self.waiting[name]
                self.slots.add(name)
        return name in self.slots

    def release(self, name, *, retry_at=None):
        if name in self.slots or name in self.failed or name in self.waiting:
            self.slots.discard(name)
            self.failed.pop(name, None)
            self.waiting.pop(name, None)
            for other in self.waiting:
                self.enqueue(Key(other))
        if retry_at:
            self.failed[name] = retry_at

    async def withdraw(self, name, node):
        if drain := self.drains.pop(name, None):
            drain.cancel()
            await asyncio.wait([drain])
            node = await self.read(Key(name))
        self.release(name)
        if node is not None and condition_of(node):
            await self.patch_condition(name, {"$patch": "delete"})
            await self.record_event(node, "DrainWithdrawn", "the request was removed")

    async def drain(self, name, was_empty):
        drained = False
        try:
            drained = await self.drain_and_report(name, was_empty)
        except Exception:
            log.exception("%s: cannot report on the drain", name)
        retry_at = None if drained else time.monotonic() + self.options.retry_after
        self.release(name, retry_at=retry_at)
        self.drains.pop(name, None)
        self.enqueue(Key(name))

    async def drain_and_report(self, name, was_empty):
        events = []

        async def on_event(event):
            log.info("%s", event)
            events.append(event.type)
            if event.type == "warning" and (node := await self.read(Key(name))):
                await self.record_event(node, "DrainWarning", str(event))

        async def report_progress():
            if was_empty:  # An earlier leader has said so.
                return
            # An empty node is ready for maintenance, though it keeps its slot for a while.
            if "emptied" in events or "drained" in events:
                await self.report(name, "Drained", f"evicted {events.count('evicted')} pods")
            else:
                blocked = describe(self.drainer.statistics().blocked.get(name, {}))
                await self.report(name, "Draining", f"{self.identity} is evicting pods{blocked}")

        await report_progress()
        drain = asyncio.create_task(self.drainer.drain(name, on_event=on_event))
        try:
            while not (await asyncio.wait([drain], timeout=REPORT_INTERVAL))[0]:
                try:
                    await report_progress()
                except Exception as error:  # The drain outlasts an outage, and so must this loop.
                    log.warning("%s: cannot report progress: %s", name, error)
            await drain
        except DrainError as error:
            await self.report(name, "DrainFailed", str(error))
            return False
        finally:
            drain.cancel()
            await asyncio.wait([drain])
        await report_progress()
        return True

    async def report(self, name, reason, message):
        if (node := await self.read(Key(name))) is None:
            return
        before, message = condition_of(node), message[:LONGEST_MESSAGE]
        if before and (before.reason, before.message) == (reason, message):
            return
        await self.patch_condition(
            name, make_condition(node, CONDITION, reason == "Drained", reason, message)
        )
        # A change in the list of pods, which follows the first line, is not worth an Event.
        if not before or before.message.splitlines()[:1] != message.splitlines()[:1]:
            await self.record_event(node, reason, message)

    async def patch_condition(self, name, fields):
        # A strategic merge, which leaves the kubelet's conditions alone.
        body = {"status": {"conditions": [{"type": CONDITION, **fields}]}}
        await self.core.patch_node_status(name, body)

    async def record_event(self, node, reason, message):
        log.info("%s: %s: %s", node.metadata.name, reason, message)
        warning = reason in ("DrainFailed", "DrainWarning")
        await self.recorder.record(node, reason, message, warning=warning)


async def run(options):
    configuration = await kcache.load_configuration(options.kubeconfig, namespace=options.namespace)
    async with kcache.ApiClient(
        configuration,
        cache=[client.V1Node],
        request_timeout=REQUEST_TIMEOUT,
        max_staleness=300,
        discovery_cache=None,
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
            replacement_timeout=options.replacement_timeout,
        )
        controller = DrainController(api, drainer, election.identity, options)
        REGISTRY.register(collector := Collector(drainer))
        try:
            async with drainer:  # Entered before the election, so a standby's caches are warm too.
                log.info("standing for election as %s", election.identity)
                await run_controllers(
                    controller, election=election, host=options.host, port=options.port
                )
        finally:
            REGISTRY.unregister(collector)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--kubeconfig", help="by default as kubectl finds it, or the pod's service account")
    add("--namespace", help="where the Lease is kept; by default the context's or the pod's")
    add("--max-concurrent", type=int, default=1, help="nodes drained at once (1)")
    add("--max-failed", type=int, default=2, help="begin no node while more have failed (2)")
    add("--replacement-timeout", type=float, default=300, help="seconds for whole workloads (300)")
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
    if not all(n >= 0 for n in (options.max_failed, options.replacement_timeout)):
        parser.error("--max-failed and --replacement-timeout must be 0 or more")
    if options.lease_duration < 3:
        parser.error("--lease-duration must be at least 3")
    return options


async def main(arguments=None):
    """Runs until SIGTERM or SIGINT, then stops its drains and hands the Lease over."""
    try:
        await run(parse(arguments))
    except (kcache.Error, OSError) as error:
        return f"{NAME}: {error}"


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    sys.exit(asyncio.run(main()))
