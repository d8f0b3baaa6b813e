"""Budgets that stay closed, while an operator moves each pod that its webhook hears of."""

import time

import pytest

import kcache
from kcache.drain.webhooks import hears_evictions
from tests.drain.scene import fake_only, short
from tests.drain.test_rights import WATCHED, user_with
from tests.support import status

EVICTION = {"resource": "pods/eviction"}
RULE = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}


def configuration(kind="Validating", **rule):
    """The fake stores it, but calls no webhook."""
    webhook = {
        "name": "mover.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": "default", "name": "absent"}},
        "rules": [RULE | {"resources": ["pods/eviction"]} | rule],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": f"{kind}WebhookConfiguration"}
    return head | {"metadata": {"name": "mover"}, "webhooks": [webhook]}


@pytest.mark.parametrize(
    ("rule", "hears"),
    [
        ({}, True),
        ({"resources": ["pods/*"]}, True),
        ({"resources": ["*/eviction"]}, True),
        ({"resources": ["*/*"], "apiGroups": ["*"], "operations": ["*"]}, True),
        ({"resources": ["*"]}, False),
        ({"resources": ["pods", "pods/exec"]}, False),
        ({"operations": ["DELETE"]}, False),
        ({"apiGroups": ["apps"], "resources": ["*/*"]}, False),
        ({"scope": "Cluster"}, False),
    ],
)
def test_which_rules_hear_evictions(rule, hears):
    assert hears_evictions(configuration(**rule)) is hears


@fake_only
@pytest.mark.parametrize("kind", ["Validating", "Mutating"])
async def test_each_pod_gets_its_first_eviction_at_once(scene, cluster, monkeypatch, kind):
    monkeypatch.setattr("kcache.drain.evictor._FIRST_REMINDER", 600)
    for name in "ab":  # These take turns, and a refusal passes the turn on.
        await scene.volume(name)
        await scene.pod(name, claims=[name])
    await scene.pod("c")
    await scene.budget(spec={"maxUnavailable": 0})
    cluster.objects.create(configuration(kind))
    drain = scene.start()
    await drain.until(lambda: scene.evictions == {429: 3})
    await scene.set_budget(healthy=4)
    await scene.settle()
    assert sorted(each.name for each in cluster.requests.matching(**EVICTION)) == list("abc")
    assert drain.pods("blocked").count("c") == 1
    for name in "abc":
        await scene.delete(f"{scene.pods}/{name}")
    for name in "ab":
        await scene.move(name)
    assert (await drain).evicted == ()


@fake_only
async def test_the_eviction_is_repeated_at_a_slowing_pace(scene, cluster, monkeypatch):
    monkeypatch.setattr("kcache.drain.evictor._FIRST_REMINDER", 0.05)
    await scene.pod("a")
    await scene.budget()
    cluster.objects.create(configuration())
    began, drain = time.monotonic(), scene.start()
    await drain.until(lambda: scene.evictions.get(429, 0) >= 5)
    assert time.monotonic() - began >= 0.05 * (1 + 2 + 4 + 8)


@fake_only
async def test_a_webhook_that_is_installed_between_drains_is_seen(scene, cluster):
    await scene.pod("a")
    await scene.budget()
    cluster.objects.create(configuration(resources=["pods"]))
    drain = scene.start()
    await drain.blocked("a", "budget")
    await scene.settle()
    assert scene.evictions == {}
    await drain.cancel()
    cluster.objects.create(configuration("Mutating"))
    await scene.start().until(lambda: scene.evictions == {429: 1})


async def test_a_user_who_may_not_look_provokes_no_403_and_evicts(scene, cluster):
    await scene.pod("a")
    await scene.budget()
    async with user_with(scene, cluster, WATCHED) as api:
        drain = scene.start(api=api)
        await drain.until(lambda: scene.evictions == {429: 1})
        assert not any(403 in each for each in api.statistics().requests.by_method.values())
        await scene.set_budget(allowed=1)
        (advice,) = (await drain).warnings
    assert "lighter with the right to list validatingwebhookconfigurations" in advice


@fake_only
@pytest.mark.parametrize("resource", ["selfsubjectaccessreviews", "mutatingwebhookconfigurations"])
async def test_a_look_that_hangs_rules_nothing_out(scene, cluster, monkeypatch, resource):
    monkeypatch.setattr("kcache.drain.webhooks._TIME_TO_ANSWER", 0.05)
    await scene.pod("a")
    await scene.budget()
    cluster.faults.hang(resource=resource)
    await scene.start().until(lambda: scene.evictions == {429: 1})


@fake_only
async def test_a_pod_that_its_operator_has_finished_is_evicted_at_once(scene, cluster, monkeypatch):
    monkeypatch.setattr("kcache.drain.evictor.retry_delay", lambda *_: 600)
    await scene.pod("vm")
    await scene.budget()
    cluster.objects.create(configuration())
    moving = status(429, "TooManyRequests", 'admission webhook "x" denied the request: moving')
    cluster.faults.respond(429, body=moving, **EVICTION)
    async with kcache.ApiClient(cluster.configuration, retries=0) as api:
        drain = scene.start(api=api)
        await drain.blocked("vm", "request_failed")
        await scene.set_pod_status("vm", phase="Succeeded", ready=False)
        assert short((await drain).evicted) == ["vm"]
