"""Tests of an operator, to copy. `pytest --kcache-real` runs them on a real apiserver too."""

import asyncio
import contextlib
from pathlib import Path

import pytest
import pytest_asyncio

from examples import greeter

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def cluster(fake_apiserver, kcache_client):
    """A server on which the operator is running, and has dealt with the Greeting `hello`."""
    fake_apiserver.objects.load(Path(__file__).with_name("greeter.yaml"))
    operator = asyncio.create_task(greeter.run(kcache_client, retry_delay=0.01))
    await reconciled(fake_apiserver)
    yield fake_apiserver
    operator.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await operator


async def reconciled(server):
    """Wait for the operator, and return the message that it wrote."""
    await server.objects.wait_for(
        "greeting",
        "hello",
        until=lambda it: it["status"]["observedGeneration"] == it["metadata"]["generation"],
    )
    return server.objects.get("configmap", "hello")["data"]["message"]


def greet(server, who):
    server.objects.patch("greeting", "hello", body={"spec": {"who": who}})


async def test_the_config_map_follows_the_greeting(cluster):
    assert await reconciled(cluster) == "Hello, world!"
    greet(cluster, "moon")
    assert await reconciled(cluster) == "Hello, moon!"


async def test_a_change_costs_two_writes_and_no_read(cluster, kcache_client):
    await kcache_client.wait_caught_up()
    cluster.requests.clear()
    greet(cluster, "moon")
    await reconciled(cluster)
    assert len(cluster.requests.matching(verb="patch")) == 2
    assert not cluster.requests.matching(verb=["get", "list"])


async def test_a_failed_write_is_tried_again(cluster):
    fault = cluster.faults.respond(500, times=2, verb="patch", resource="configmaps")
    greet(cluster, "moon")
    assert await reconciled(cluster) == "Hello, moon!"
    assert fault.hits == 2


async def test_a_change_during_an_outage_is_not_missed(cluster):
    with cluster.faults.outage():
        greet(cluster, "moon")
    assert await reconciled(cluster) == "Hello, moon!"


async def test_the_config_map_goes_with_its_greeting(cluster):
    cluster.simulate(parts=["garbage"])
    cluster.objects.delete("greeting", "hello")
    await cluster.objects.wait_gone("configmap", "hello")
