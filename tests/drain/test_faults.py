"""Servers that refuse, fail or lag, and callers that cancel or err."""

import asyncio
import gc
import math
import pickle
import re
import weakref
from pathlib import Path

import pytest
import yaml
from kubernetes_asyncio import client

import kcache
from kcache.drain import Drainer, DrainError
from tests.drain.scene import codes, fake_only, short
from tests.proxy import Proxy
from tests.support import status, until

EVICTION = {"resource": "pods/eviction"}
RBAC = "/apis/rbac.authorization.k8s.io/v1"


def is_confirmation(request):
    is_list = (request.verb, request.resource) == ("list", "pods")
    return is_list and request.query.get("resourceVersion") != "0"


async def test_the_documented_role_is_enough(scene, cluster):
    text = (Path(__file__).parents[2] / "docs/drain.md").read_text()
    role = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    role["metadata"] = metadata = {"name": scene.namespace}
    await scene.create(f"{RBAC}/clusterroles", role)
    binding = {
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", **metadata},
        "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "bob"}],
    }
    await scene.pod("a")
    await scene.volume("data")
    await scene.pod("b", app="db", claims=["data"])
    await scene.budget(app="db")
    async with kcache.ApiClient(cluster.configuration_for("bob"), discovery_cache=None) as api:
        error = await scene.start(api=api).fails("forbidden")
        assert error.status == 403
        assert not await scene.is_cordoned()
    await scene.create(f"{RBAC}/clusterrolebindings", binding)
    try:
        async with kcache.ApiClient(cluster.configuration_for("bob"), discovery_cache=None) as api:
            attributes = {"verb": "list", "resource": "persistentvolumes"}
            review = {"spec": {"resourceAttributes": attributes}}
            ask = client.AuthorizationV1Api(api).create_self_subject_access_review

            async def is_granted():
                return (await ask(review)).status.allowed

            await until(is_granted)
            drain = scene.start(api=api, delete_when_stuck=True)
            await drain.seen("gone", "a")
            await scene.delete(f"/api/v1/nodes/{scene.node}")
            result = await drain
    finally:
        await scene.delete(f"{RBAC}/clusterrolebindings/{scene.namespace}")
    assert (short(result.deleted), len(result.deleted_attachments)) == (["b"], 1)
    assert not any("with the right" in each for each in result.warnings)


@fake_only
async def test_an_eviction_that_stays_forbidden_fails_the_drain(scene, cluster):
    await scene.pod("a")
    cluster.faults.deny(**EVICTION)
    error = await scene.start(delete_when_stuck=True).fails("forbidden")
    assert isinstance(error, client.ApiException)
    assert 'cannot create resource "pods/eviction"' in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.status, codes(copy.result.blocked)) == (403, {"a": "request_failed"})


@fake_only
@pytest.mark.parametrize("code", [401, 403])
@pytest.mark.parametrize(
    "refused",
    [
        EVICTION,
        {"verb": "get", "resource": "nodes"},
        {"verb": "patch"},
        {"verb": ["list", "watch"], "resource": "poddisruptionbudgets"},
        {"verb": "list", "resource": "pods"},
        {"verb": "watch", "resource": "pods"},
        {"where": is_confirmation},
    ],
    ids=["eviction", "node", "cordon", "sync", "list", "watch", "confirmation"],
)
async def test_a_passing_refusal_does_not_end_a_drain(scene, cluster, monkeypatch, refused, code):
    monkeypatch.setattr("kcache.drain.failures._FORBIDDEN_FOR", 30)
    await scene.pod("a")
    fault = cluster.faults.respond(code, times=2, **refused)
    assert short((await scene.start()).evicted) == ["a"]
    assert fault.hits == 2


@fake_only
@pytest.mark.parametrize(
    ("code", "body"),
    [
        (429, status(429, "TooManyRequests", 'admission webhook "x" denied the request: wait')),
        (403, status(403, "Forbidden", 'admission webhook "x" denied the request: wait')),
        (409, status(409, "Conflict", "the budget has been modified")),
        (404, "404 page not found"),
        (502, "<html>Bad gateway</html>"),
        (200, "<html>Sign in</html>"),
    ],
)
async def test_passing_failures_are_reported_and_retried(scene, cluster, code, body):
    await scene.pod("a")
    await scene.budget(allowed=1)
    cluster.faults.respond(code, body=body, times=2, **EVICTION)
    result = await (drain := scene.start(retry_interval=0.02))
    assert short(result.evicted) == ["a"]
    assert drain.reason("a").code == "request_failed"
    assert scene.evictions == {code: 2, 201: 1}


@fake_only
async def test_an_eviction_whose_reply_is_lost_is_not_repeated(scene, cluster):
    await scene.pod("a")
    cluster.faults.disconnect(applied=True, **EVICTION)
    assert short((await scene.start()).evicted) == ["a"]


