"""Keep a number of queue workers spread over clusters, by weight.

    python examples/worker_spreader.py --deployment workers --replicas 10 eus=20 cus=20 wus=60

Each CONTEXT=WEIGHT names a context of the kubeconfig, whose cluster has that Deployment. The share
of a cluster that is unreachable, or cannot start its workers in time, moves to the others, and back
once it can. No worker is stopped before its successor is ready.

The first run writes the weights and the count to the ConfigMap DEPLOYMENT-spreader in the home
cluster. From then on that is what counts: edit it to move workers. Run several replicas if you
like; one leads. An edit that makes no sense changes nothing, and the key `problem` says why. While
the home is down, no replica can start or lead; those that run replace lost workers, and stop none.

In each cluster it needs `list` and `watch` on deployments, and `patch` on deployments/scale. In the
home it also needs `get`, `list`, `watch`, `create` and `update` on configmaps, and the rights for
leader election that docs/operators.md lists.
"""

import argparse
import asyncio
import contextlib
import logging
import math
import operator
import shlex
import sys
import time

import aiohttp
import yaml
from kubernetes_asyncio import client

import kcache
from kcache.controller import Controller, Key, LeaderElection, Requeue, read
from kcache.fleet import Fleet, QueueScaler, Spreader, spread
from kcache.program import run_controllers

log = logging.getLogger("worker-spreader")


class WorkerSpreader:
    """Reconciles the ConfigMap, which holds all that a successor needs to carry on.

    People edit its `weights` and `replicas`. Under `accepted-` it has the last of those that made
    sense, and under `memory` what the Spreader remembers.
    """

    def __init__(self, home, fleet, deployments, options):
        self.core = client.CoreV1Api(home)
        self.fleet = fleet
        self.deployments = deployments
        self.options = options
        self.scaler = make_scaler(options)
        self.spreader = make_spreader(options)
        self.polled_at = -math.inf
        self.summary = None
        self.controller = Controller(
            home,
            client.V1ConfigMap,
            self.reconcile,
            max_backoff=options.check_period,
            **only(options.name, options.namespace),
        ).watch(
            client.V1Deployment,
            lambda _: Key(options.name, options.namespace),
            api=fleet,
            **only(options.deployment, options.namespace),
        )

    async def reconcile(self, key):
        stored = await self.controller.read(key)
        if stored is None:
            log.warning("ConfigMap %s is gone, so nothing is scaled", key)
            return None
        data = dict(stored.data or {})
        await self.accept_edits(data)
        plan = self.plan(data)
        data["memory"] = self.spreader.save()
        if data != stored.data:
            # Saved first: if another replica has taken over, this is refused and nothing is scaled.
            stored.data = data
            try:
                await self.core.replace_namespaced_config_map(key.name, key.namespace, stored)
            except client.ApiException as error:
                if error.status != 409:
                    raise
                return Requeue()
        # Down first, or more than `--step` extra workers could run for a moment.
        for differs in operator.lt, operator.gt:
            await self.scale(plan, differs)
        # A cluster that dies sends no event. Looking again costs no request.
        return Requeue(after=self.options.check_period)

    async def cover_for_home(self, config_maps):
        """While the home is down nobody leads, so any replica may add workers, but remove none."""
        done = None
        while True:
            await asyncio.sleep(self.options.check_period)
            stored = config_maps.get(self.options.name, self.options.namespace)
            if self.options.home not in self.fleet.unhealthy or not (stored and stored.data):
                done = None
                continue
            await self.join(accepted(stored.data)[1])
            plan = self.plan(stored.data)
            # Once for each plan, so as not to fight a leader that can still reach the home.
            if plan.replicas != done and await self.scale(plan, operator.gt):
                done = plan.replicas

    async def accept_edits(self, data):
        """Bring the `accepted-` entries of `data` up to date, or note a `problem` there."""
        replicas, weights = accepted(data)
        await self.join(weights)
        stopped = [name for name, found in self.found().items() if not found.spec.replicas]
        try:
            # A cluster that was removed from the weights may still have workers to hand over.
            leaving = dict.fromkeys(weights.keys() - stopped, 0)
            edited = int(data.get("replicas", "")), leaving | parse_weights(data.get("weights", ""))
            spread(*edited, tolerate=self.options.tolerate)
            for error in (await self.join(name for name in edited[1] if edited[1][name])).values():
                raise ValueError(error)
            (replicas, weights), data["problem"] = edited, ""
        except (ValueError, yaml.YAMLError) as error:
            data["problem"] = f"weights and replicas are ignored: {error}"
        if self.scaler and time.monotonic() - self.polled_at >= self.options.check_period:
            self.polled_at = time.monotonic()
            replicas = await self.scaler.replicas(replicas)
            data["replicas"] = str(replicas)
        data |= {"accepted-weights": yaml.safe_dump(weights), "accepted-replicas": str(replicas)}

    async def join(self, contexts):
        """Join those that are new, and return the errors of those that cannot be loaded."""
        if not (new := [name for name in contexts if name not in self.fleet]):
            return {}
        joined = await self.fleet.join_contexts(self.options.kubeconfig, contexts=new)
        await self.deployments.wait_synced()
        return joined.missing

    def found(self):
        """The Deployment of each cluster that is available and has one."""
        answers = self.deployments.get(self.options.deployment, self.options.namespace)
        return {cluster: found for cluster, found in answers.partial.items() if found is not None}

    def plan(self, data):
        try:
            self.spreader.restore(data.get("memory") or Spreader().save())
        except ValueError as error:
            log.warning("ignoring the ConfigMap's memory: %s", error)
        ready = {
            cluster: min(found.status.ready_replicas or 0, found.spec.replicas)
            for cluster, found in self.found().items()
        }
        return self.spreader.plan(*accepted(data), ready=ready)

    async def scale(self, plan, differs):
        """Scale where `differs(wanted, present)`, and return whether all of that succeeded."""
        changes = {
            cluster: {"spec": {"replicas": plan.replicas[cluster]}}
            for cluster, found in self.found().items()
            if cluster in plan.replicas.keys() - plan.unhealthy
            and differs(plan.replicas[cluster], found.spec.replicas)
        }

        async def scale_one(cluster, api):
            if cluster in changes:
                await client.AppsV1Api(api).patch_namespaced_deployment_scale(
                    self.options.deployment, self.options.namespace, changes[cluster]
                )

        if self.summary != (summary := summarize(plan, self.deployments.missing)):
            self.summary = summary
            log.info("%s", summary)
        missing = (await self.fleet.gather(scale_one)).missing
        for cluster in (failed := missing.keys() & changes.keys()):
            log.warning("cannot scale %s: %s", cluster, missing[cluster])
        return not failed


