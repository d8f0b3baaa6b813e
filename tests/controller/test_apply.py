import asyncio
import copy

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import (
    Controller,
    OwnershipError,
    apply,
    apply_status,
    find_condition,
    make_condition,
    owner_reference,
    read,
)
from tests.controller.support import manifest, running, writes

ME = {"field_manager": "me"}
CONTAINER = {
    "name": "web",
    "image": "web",
    "ports": [{"containerPort": 80}],
    "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
}


def deployment(namespace, **container):
    labels = {"app": "web"}
    pod = {"containers": [copy.deepcopy(CONTAINER) | container]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "namespace": namespace, "finalizers": ["example.com/a"]},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def container(stored):
    return stored["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture
async def other(cluster):
    async with kcache.ApiClient(cluster.configuration, cache=None, discovery_cache=None) as other:
        yield other


async def test_a_restarted_program_does_not_apply_again(api, other, namespace):
    stored = await apply(other, deployment(namespace), **ME)
    async with api.informer("deployments", namespace=namespace):
        assert await apply(api, deployment(namespace), **ME) == stored
    assert (writes(api), api.statistics().hits, api.statistics().live_reads) == (0, 1, {})


@pytest.mark.parametrize(
    "rewritten",
    [
        {"resources": {"limits": {"cpu": "0.5"}}},
        {"env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]},
        {"stdin": False, "args": []},
    ],
)
async def test_what_the_server_rewrites_is_applied_once(api, namespace, rewritten):
    for _ in range(3):
        await apply(api, deployment(namespace, **rewritten), **ME)
    assert writes(api) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"image": "new"},
        {"env": CONTAINER["env"][:1]},
        {"env": CONTAINER["env"][::-1]},
        {"ports": [{"containerPort": 81, "protocol": "TCP"}]},
    ],
)
async def test_every_change_and_its_reversal_is_applied(api, namespace, change):
    await apply(api, deployment(namespace), **ME)
    assert (
        change.items() <= container(await apply(api, deployment(namespace, **change), **ME)).items()
    )
    await apply(api, deployment(namespace), **ME)
    assert writes(api) == 3


async def test_others_changes_are_undone_only_where_they_touch_applied_fields(
    api, other, namespace
):
    apps, wanted = (
        client.AppsV1Api(other),
        deployment(namespace, resources={"limits": {"cpu": "0.5"}}),
    )
    await apply(api, wanted, **ME)
    await apps.patch_namespaced_deployment("web", namespace, {"spec": {"replicas": 3}})
    await apply(api, wanted, **ME)
    assert writes(api) == 1
    edit = {"spec": {"template": {"spec": {"containers": [{"name": "web", "image": "mine"}]}}}}
    await apps.patch_namespaced_deployment("web", namespace, edit)
    with pytest.raises(client.ApiException) as conflict:
        await apply(api, wanted, force=False, **ME)
    assert conflict.value.status == 409
    stored = await apply(api, wanted, **ME)
    assert (container(stored)["image"], stored["spec"]["replicas"]) == ("web", 3)


async def test_a_secret_s_string_data_is_restored(api, other, namespace):
    metadata = client.V1ObjectMeta(name="a", namespace=namespace)
    secret = client.V1Secret(metadata=metadata, string_data={"key": "a"})
    async with api.informer(client.V1Secret, namespace=namespace):
        await apply(api, secret, **ME)
        await apply(api, secret, **ME)
        assert writes(api) == 1
        await client.CoreV1Api(other).patch_namespaced_secret(
            "a", namespace, {"data": {"key": "Yg=="}}
        )
        assert (await apply(api, secret, **ME)).data == {"key": "YQ=="}


async def test_a_deleted_object_is_made_again(api, namespace):
    wanted = manifest("a", namespace) | {"data": {"a": "1"}}
    async with api.informer("configmaps", namespace=namespace):
        first = await apply(api, wanted, **ME)
        await client.CoreV1Api(api).delete_namespaced_config_map("a", namespace)
        assert (await apply(api, wanted, **ME))["metadata"]["uid"] != first["metadata"]["uid"]