async def test_a_new_pod_under_an_old_name_survives_a_stale_cache(scene, cluster):
    await scene.pod("db-0")
    await scene.budget()
    async with (
        Proxy(cluster.configuration_for("admin")) as proxy,
        kcache.ApiClient(proxy.configuration, discovery_cache=None) as api,
    ):
        drain = scene.start(api=api, retry_interval=0.05)
        await drain.blocked("db-0", "budget")
        proxy.faults.hold_watches()
        await scene.delete(f"{scene.pods}/db-0")
        await scene.pod("db-0", nodeName=scene.other_node)
        await scene.delete(f"{scene.budgets}/web")
        assert (await drain).evicted == ()
    assert await scene.remaining() == ["db-0"]


@fake_only
async def test_the_confirmation_finds_a_pod_that_a_dead_watch_missed(scene, cluster):
    await scene.pod("a", terminationGracePeriodSeconds=30)
    drain = scene.start(retry_interval=0.02)
    await drain.seen("evicted", "a")
    cluster.faults.drop_events(resource="pods")
    await scene.pod("hidden")
    cluster.faults.clear()
    await scene.delete(f"{scene.pods}/a")
    assert short((await drain).evicted) == ["a", "hidden"]


async def test_a_drain_that_evicts_lists_only_from_the_apiservers_cache(scene, cluster):
    await scene.pod("a")
    async with (
        Proxy(cluster.configuration_for("admin")) as proxy,
        kcache.ApiClient(proxy.configuration, discovery_cache=None) as api,
    ):
        await scene.start(api=api)
        lists = proxy.requests.matching(verb="list", path="/api/v1/pods")
    assert all(each.query["fieldSelector"] == f"spec.nodeName={scene.node}" for each in lists)
    assert {(e.query["resourceVersionMatch"], e.status) for e in lists} == {("NotOlderThan", 200)}


@fake_only
@pytest.mark.parametrize("fault", ["cut", "expired", "ended", "failed", "fragmented"])
async def test_the_watch_of_the_pods_recovers(scene, cluster, fault):
    await scene.pod("a", terminationGracePeriodSeconds=30)
    if fault == "fragmented":
        cluster.faults.fragment_watches(97, resource="pods")
    drain = scene.start()
    await drain.seen("evicted", "a")
    if fault == "cut":
        cluster.faults.cut_watches(mid_event=True, resource="pods")
    elif fault != "fragmented":
        error = {"expired": 410, "failed": 500}.get(fault)
        cluster.faults.end_watches(error=error, resource="pods")
    await scene.delete(f"{scene.pods}/a")
    result = await drain
    assert (short(result.evicted), bool(result.warnings)) == (["a"], fault in ("cut", "failed"))


@fake_only
async def test_a_silent_watch_of_the_pods_is_given_up(scene, cluster, monkeypatch):
    monkeypatch.setattr("kcache.drain.requests._WATCH_SECONDS", (0, 0))
    await scene.pod("a")
    await scene.budget()
    drain = scene.start(request_timeout=2)
    await drain.blocked("a", "budget")
    cluster.faults.silence_watches(resource="pods")
    await scene.delete(f"{scene.pods}/a")
    assert (await drain).evicted == ()


@fake_only
@pytest.mark.parametrize("fault", ["hang", "hold_watches"])
async def test_a_drain_finishes_behind_a_proxy_that_holds_watches_back(
    scene, cluster, monkeypatch, fault
):
    monkeypatch.setattr("kcache.drain.pod_source._SILENCE", 0.05)
    await scene.pod("a")
    getattr(cluster.faults, fault)(verb="watch", resource="pods")
    assert short((await scene.start()).evicted) == ["a"]


@fake_only
async def test_a_first_list_that_lags_does_not_end_the_drain(scene, cluster):
    await scene.pod("a")
    version = (await scene.get(scene.pods))["metadata"]["resourceVersion"]
    empty = {"kind": "PodList", "metadata": {"resourceVersion": version}, "items": []}
    cluster.faults.respond(200, body=empty, verb="list", resource="pods")
    assert short((await scene.start(retry_interval=0.02)).evicted) == ["a"]


@fake_only
async def test_no_success_without_the_confirmation(scene, cluster):
    async with Drainer(scene.api, timeout=0.1) as drainer:
        cluster.faults.respond(500, times=None, where=is_confirmation)
        with pytest.raises(DrainError, match="has not confirmed") as caught:
            await drainer.drain(scene.node)
    assert "cannot list the pods" in caught.value.result.warnings[0]


@fake_only
async def test_a_drain_outlives_a_restart_of_the_server(scene, cluster):
    await scene.pod("a")
    await scene.budget()
    drain = scene.start()
    await drain.blocked("a", "budget")
    with cluster.faults.outage():
        cluster.objects.delete("pdb", "web", scene.namespace)
    assert short((await drain).evicted) == ["a"]


@fake_only
async def test_cancelling_gives_back_the_slot_of_an_unanswered_eviction(scene, cluster):
    await scene.pod("a")
    await scene.pod("b", nodeName=scene.other_node)
    await scene.budget(allowed=1)
    cluster.faults.hang(name="a", **EVICTION)
    first = scene.start()
    await cluster.requests.wait_for(**EVICTION)
    second = scene.start(scene.other_node)
    await second.blocked("b", "budget")
    await first.cancel()
    assert short((await second).evicted) == ["b"]