def accepted(data):
    return int(data.get("accepted-replicas", 0)), parse_weights(data.get("accepted-weights", "{}"))


def make_spreader(options):
    names = "timeout", "probe_after", "tolerate", "step"
    return Spreader(**{name: getattr(options, name) for name in names})


def only(name, namespace):
    return {"namespace": namespace, "field_selector": f"metadata.name={name}"}


def parse_weights(text):
    # BaseLoader leaves every scalar as text, so a context may be named `no` or `010`.
    weights = yaml.load(text, yaml.BaseLoader)
    if not isinstance(weights, dict) or not all(isinstance(w, str) for w in weights.values()):
        raise ValueError("weights must have a line `CONTEXT: WEIGHT` for each cluster")
    return {name: float(weight) for name, weight in weights.items()}


def summarize(plan, missing):
    def note(cluster):
        if cluster in plan.unhealthy:
            return " (unavailable)" if cluster in missing else " (no such Deployment)"
        if cluster in plan.frozen:
            return " (probing)" if cluster in plan.probing else " (frozen)"
        return ""

    return ", ".join(f"{name}: {count}{note(name)}" for name, count in plan.replicas.items())


def make_scaler(options):
    async def from_url():
        async with aiohttp.request("GET", options.queue_url, raise_for_status=True) as response:
            return float(await response.text())

    async def from_command():
        command = options.queue_command
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        try:
            output, _ = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            raise OSError(f"{command[0]} exited with status {process.returncode}")
        return float(output)

    if not (options.queue_url or options.queue_command):
        return None
    names = "per_worker", "min_replicas", "max_replicas", "stabilization"
    settings = {name: getattr(options, name) for name in names}
    return QueueScaler(from_url if options.queue_url else from_command, **settings)


