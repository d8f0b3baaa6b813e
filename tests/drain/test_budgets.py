"""A drain sends only evictions that can succeed."""

import itertools
import time

import pytest
from kubernetes_asyncio.client import ApiException

import kcache
from kcache.drain import Drainer
from tests.drain.scene import codes, fake_only, short
from tests.proxy import Proxy
from tests.support import status, until


async def test_an_exhausted_budget_gets_no_eviction_until_it_opens(scene):
    for name in "abc":
        await scene.pod(name)
    await scene.budget()
    drain = scene.start()
    await drain.seen("blocked", *"abc")
    assert drain.reason("a").budgets == (f"{scene.namespace}/web",)
    await scene.set_budget(healthy=4)  # Changes that open nothing.
    await scene.patch(f"{scene.pods}/a", {"metadata": {"annotations": {"a": "b"}}})
    await scene.settle()
    assert scene.evictions == {}
    assert drain.pods("blocked") == list("abc")
    await scene.set_budget(allowed=2)
    await drain.seen("gone", "a", "b")
    await scene.settle()
    assert scene.evictions == {201: 2}
    await scene.delete(f"{scene.budgets}/web")
    await drain
    assert scene.evictions == {201: 3}


async def test_a_timeout_names_each_pod_and_its_blocker(scene):
    for number in range(12):
        await scene.pod(f"p{number:02}")
    await scene.budget()
    error = await scene.start(timeout=0.05).fails("timeout")
    assert set(codes(error.result.blocked).values()) == {"budget"}
    assert len(error.result.blocked) == len(await scene.remaining()) == 12
    assert f"p00: the budget {scene.namespace}/web needs 5 healthy pods and has 5" in str(error)
    assert str(error).endswith("and 2 more")


async def test_drainers_of_one_client_do_not_rush_a_freed_slot(scene):
    for number in range(3):
        await scene.pod(f"a{number}")
        await scene.pod(f"b{number}", nodeName=scene.other_node)
    await scene.budget()
    first = scene.start()
    await first.seen("blocked", "a2")
    second = scene.start(scene.other_node)
    await second.seen("blocked", "b2")
    for number in range(1, 7):
        await scene.set_budget(allowed=1)
        await until(lambda: len(first.pods("gone") + second.pods("gone")) == number)  # noqa: B023
        await scene.settle()
        assert scene.evictions == {201: number}
        assert len(first.pods("gone")) == min(number, 3)
    assert len((await first).evicted) == len((await second).evicted) == 3


async def test_two_drains_of_one_node_evict_each_pod_once(scene):
    for name in "abcd":
        await scene.pod(name)
    await scene.budget()
    drains = [scene.start(), scene.start()]
    for drain in drains:
        await drain.seen("blocked", *"abcd")
    await scene.delete(f"{scene.budgets}/web")
    assert sorted(short([*(await drains[0]).evicted, *(await drains[1]).evicted])) == list("abcd")
    assert scene.evictions == {201: 4}


async def test_a_dry_run_foresees_what_the_server_answers(scene):
    """Every mix of pod and budget, judged by the server's own dry run."""
    budgets = {
        "open": {"allowed": 9},
        "met": {},
        "short": {"healthy": 4},
        "needs-none": {"healthy": 0, "desired": 0},
        "lenient": {"healthy": 4, "spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}},
        "new": {"status": False},
        "stale": {"allowed": 9, "observedGeneration": 0},
        "double": {"allowed": 9},
        "null": {"spec": {"selector": None}},
    }
    for app, options in budgets.items():
        await scene.budget(app, app=app, **options)
    await scene.budget("double-2", app="double", allowed=9)
    states = [("Running", True), ("Running", False), ("Pending", False), ("Failed", False)]
    refused = set()
    for app, (phase, ready) in itertools.product(budgets, states):
        name = f"{app}-{phase}-{ready}".lower()
        await scene.pod(name, app=app, phase=phase, ready=ready)
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            await scene.create(f"{scene.pods}/{name}/eviction?dryRun=All", body)
        except ApiException:
            refused.add(name)
    assert 8 < len(refused) < 20
    assert set(short((await scene.start(dry_run=True)).blocked)) == refused
    drain = scene.start()
    await drain.until(lambda: len(drain.pods("gone")) == 36 - len(refused))
    await scene.settle()
    assert set(await scene.remaining()) == refused
    assert set(scene.evictions) == {201}


@pytest.mark.since(29, "an eviction API that heeds empty selectors")
async def test_an_empty_selector_covers_the_namespace(scene):
    await scene.pod("a")
    await scene.budget(spec={"selector": {}})
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "a"}}
    with pytest.raises(ApiException, match="429"):
        await scene.create(f"{scene.pods}/a/eviction", body)
    assert codes((await scene.start(dry_run=True)).blocked) == {"a": "budget"}