async def test_the_right_to_get_is_not_needed(fake_apiserver, kcache_client):
    fake_apiserver.faults.deny(verb="get", resource="configmaps")
    assert (await apply(kcache_client, manifest("a"), **ME))["metadata"]["uid"]


async def test_an_owner_gives_its_reference_and_namespace(api, namespace):
    await apply(api, manifest("owner", namespace), **ME)
    # An item of a list, which has no kind.
    owner = (await client.CoreV1Api(api).list_namespaced_config_map(namespace)).items[0]
    wanted = manifest("a", None)
    for _ in range(2):
        stored = await apply(api, wanted, owner=owner, **ME)
    assert (writes(api), wanted) == (2, manifest("a", None))
    assert stored["metadata"]["ownerReferences"] == [
        {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner.metadata.uid}
        | {"controller": True, "blockOwnerDeletion": True}
    ]
    for outside in manifest("a", "default"), manifest("a", None, kind="Node"):
        with pytest.raises(ValueError, match="only in its own namespace"):
            await apply(api, outside, owner=owner, **ME)


@pytest.fixture
async def owners(api, namespace):
    return [await apply(api, manifest(name, namespace), **ME) for name in ("first", "second")]


def owned_by(stored):
    return [each["name"] for each in stored["metadata"].get("ownerReferences", ())]


async def test_a_stranger_s_object_is_taken_only_by_adoption(api, namespace, owners):
    wanted = manifest("db", namespace)
    theirs = await apply(api, wanted, field_manager="user")
    by_hand = manifest("db", namespace, ownerReferences=[await owner_reference(api, owners[0])])
    for attempt in apply(api, wanted, owner=owners[0], **ME), apply(api, by_hand, **ME):
        with pytest.raises(OwnershipError, match=r"/db exists and has no owner.*first.*adopt=True"):
            await attempt
    assert await read(api, "cm", "db", namespace, raw=True) == theirs
    assert owned_by(await apply(api, wanted, owner=owners[0], adopt=True, **ME)) == ["first"]
    with pytest.raises(ValueError, match="without an owner"):
        await apply(api, wanted, adopt=True, **ME)


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize("manager", ["me", "you"])
async def test_no_owner_takes_another_s_child(api, namespace, owners, adopt, manager):
    stored = await apply(api, manifest("a", None), owner=owners[0], **ME)
    with pytest.raises(OwnershipError, match=r"/a exists and belongs to ConfigMap first .* second"):
        await apply(api, manifest("a", None), owner=owners[1], adopt=adopt, field_manager=manager)
    assert await read(api, "cm", "a", namespace, raw=True) == stored


async def test_of_two_that_race_to_create_a_child_one_is_refused(api, other, namespace, owners):
    for name in "abcde":
        racers = zip((api, other), owners, strict=True)
        outcomes = await asyncio.gather(
            *(apply(each, manifest(name, None), owner=owner, **ME) for each, owner in racers),
            return_exceptions=True,
        )
        won, lost = sorted(outcomes, key=lambda each: isinstance(each, Exception))
        assert isinstance(lost, OwnershipError)
        assert await read(other, "cm", name, namespace, raw=True) == won


