"""Tests of an operator, to copy. `pytest --kcache-real` runs them on a real apiserver too."""

import asyncio
import contextlib

import pytest
import pytest_asyncio

from examples.greeter import Greeting, Spec, greeter
from kcache.controller import Key, LeaderElection, find_condition

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def operator(fake_apiserver, kcache_client):
    """The running operator, once it has dealt with the Greeting `hello`."""
    fake_apiserver.objects.load(Greeting)
    fake_apiserver.objects.create(Greeting(metadata={"name": "hello"}, spec=Spec(who="world")))
    controller = greeter(kcache_client)
    election = LeaderElection(kcache_client, "greeter", namespace="default")
    running = asyncio.create_task(election.run(controller.run))
    await controller.wait_idle(30)
    yield controller
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running


async def test_the_greeting_is_ready_when_its_server_is(operator, fake_apiserver):
    objects = fake_apiserver.objects
    assert find_condition(objects.get(Greeting, "hello"), "Ready")["status"] == "False"
    status = {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}
    objects.patch("deploy", "hello", body={"status": status}, subresource="status")
    await operator.wait_idle()
    assert find_condition(objects.get(Greeting, "hello"), "Ready")["status"] == "True"


async def test_a_converged_operator_makes_no_request(operator, fake_apiserver):
    fake_apiserver.requests.clear()
    operator.enqueue(Key("hello", "default"))
    await operator.wait_idle()
    assert not fake_apiserver.requests.matching(verb=["get", "list", "patch", "create"])


async def test_a_change_survives_an_outage_and_failed_writes(operator, fake_apiserver):
    fault = fake_apiserver.faults.respond(500, times=2, verb="patch", resource="deployments")
    with fake_apiserver.faults.outage():
        fake_apiserver.objects.patch(Greeting, "hello", body={"spec": {"who": "moon"}})
    await operator.wait_idle(30)
    pod = fake_apiserver.objects.get("deploy", "hello")["spec"]["template"]["spec"]
    assert (pod["containers"][0]["args"], fault.hits) == (["-text=Hi, moon!"], 2)


async def test_a_deleted_greeting_says_goodbye(operator, fake_apiserver, capsys):
    objects = fake_apiserver.objects
    objects.delete(Greeting, "hello")
    await operator.wait_idle()
    assert objects.get(Greeting, "hello") is None
    assert "Goodbye, world!" in capsys.readouterr().out


async def test_the_server_goes_with_its_greeting(operator, fake_apiserver):
    fake_apiserver.simulate(parts=["garbage"])
    fake_apiserver.objects.delete(Greeting, "hello")
    await fake_apiserver.objects.wait_gone("deploy", "hello")