@pytest.mark.parametrize("change", ["unready", "relabelled", "selector"])
async def test_a_change_that_frees_the_pod_is_acted_on(scene, change):
    await scene.pod("a")
    await scene.budget()
    drain = scene.start()
    await drain.blocked("a", "budget")
    if change == "unready":
        await scene.set_pod_status("a", ready=False)
    elif change == "relabelled":
        await scene.patch(f"{scene.pods}/a", {"metadata": {"labels": {"app": "other"}}})
    else:
        selector = {"matchLabels": {"app": "other"}}
        await scene.patch(f"{scene.budgets}/web", {"spec": {"selector": selector}})
    await drain
    assert scene.evictions == {201: 1}


async def test_a_pod_under_two_budgets_is_named_while_others_proceed(scene):
    await scene.pod("a")
    await scene.pod("free", app="other")
    await scene.budget("one", allowed=1)
    await scene.budget("two", allowed=1)
    drain = scene.start()
    await drain.seen("gone", "free")
    assert drain.reason("a").code == "several_budgets"
    assert short(drain.reason("a").budgets) == ["one", "two"]
    await scene.delete(f"{scene.budgets}/two")
    await drain
    assert scene.evictions == {201: 2}


@pytest.mark.parametrize("spec", [{"maxUnavailable": 0}, {"minAvailable": 5}])
async def test_a_hopeless_budget_is_reported_and_waited_for(scene, spec):
    await scene.pod("a")
    await scene.budget(spec=spec, expected=5)
    drain = scene.start()
    await drain.blocked("a", "budget_never_allows")
    await scene.set_budget(allowed=1)
    (warning,) = (await drain).warnings
    assert f"{scene.namespace}/web allows no eviction" in warning


async def test_a_budget_whose_status_lags_is_not_called_hopeless(scene):
    await scene.pod("a")
    await scene.pod("b")
    await scene.budget(spec={"minAvailable": 2}, allowed=1, healthy=3, desired=2, expected=3)
    drain = scene.start()
    await drain.seen("gone", "a")
    await scene.settle()
    await scene.set_budget(healthy=2, desired=2, expected=2)  # No replacement exists yet.
    await scene.settle()
    await scene.patch(f"{scene.budgets}/web", {"spec": {"minAvailable": 1}})  # Not yet observed.
    await scene.settle()
    assert {event.reason.code for event in drain.events if event.reason} == {"budget"}


@pytest.mark.parametrize(("budgets", "code"), [(1, 429), (2, 500)])
async def test_the_safety_retry_is_for_each_budget_not_each_pod(scene, budgets, code):
    for number in range(4):
        await scene.pod(f"a{number}")
        await scene.pod(f"b{number}", nodeName=scene.other_node)
    for number in range(budgets):
        await scene.budget(f"web-{number}")
    began = time.monotonic()
    drains = [scene.start(node, retry_interval=0.1) for node in (scene.node, scene.other_node)]
    await drains[0].until(lambda: scene.evictions.get(code, 0) >= 3)
    assert scene.evictions[code] <= (time.monotonic() - began) / 0.1


