import copy

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import apply, apply_status, find_condition, make_condition, read
from tests.controller.support import manifest, writes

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
