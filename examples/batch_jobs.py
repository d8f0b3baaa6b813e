"""Submit a large batch of Jobs under a write budget, with a progress bar.

    python examples/batch_jobs.py --kubeconfig PATH --namespace batch --jobs 5000

The Jobs are created suspended, so they start no pods. Running it again finishes a batch that was
interrupted. To remove them: kubectl delete jobs -n batch -l app=kcache-batch
"""

import argparse
import asyncio
import sys
from collections import Counter

import aiohttp
from kubernetes_asyncio import client
from rich.progress import MofNCompleteColumn, Progress

import kcache

# Enough to keep the budget busy, and far below its `max_queued` however large the batch is.
SUBMITTERS = 200


def make_job(name):
    container = {"name": "work", "image": "busybox", "command": ["true"]}
    return {
        "metadata": {"name": name, "labels": {"app": "kcache-batch"}},
        "spec": {
            "suspend": True,
            "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
        },
    }


async def submit(api, namespace, count):
    """Create the Jobs. There is no rate limit or retry here: the client sees to both."""
    batch, numbers, outcomes = client.BatchV1Api(api), iter(range(count)), Counter()

    async def submitter():
        for number in numbers:
            try:
                await batch.create_namespaced_job(namespace, make_job(f"batch-{number}"))
                outcomes["created"] += 1
            except client.ApiException as error:
                if error.status != 409:
                    raise
                outcomes["existed"] += 1
            progress.advance(bar)

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("Submitting", total=count)
        async with asyncio.TaskGroup() as group:
            for _ in range(SUBMITTERS):
                group.create_task(submitter())
    return outcomes


async def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kubeconfig", required=True)
    parser.add_argument("--namespace", default="default")
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--writes-per-second", type=float, default=100)
    options = parser.parse_args(arguments)
    try:
        budget = kcache.WriteBudget(client.V1Job, writes_per_second=options.writes_per_second)
    except ValueError as error:
        parser.error(str(error))

    failure = None
    try:
        configuration = await kcache.load_configuration(options.kubeconfig)
        async with kcache.ApiClient(configuration, write_budgets=[budget]) as api:
            outcomes = await submit(api, options.namespace, options.jobs)
            cost = api.statistics().writes.total
    except* (client.ApiException, aiohttp.ClientError, kcache.Error) as errors:
        failure = errors.exceptions[0]
    if failure:
        return f"The batch stopped: {failure}"
    print(f"Created {outcomes['created']} Jobs; {outcomes['existed']} existed already.")
    print(f"etcd took {cost.writes} writes, for {cost.object_bytes:,} bytes of objects.")


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
