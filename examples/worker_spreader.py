"""Keep a number of queue workers spread over clusters, by weight.

    python examples/worker_spreader.py --deployment workers --replicas 10 eus=20 cus=20 wus=60

Each CONTEXT=WEIGHT names a context of the kubeconfig, whose cluster has that Deployment. The share
of a cluster that is unreachable, or cannot start its workers in time, moves to the others, and back
once it can. In each cluster it needs to list and watch deployments, and patch deployments/scale.
"""

import argparse
import asyncio
import contextlib
import logging
import signal
import sys

from kubernetes_asyncio import client

import kcache
from kcache.controller import Controller, Key, Requeue
from kcache.fleet import Fleet, Spreader, spread

log = logging.getLogger("worker-spreader")


class WorkerSpreader:
    """Each cluster's reconcile scales that cluster alone, so none waits for another."""

    def __init__(self, fleet, deployments, scope, options):
        self.fleet = fleet
        self.deployments = deployments
        self.options = options
        self.spreader = Spreader(
            timeout=options.timeout, probe_after=options.probe_after, tolerate=options.tolerate
        )
        self.controller = Controller(
            fleet, client.V1Deployment, self.reconcile, timeout=30, max_backoff=30, **scope
        )
        self.shown = None

    def plan(self, name, namespace):
        found = self.deployments.get(name, namespace)
        ready = {
            cluster: deployment.status.ready_replicas or 0
            for cluster, deployment in found.items()
            if deployment is not None
        }
        plan = self.spreader.plan(self.options.replicas, self.options.weights, ready=ready)
        if (summary := summarize(plan, found.missing)) != self.shown:
            self.shown = summary
            log.info("%s", summary)
            for cluster in ready:
                self.controller.enqueue(Key(name, namespace, cluster=cluster))
        return plan

    async def reconcile(self, key):
        plan = self.plan(key.name, key.namespace)
        wanted, deployment = plan.replicas[key.cluster], self.controller.get(key)
        if deployment and key.cluster not in plan.unhealthy and deployment.spec.replicas != wanted:
            apps = client.AppsV1Api(self.fleet[key.cluster])
            body = {"spec": {"replicas": wanted}}
            await apps.patch_namespaced_deployment_scale(key.name, key.namespace, body)
        # A cluster that dies sends no event. Looking again costs no request.
        return Requeue(after=self.options.check_period)


def summarize(plan, missing):
    def note(cluster):
        if cluster in plan.unhealthy:
            return " (unavailable)" if cluster in missing else " (no such Deployment)"
        if cluster in plan.frozen:
            return " (probing)" if cluster in plan.probing else " (frozen)"
        return ""

    return ", ".join(f"{name}: {count}{note(name)}" for name, count in plan.replicas.items())


async def run(options):
    period = options.check_period
    scope = {
        "namespace": options.namespace,
        "field_selector": f"metadata.name={options.deployment}",
    }
    async with Fleet(probe_period=period, probe_timeout=period, discovery_cache=None) as fleet:
        joined = await fleet.join_contexts(options.kubeconfig, contexts=options.weights)
        for error in joined.missing.values():
            raise error  # A context that cannot even be loaded is a mistake, not an outage.
        # Waited for, or the first cluster to answer would be given every worker.
        deployments = await fleet.lister(client.V1Deployment, **scope)
        await WorkerSpreader(fleet, deployments, scope, options).controller.run()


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
    add("--namespace", default="default")
    add("--deployment", required=True)
    add("--replicas", type=int, required=True, help="workers wanted, over all clusters")
    add("--tolerate", type=int, default=0, help="add workers to survive losing so many clusters")
    add("--timeout", type=float, default=300, help="seconds for a cluster to start workers (300)")
    add("--probe-after", type=float, default=600, help="seconds until it is asked again (600)")
    add("--check-period", type=float, default=5, help="seconds between health checks (5)")
    options = parser.parse_args(arguments)
    options.weights = dict(options.weights)
    try:
        spread(options.replicas, options.weights, tolerate=options.tolerate)
    except ValueError as error:
        parser.error(str(error))
    return options


async def main(arguments=None):
    running = asyncio.create_task(run(parse(arguments)))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    except (kcache.Error, ValueError) as error:
        return f"worker-spreader: {error}"


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    sys.exit(asyncio.run(main()))