@fake_only
async def test_the_closed_budgets_of_a_drain_share_its_safety_retries(scene, cluster):
    for app in "abcd":
        await scene.pod(app, app=app)
        await scene.budget(app, app=app)
    began, drain = time.monotonic(), scene.start(retry_interval=0.05)
    await drain.until(lambda: scene.evictions.get(429, 0) >= 8)
    assert scene.evictions[429] <= (time.monotonic() - began) / 0.05
    await drain.until(
        lambda: len({e.name for e in cluster.requests.matching(resource="pods/eviction")}) == 4
    )


@fake_only
async def test_the_safety_retry_gets_past_a_stalled_watch(scene, cluster):
    for name in "abc":
        await scene.pod(name)
    await scene.budget()
    drain = scene.start(retry_interval=0.1)
    await drain.seen("blocked", *"abc")
    cluster.faults.hold_watches(resource="pdb")
    await scene.set_budget(allowed=3)
    assert len((await drain).evicted) == 3


@fake_only
@pytest.mark.parametrize("ready", [True, False])
async def test_one_refusal_closes_a_budget_that_the_cache_shows_open(scene, cluster, ready):
    for name in "abc" if ready else "a":
        await scene.pod(name, ready=ready)
    await scene.budget(allowed=1)
    async with Drainer(scene.api):
        with cluster.faults.hold_watches(resource="pdb"):
            await scene.set_budget(healthy=4)
            drain = scene.start()
            await drain.until(
                lambda: drain.reason("a") and "currently" in drain.reason("a").message
            )
            await scene.pod("sentinel", app="other")
            await drain.seen("gone", "sentinel")
            assert scene.evictions == {429: 1, 201: 1}
        await scene.set_budget(allowed=3, healthy=8)
        await drain
    assert scene.evictions[429] == 1


@fake_only
async def test_a_refusal_by_a_budget_that_the_cache_lacks_is_not_repeated(scene, cluster):
    await scene.pod("a")
    async with Drainer(scene.api):
        with cluster.faults.hold_watches(resource="pdb"):
            await scene.budget()
            drain = scene.start()
            await drain.blocked("a", "budget")
            await scene.pod("sentinel", app="other")
            await drain.seen("gone", "sentinel")
            await scene.set_budget(allowed=1)
        await drain
    assert scene.evictions == {429: 1, 201: 2}


@fake_only
async def test_a_version_that_shows_only_some_evictions_frees_no_slot(scene, cluster):
    for name in "abc":
        await scene.pod(name)
    await scene.budget(allowed=2)
    async with (
        Proxy(cluster.configuration) as proxy,
        kcache.ApiClient(proxy.configuration, discovery_cache=None) as api,
        Drainer(api),
    ):
        budgets = await api.lister("pdb", raw=True)
        with (
            cluster.faults.hold_watches(resource="pods"),
            cluster.faults.hold_watches(resource="no"),
        ):
            with cluster.faults.hold_watches(resource="pdb"):
                drain = scene.start(api=api)
                await drain.seen("evicted", "a", "b")
                hold = proxy.faults.hold_watches()
            hold.release()
            await until(lambda: budgets.list()[0]["status"]["disruptionsAllowed"] == 1)
            hold.lift()
        await drain.seen("gone", "a", "b")
        assert len(cluster.requests.matching(resource="pods/eviction")) == 2
        await drain.cancel()


@fake_only
async def test_a_refusal_with_retry_after_is_retried_though_nothing_changes(scene, cluster):
    await scene.pod("a", ready=False)
    await scene.budget()
    causes = [{"reason": "DisruptionBudget", "message": "still being processed"}]
    details = {"details": {"causes": causes, "retryAfterSeconds": 0.05}}
    cluster.faults.respond(429, body=status(429, "TooMany") | details, resource="pods/eviction")
    await scene.start(timeout=60)
    assert scene.evictions == {429: 1, 201: 1}


@fake_only
async def test_a_budget_with_no_generation_can_change(scene, cluster):
    await scene.pod("a")
    metadata = {"name": "web", "namespace": scene.namespace}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata}
    cluster.objects.seed(budget | {"spec": {"selector": {}}})
    drain = scene.start()
    await drain.blocked("a", "budget")
    await scene.set_budget(allowed=1)
    assert short((await drain).evicted) == ["a"]
