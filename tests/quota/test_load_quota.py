"""A LoadQuota in a client. test_pacing.py has its behaviour over minutes."""

import asyncio
import contextlib
import itertools

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import apply
from kcache.quota.activity import is_finished
from tests.controller.support import manifest, running
from tests.support import until

FAST = {"changes_per_second": 10_000}
NAMES = (f"pod-{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("kcache.quota.pacing._WARM_UP", 0.1)
    monkeypatch.setattr("kcache.quota.limiter._MEAN_CLAIM_DELAY", 0.05)
    monkeypatch.setattr("kcache.quota.limiter._REFUSAL_PATIENCE", 0.2)


def connect(server, resource=client.V1Pod, **options):
    quota = kcache.LoadQuota(resource, **options)
    return kcache.ApiClient(server.configuration, write_budgets=[quota], discovery_cache=None)


def pod(namespace="default", **labels):
    spec = {"containers": [{"name": "c", "image": "i"}]}
    return manifest(next(NAMES), namespace, kind="Pod", labels=labels) | {"spec": spec}


async def create(api, body=None, **options):
    body, core = body or pod(), client.CoreV1Api(api)
    return await core.create_namespaced_pod(body["metadata"]["namespace"], body, **options)


def seen(api):
    (quota,) = api.statistics().writes.quotas
    return quota


async def assert_held(api, cause, body=None):
    with pytest.raises(TimeoutError, match=cause):
        await create(api, body, _request_timeout=0.5)


async def test_no_more_than_max_active_exist_until_one_finishes(cluster, namespace):
    async with connect(cluster, max_active=3, namespace=namespace) as api:
        creates = [asyncio.create_task(create(api, pod(namespace))) for _ in range(5)]
        first, second, _ = await asyncio.gather(*creates[:3])
        await until(lambda: seen(api).active == 3)
        await assert_held(api, "3 are active", pod(namespace))
        assert seen(api).waiting == 2
        core, ended = client.CoreV1Api(api), {"status": {"phase": "Succeeded"}}
        await core.patch_namespaced_pod_status(first.metadata.name, namespace, ended)
        await creates[3]
        await core.delete_namespaced_pod(second.metadata.name, namespace)
        await creates[4]


async def test_objects_from_before_are_active_but_no_load(fake_apiserver):
    fake_apiserver.objects.seed(*(pod() for _ in range(1500)))
    async with connect(fake_apiserver, max_active=1501, **FAST) as api:
        await create(api)
        await until(lambda: seen(api).active == 1501)
        await assert_held(api, "1,501 are active")
        assert seen(api).changes_per_second < 1


@pytest.mark.parametrize("options", [{}, {"_preload_content": False}])
async def test_creates_that_the_watch_has_not_shown_are_active(fake_apiserver, options):
    async with connect(fake_apiserver, max_active=2) as api:
        await create(api)
        await until(lambda: seen(api).active == 1)
        fake_apiserver.faults.hold_watches()
        await create(api, **options)
        await assert_held(api, "active")


async def test_a_refused_create_takes_no_place_and_no_turn(fake_apiserver):
    fake_apiserver.objects.seed(ended := pod() | {"status": {"phase": "Failed"}})
    async with connect(fake_apiserver, max_active=1, changes_per_second=40) as api:
        for _ in range(20):  # A turn each would take 20 s.
            with pytest.raises(client.ApiException, match="AlreadyExists"):
                await create(api, ended, _request_timeout=15)
        assert api.statistics().writes.seconds_waited < 15


async def test_clients_share_max_active_and_none_starves(fake_apiserver, monkeypatch):
    monkeypatch.setattr("kcache.quota.limiter._MEAN_CLAIM_DELAY", 0.5)
    objects, counts = fake_apiserver.objects, []

    async def submit(api):
        for _ in range(6):
            await create(api)
            counts.append(len(objects.list("pods")))

    async def finish_pods():
        while True:
            await asyncio.sleep(0.2)
            if len(pods := objects.list("pods")) > 4:
                objects.delete("pods", pods[0]["metadata"]["name"])

    async with (
        connect(fake_apiserver, max_active=8) as one,
        connect(fake_apiserver, max_active=8) as other,
        running(finish_pods()),
    ):
        await asyncio.gather(submit(one), submit(other))
    assert max(counts) <= 8


async def test_others_load_holds_creates_and_is_watched_as_metadata(fake_apiserver):
    async def churn():
        while True:
            fake_apiserver.objects.seed(manifest("busy", labels={"n": next(NAMES)}))
            await asyncio.sleep(0.01)

    options = {"counting": ["pods", "configmaps", client.V1ConfigMap], "changes_per_second": 2}
    async with connect(fake_apiserver, **options) as api, running(churn()):
        with contextlib.suppress(TimeoutError):
            await create(api, _request_timeout=0.1)
        await until(lambda: seen(api).changes_per_second > 2)
        await assert_held(api, r"the load is \d+ changes a second")
    watches = fake_apiserver.requests.matching(verb="watch")
    assert sorted(each.resource for each in watches) == ["configmaps", "pods"]
    assert all("PartialObjectMetadata" in each.headers["Accept"] for each in watches)


async def test_only_creates_within_its_scope_are_held(fake_apiserver):
    objects = fake_apiserver.objects
    objects.seed(mine := pod(batch="a"), pod("other", batch="a"), pod())
    scope = {"namespace": "default", "label_selector": "batch"}
    async with connect(fake_apiserver, max_active=2, **scope) as api:
        await create(api, pod(batch="b"))
        await assert_held(api, "load quota", pod(batch="c"))
        await create(api, pod())
        await create(api, pod("other", batch="c"))
        await create(api, pod(batch="c"), dry_run="All")
        await apply(api, mine, field_manager="me")
        async with running(apply(api, pod(batch="c"), field_manager="me")):
            await until(lambda: seen(api).waiting == 1)


async def test_without_rights_creates_fail_until_they_are_granted(fake_apiserver, caplog):
    denied = fake_apiserver.faults.deny(resource="secrets")
    async with connect(fake_apiserver, counting=["pods", "secrets"], **FAST) as api:
        with pytest.raises(kcache.WriteBudgetError, match=r"secrets.*403"):
            await create(api)
        assert "secrets" in seen(api).problem
        assert "creates are held" in caplog.text
        assert not fake_apiserver.objects.list("pods")
        denied.lift()
        await until(lambda: not seen(api).problem)
        await create(api)


async def test_an_unknown_resource_is_named(fake_apiserver):
    async with connect(fake_apiserver, counting=["pdos"], **FAST) as api:
        with pytest.raises(kcache.WriteBudgetError, match="pdos"):
            await create(api)


async def test_a_watch_that_lags_holds_creates(fake_apiserver, monkeypatch):
    monkeypatch.setattr("kcache.quota.activity.WATCH_DELAY", 0.2)
    async with connect(fake_apiserver, **FAST) as api:
        await create(api)
        with fake_apiserver.faults.hold_watches():
            await create(api)
            await until(lambda: seen(api).problem)
            await assert_held(api, "cannot see the load: its watch has not shown")
        await create(api)


async def test_a_watch_that_fails_holds_creates(fake_apiserver):
    async with connect(fake_apiserver, **FAST) as api:
        await create(api)
        with fake_apiserver.faults.respond(500, verb=["list", "watch"], times=None):
            fake_apiserver.faults.cut_watches()
            await until(lambda: seen(api).problem)
            await assert_held(api, "cannot see the load")
        await create(api)


async def test_closing_the_client_ends_a_waiting_create(fake_apiserver):
    fake_apiserver.objects.seed(pod())
    async with connect(fake_apiserver, max_active=1) as api:
        waiting = asyncio.create_task(create(api))
        await until(lambda: api.statistics().writes.quotas and seen(api).active)
    with pytest.raises(kcache.UsageError, match="closed"):
        await waiting


def test_the_official_client_is_held_too(fake_apiserver):
    official = pytest.importorskip("kubernetes.client")
    configuration = official.Configuration(host=fake_apiserver.url)
    quota = kcache.LoadQuota(official.V1Pod, max_active=1, **FAST)
    with kcache.kubernetes.ApiClient(configuration, write_budgets=[quota]) as api:
        core = official.CoreV1Api(api)
        first = core.create_namespaced_pod("default", pod())
        with pytest.raises(Exception, match="load quota"):
            core.create_namespaced_pod("default", pod(), _request_timeout=0.5)
        core.delete_namespaced_pod(first.metadata.name, "default")
        core.create_namespaced_pod("default", pod())
    assert len(fake_apiserver.objects.list("pods")) == 1


@pytest.mark.parametrize(
    ("status", "finished"),
    [
        ({"conditions": [{"type": "Complete", "status": "True"}]}, True),
        ({"conditions": [{"type": "Failed", "status": "True"}]}, True),
        ({"conditions": [{"type": "Failed", "status": "False"}]}, False),
        ({"conditions": [{"type": "FailureTarget", "status": "True"}], "failed": 3}, False),
        ({"phase": "Running", "conditions": 3}, False),
        (None, False),
    ],
)
def test_what_has_finished(status, finished):
    assert is_finished({"status": status}) is finished


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes_per_second": None}, "needs changes_per_second, max_active or both"),
        ({"changes_per_second": 0}, "above 0"),
        ({"max_active": 0}, "at least 1"),
        ({"counting": "pods"}, "a list of resources"),
        ({"counting": []}, "cannot be empty"),
        ({"counting": [None]}, "not a model class"),
        ({"namespace": "a/b"}, "cannot name a namespace"),
        ({"label_selector": "a b"}, "a b"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kcache.LoadQuota("jobs", **FAST | options)
