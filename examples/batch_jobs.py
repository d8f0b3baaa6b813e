"""Submit a large batch of Jobs no faster than etcd should take the load that they cause.

    python examples/batch_jobs.py --kubeconfig PATH --namespace batch --jobs 5000

Any number of these may run at once, each with its own --name, and they share the quota. Running
one again finishes a batch that was interrupted. Without --start the Jobs are suspended, so they
have no pods. To remove them: kubectl delete jobs -n batch -l app=kcache-batch
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter

import aiohttp
from kubernetes_asyncio import client
from rich.progress import MofNCompleteColumn, Progress

import kcache

# Enough to keep the quota busy, and far below its `max_queued` however large the batch is.
SUBMITTERS = 200
MOST_CONFLICTS = 30


def make_job(name, *, start=False):
    metadata = {"labels": {"app": "kcache-batch"}}
    container = {"name": "work", "image": "busybox", "command": ["true"]}
    pod = {"metadata": metadata, "spec": {"restartPolicy": "Never", "containers": [container]}}
    return {"metadata": metadata | {"name": name}, "spec": {"suspend": not start, "template": pod}}


async def create(batch, namespace, job):
    """The client sees to pacing and to retries, except after a conflict."""
    for attempt in range(1, MOST_CONFLICTS + 1):
        try:
            await batch.create_namespaced_job(namespace, job)
            return "created"
        except client.ApiException as error:
            if error.status == 409 and json.loads(error.body)["reason"] == "AlreadyExists":
                return "existed"
            # Any other 409 stored nothing. Creates that race for a ResourceQuota get those.
            if error.status != 409 or attempt == MOST_CONFLICTS:
                raise
        await asyncio.sleep(random.uniform(0, 0.1 * attempt))


async def submit(api, options):
    batch, numbers, outcomes = client.BatchV1Api(api), iter(range(options.jobs)), Counter()

    async def submitter():
        for number in numbers:
            job = make_job(f"{options.name}-{number}", start=options.start)
            outcome = await create(batch, options.namespace, job)
            outcomes[outcome] += 1
            progress.advance(bar)

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("Submitting", total=options.jobs)
        async with asyncio.TaskGroup() as group:
            for _ in range(SUBMITTERS):
                group.create_task(submitter())
    return outcomes


def make_budgets(options):
    yield kcache.WriteBudget(client.V1Job, writes_per_second=options.writes_per_second)
    if options.changes_per_second or options.max_active is not None:
        yield kcache.LoadQuota(
            client.V1Job,
            counting=[client.V1Job, client.V1Pod],
            namespace=options.namespace,
            changes_per_second=options.changes_per_second or None,
            max_active=options.max_active,
        )


async def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--kubeconfig", required=True)
    add("--namespace", default="default")
    add("--name", default="batch", help="the Jobs are NAME-0, NAME-1 and so on (batch)")
    add("--jobs", type=int, default=1000)
    add("--start", action="store_true", help="let the Jobs run")
    add("--changes-per-second", type=float, default=200, help="of Jobs and pods; 0 for any (200)")
    add("--max-active", type=int, help="unfinished Jobs in the namespace (any number)")
    add("--writes-per-second", type=float, default=100, help="by this process (100)")
    options = parser.parse_args(arguments)
    if options.max_active is not None and not options.start:
        parser.error("--max-active needs --start, since a suspended Job never finishes")
    try:
        budgets = list(make_budgets(options))
    except ValueError as error:
        parser.error(str(error))

    failure = None
    try:
        configuration = await kcache.load_configuration(options.kubeconfig)
        async with kcache.ApiClient(configuration, write_budgets=budgets) as api:
            outcomes = await submit(api, options)
            cost = api.statistics().writes.total
    except* (client.ApiException, aiohttp.ClientError, kcache.Error) as errors:
        failure = errors.exceptions[0]
    if failure:
        return f"The batch stopped: {failure}"
    print(f"Created {outcomes['created']} Jobs; {outcomes['existed']} existed already.")
    print(f"etcd took {cost.writes} writes, for {cost.object_bytes:,} bytes of objects.")


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