@pytest.mark.parametrize("may_get", [True, False])
async def test_a_cache_that_lags_hides_no_change_of_owner(fake_apiserver, kcache_client, may_get):
    api, objects = kcache_client, fake_apiserver.objects
    owner = objects.create(manifest("owner"))
    if not may_get:
        fake_apiserver.faults.deny(verb="get", resource="configmaps")
    async with api.informer("configmaps"):
        for name in "kept", "orphaned":
            await apply(api, manifest(name), owner=owner, **ME)
        await api.wait_caught_up()
        fake_apiserver.faults.hold_watches()
        objects.patch("cm", "kept", body={"data": {"theirs": "1"}})
        objects.patch("cm", "orphaned", body={"metadata": {"ownerReferences": None}})
        mine = {"data": {"mine": "1"}}
        with pytest.raises(OwnershipError):
            await apply(api, manifest("orphaned") | mine, owner=owner, **ME)
        kept = await apply(api, manifest("kept") | mine, owner=owner, **ME)
    assert (kept["data"].keys(), owned_by(objects.get("cm", "orphaned"))) == (
        {"theirs", "mine"},
        [],
    )


async def test_a_conflict_about_a_child_s_fields_is_raised_at_once(api, other, namespace, owners):
    wanted = manifest("a", namespace) | {"data": {"a": "1"}}
    await apply(api, wanted, owner=owners[0], **ME)
    await apply(other, wanted | {"data": {"a": "2"}}, field_manager="you")
    before = writes(api)
    with pytest.raises(client.ApiException, match="conflict with"):
        await apply(api, wanted, owner=owners[0], force=False, **ME)
    assert writes(api) == before + 1


async def test_a_watched_child_is_created_with_one_request(fake_apiserver, kcache_client):
    async def reconcile(key):
        await apply(kcache_client, manifest("child"), owner=await controller.read(key), **ME)

    fake_apiserver.objects.create(manifest("a", kind="ServiceAccount"))
    controller = Controller(kcache_client, "sa", reconcile, field_selector="metadata.name=a")
    async with controller.owns("configmaps"):
        fake_apiserver.requests.clear()
        async with running(controller.run()):
            await controller.wait_idle(60)
    sent = fake_apiserver.requests.matching(verb=["get", "list", "patch"])
    assert [(each.verb, each.status) for each in sent] == [("patch", 201)]


async def test_a_condition_keeps_its_time_until_its_status_changes(api, namespace):
    budget = manifest("a", namespace, kind="PodDisruptionBudget") | {"apiVersion": "policy/v1"}
    await apply(api, budget | {"spec": {"minAvailable": 1}}, **ME)
    item = await read(api, "pdb", "a", namespace)
    old = make_condition(item, "Ready", True, "Up") | {"lastTransitionTime": "2020-01-01T00:00:00Z"}
    item = await apply_status(api, item, {"conditions": [old]}, **ME)
    assert find_condition(item, "Ready").observed_generation == 1
    assert find_condition(item, "Other") is None
    assert make_condition(item, "Ready", True, "Up") == old
    await apply_status(api, item, {"conditions": [old]}, **ME)
    assert writes(api) == 2
    unknown = make_condition(item, "Ready", None, "Lost")
    assert unknown["status"] == "Unknown"
    assert unknown["lastTransitionTime"] > old["lastTransitionTime"]


async def test_the_status_of_a_successor_is_not_touched(api, namespace):
    wanted = manifest("a", namespace, kind="Service") | {"spec": {"ports": [{"port": 80}]}}
    first = await apply(api, wanted, **ME)
    await client.CoreV1Api(api).delete_namespaced_service("a", namespace)
    await apply(api, wanted, **ME)
    with pytest.raises(client.ApiException):
        await apply_status(
            api, first, {"conditions": [make_condition(first, "A", True, "B")]}, **ME
        )
    assert find_condition(await read(api, "services", "a", namespace, raw=True), "A") is None


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (None, "no apiVersion and kind"),
        ({"metadata": {"name": "a"}}, "no apiVersion and kind"),
        (client.V1ConfigMap(), "no metadata.name"),
        (manifest("a", None), "needs a namespace"),
        (manifest(".."), "cannot name"),
    ],
)
async def test_bad_input_is_named(kcache_client, wanted, message):
    with pytest.raises(ValueError, match=message):
        await apply(kcache_client, wanted, **ME)