@fake_only
async def test_cancelling_at_any_moment_leaves_a_drain_that_can_run_again(scene, cluster):
    for name in "abcd":
        await scene.pod(name)
    await scene.budget(allowed=4)
    for turns in range(0, 400, 3):
        drain = scene.start()
        for _ in range(turns):
            await asyncio.sleep(0)
        await drain.cancel()
        assert not [t for t in asyncio.all_tasks() if re.search("remove|events", t.get_name())]
    await scene.set_budget(allowed=4)
    await scene.start()
    assert await scene.remaining() == []


@fake_only
async def test_a_slow_or_failing_handler_holds_up_no_eviction(scene, caplog):
    await scene.pod("a")
    release, seen = asyncio.Event(), []

    async def slow(event):
        await release.wait()
        seen.append(event.type)
        raise RuntimeError("from the handler")

    async def is_empty():
        return not await scene.remaining()

    drain = scene.start(on_event=slow)
    await until(is_empty)
    release.set()
    await drain
    assert seen == [event.type for event in drain.events]
    assert seen[-1] == "drained"
    assert "on_event failed" in caplog.text


@fake_only
async def test_caches_are_shared_then_stopped(scene, cluster, monkeypatch):
    async with Drainer(scene.api):
        await scene.start()
        await scene.start(scene.other_node)
        assert [each.lists for each in scene.api.statistics().informers] == [1] * 5
    assert not scene.api.statistics().informers
    monkeypatch.setattr("kcache.drain.caches._LINGER", 0.01)
    await scene.start()
    await until(lambda: not scene.api.statistics().informers)


@fake_only
async def test_closing_the_client_ends_a_drain_and_leaves_nothing(scene, cluster):
    await scene.pod("a")
    await scene.budget()
    api = kcache.ApiClient(cluster.configuration, discovery_cache=None)
    task = asyncio.create_task(Drainer(api).drain(scene.node))
    await until(scene.is_cordoned)
    await api.close()
    with pytest.raises(kcache.UsageError, match="closed"):
        await task
    left = weakref.ref(api)
    del api, task
    await asyncio.sleep(0)
    gc.collect()
    assert left() is None


@pytest.mark.parametrize(
    "option",
    [
        {"timeout": 0},
        {"timeout": math.nan},
        {"timeout": "60"},
        {"timeout": None},
        {"grace_period": -1},
        {"grace_period": 1.5},
        {"delete_when_stuck": "false"},
        {"skip_terminating_after": -1},
        {"retry_interval": 0},
        {"pod_selector": {"app": "web"}},
        {"on_event": "print"},
    ],
)
async def test_a_bad_option_is_named(kcache_client, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Drainer(kcache_client, **option)


async def test_other_bad_input_sends_nothing(kcache_client, fake_apiserver):
    for name in ("", "a,spec.nodeName!=a", "../pods", "node/a", "a\n"):
        with pytest.raises(ValueError, match="not a node name"):
            await Drainer(kcache_client).drain(name)
    with pytest.raises(kcache.SelectorError):
        Drainer(kcache_client, pod_selector="a b")
    async with client.ApiClient(fake_apiserver.configuration) as stock:
        with pytest.raises(TypeError, match=r"needs a kcache\.ApiClient"):
            Drainer(stock)
    assert not fake_apiserver.requests


@fake_only
async def test_a_server_that_keeps_listing_a_pod_is_asked_sparingly(scene, cluster):
    await scene.pod("a")
    missing = status(404, "NotFound") | {"details": {"name": "a"}}
    cluster.faults.respond(404, body=missing, times=None, **EVICTION)
    result = (await scene.start(timeout=0.3).fails("timeout")).result
    assert short(result.blocked) == ["a"]
    assert len(cluster.requests.matching(verb="list", resource="pods")) <= 2 + result.seconds


@fake_only
async def test_caches_that_cannot_sync_do_not_linger(scene, cluster):
    cluster.faults.respond(401, resource="volumeattachments", times=None)
    await scene.start().fails("forbidden")
    await until(lambda: not scene.api.statistics().informers)


@fake_only
@pytest.mark.parametrize(
    ("hung", "text"),
    [
        (
            {"resource": "persistentvolumes"},
            "no word from the server about .*(?i:persistentvolume)",
        ),
        ({"verb": "patch"}, "timed out after"),
        ({"resource": "pods"}, "timed out after"),
        ({"where": is_confirmation}, "timed out after"),
    ],
)
async def test_a_server_that_hangs_cannot_outlast_the_timeout(
    scene, cluster, monkeypatch, hung, text
):
    monkeypatch.setattr("kcache.drain.node_drain._TIME_TO_ANSWER", 0.3)
    cluster.faults.hang(**hung)
    assert re.search(text, str(await scene.start(timeout=0.05).fails("timeout")))


@fake_only
async def test_a_drain_may_have_no_timeout(scene):
    await scene.pod("a")
    await scene.budget()
    drain = scene.start(timeout=math.inf, retry_interval=math.inf)
    await drain.blocked("a", "budget")
    await scene.set_budget(allowed=1)
    assert short((await drain).evicted) == ["a"]