async def create_settings(home, options):
    if await read(home, client.V1ConfigMap, options.name, options.namespace):
        log.info("taking the weights and the count from ConfigMap %s", options.name)
        return
    data = {"weights": yaml.safe_dump(options.weights), "replicas": str(options.replicas)}
    body = {"metadata": {"name": options.name}, "data": data}
    try:
        await client.CoreV1Api(home).create_namespaced_config_map(options.namespace, body)
    except client.ApiException as error:
        if error.status != 409:  # Another replica was first.
            raise


async def run(options):
    period, timeout, lease = options.check_period, options.check_timeout, options.lease_duration
    configuration = await kcache.load_configuration(options.kubeconfig, context=options.home)
    async with (
        kcache.ApiClient(configuration, request_timeout=30, discovery_cache=None) as home,
        Fleet(probe_period=period, probe_timeout=timeout, discovery_cache=None) as fleet,
    ):
        joined = await fleet.join_contexts(options.kubeconfig, contexts=options.weights)
        for error in joined.missing.values():
            raise error  # A context that cannot even be loaded is a mistake, not an outage.
        await create_settings(home, options)
        # Waited for, or the first cluster to answer would be given every worker.
        scope = only(options.deployment, options.namespace)
        deployments = await fleet.lister(client.V1Deployment, **scope)
        spreader = WorkerSpreader(home, fleet, deployments, options)
        election = LeaderElection(
            home,
            options.name,
            namespace=options.namespace,
            lease_duration=lease,
            renew_deadline=lease * 2 / 3,
            retry_period=min(lease * 2 / 15, period),
        )
        config_maps = await home.lister(client.V1ConfigMap, **only(options.name, options.namespace))
        covering = asyncio.create_task(spreader.cover_for_home(config_maps))
        try:
            await run_controllers(spreader.controller, election=election, port=options.port)
        finally:
            covering.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await covering


def parse(arguments):
    def weighted(text):
        context, _, weight = text.rpartition("=")
        if not context:
            raise ValueError
        return context, float(weight)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("weights", nargs="+", type=weighted, metavar="CONTEXT=WEIGHT")
    add("--kubeconfig", help="by default as kubectl finds it")
    add("--home", help="the context that keeps the ConfigMap and the Lease (the first)")
    add("--namespace", default="default")
    add("--deployment", required=True)
    add("--replicas", type=int, required=True, help="workers over all clusters, to begin with")
    add("--step", type=int, help="extra workers that may start while they move (all)")
    add("--tolerate", type=int, default=0, help="add workers to survive losing so many clusters")
    add("--timeout", type=float, default=300, help="seconds for a cluster to start workers (300)")
    add("--probe-after", type=float, default=600, help="seconds until it is asked again (600)")
    add("--check-period", type=float, default=5, help="seconds between health checks (5)")
    add("--check-timeout", type=float, default=5, help="seconds that a check may take (5)")
    add("--lease-duration", type=int, default=15, help="seconds until a standby takes over (15)")
    add("--port", type=int, help="serve /healthz, /readyz and /metrics on this port")
    queue = parser.add_argument_group("to follow the length of a queue")
    source = queue.add_mutually_exclusive_group()
    source.add_argument("--queue-url", help="a URL whose body is the length")
    source.add_argument("--queue-command", type=shlex.split, help="a command that prints it")
    add = queue.add_argument
    add("--per-worker", type=float, default=5, help="items in the queue for each worker (5)")
    add("--min-replicas", type=int, default=0, help="(0)")
    add("--max-replicas", type=int, default=100, help="(100)")
    add("--stabilization", type=float, default=300, help="seconds before scaling down (300)")
    options = parser.parse_args(arguments)
    options.weights = dict(options.weights)
    options.home = options.home or next(iter(options.weights))
    options.name = f"{options.deployment}-spreader"
    try:
        spread(options.replicas, options.weights, tolerate=options.tolerate)
    except ValueError as error:
        parser.error(str(error))
    return options


async def main(arguments=None):
    try:
        await run(parse(arguments))
    except (kcache.Error, client.ApiException, aiohttp.ClientError, OSError, ValueError) as error:
        return f"worker-spreader: {error}"


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    sys.exit(asyncio.run(main()))
