import asyncio

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap, V1Secret

import kcache
from kcache.controller import (
    Controller,
    Key,
    annotations_changed,
    generation_changed,
    labels_changed,
)
from tests.controller.support import Calls, manifest, running
from tests.support import create_crd, new_group, until, widget

MERGE = {"_content_type": "application/merge-patch+json"}


def owned_by(item, **changes):
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": item.metadata.name}
    return [reference | {"uid": item.metadata.uid} | changes]


async def test_existing_changed_and_deleted_objects_are_reconciled(api, namespace):
    core, seen = client.CoreV1Api(api), []

    async def reconcile(key):
        found = controller.get(key)
        seen.append((key, found and (found.data or {})))

    await core.create_namespaced_config_map(namespace, manifest("a", namespace))
    controller = Controller(api, V1ConfigMap, reconcile, namespace=namespace)
    async with running(controller.run()):
        await until(lambda: len(seen) == 1)
        await core.patch_namespaced_config_map("a", namespace, {"data": {"x": "1"}})
        await until(lambda: len(seen) == 2)
        await core.delete_namespaced_config_map("a", namespace)
        await until(lambda: len(seen) == 3)
    assert seen == [(Key("a", namespace), data) for data in ({}, {"x": "1"}, None)]
    assert not api.statistics().informers
    with pytest.raises(kcache.UsageError, match="not running"):
        controller.get(Key("a", namespace))


async def test_generation_changed_ignores_all_but_the_spec_of_a_custom_resource(api, namespace):
    group, custom, calls = new_group(), client.CustomObjectsApi(api), Calls()
    await create_crd(api, group)
    where = group, "v1", namespace, "widgets"
    for name in "ab":
        await custom.create_namespaced_custom_object(*where, widget(group, name))
    controller = Controller(api, f"widgets.{group}", calls, update_filter=generation_changed)
    async with running(controller.run()):
        await until(lambda: len(calls.keys) == 2)
        labels, spec = {"metadata": {"labels": {"x": "y"}}}, {"spec": {"color": "red"}}
        await custom.patch_namespaced_custom_object(*where, "a", labels, **MERGE)
        await custom.patch_namespaced_custom_object(*where, "b", spec, **MERGE)
        await until(lambda: len(calls.keys) == 3)
    assert calls.names == ["a", "b", "b"]


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"metadata_only": True}])
async def test_a_change_to_an_owned_object_reconciles_its_old_and_new_owner(
    api, namespace, options
):
    core, calls = client.CoreV1Api(api), Calls()
    a, b, ignored = [
        await core.create_namespaced_config_map(namespace, manifest(name, namespace, labels=labels))
        for name, labels in [("a", {"ours": ""}), ("b", {"ours": ""}), ("ignored", {})]
    ]
    controller = Controller(api, V1ConfigMap, calls, namespace=namespace, label_selector="ours")
    async with running(controller.owns(V1Secret, **options).run()):
        await until(lambda: len(calls.keys) == 2)
        assert {each.scope.split()[2] for each in api.statistics().informers} == {namespace}
        for name, owners in [
            ("none", []),
            ("out-of-scope", owned_by(ignored)),
            ("other-group", owned_by(b, apiVersion="example.com/v1")),
            ("other-kind", owned_by(b, kind="Pod")),
            ("child", owned_by(a)),
        ]:
            body = manifest(name, namespace, kind="Secret", ownerReferences=owners)
            await core.create_namespaced_secret(namespace, body)
        await until(lambda: len(calls.keys) == 3)
        body = {"metadata": {"ownerReferences": owned_by(b)}}
        await core.patch_namespaced_secret("child", namespace, body, **MERGE)
        await until(lambda: len(calls.keys) == 5)
        await core.delete_namespaced_secret("child", namespace)
        await until(lambda: len(calls.keys) == 6)
    assert calls.names[2:] == ["a", "a", "b", "b"]


async def test_a_cluster_scoped_owner_has_no_namespace(fake_apiserver, kcache_client):
    node = fake_apiserver.objects.create(manifest("n", None, kind="Node"))
    owner = {"apiVersion": "v1", "kind": "Node", "name": "n", "uid": node["metadata"]["uid"]}
    controller = Controller(kcache_client, client.V1Node, calls := Calls()).owns(V1Secret)
    async with running(controller.run()):
        await until(lambda: calls.keys)
        fake_apiserver.objects.create(manifest("s", kind="Secret", ownerReferences=[owner]))
        await until(lambda: len(calls.keys) == 2)
    assert calls.keys == [Key("n"), Key("n")]


async def test_mapping_functions_and_filters_that_fail_stop_nothing(
    fake_apiserver, kcache_client, caplog
):
    def keys(secret):
        target = secret.metadata.labels["for"]
        return {"none": None, "text": "a", "two": [Key("x"), Key("y")]}.get(target, Key(target))

    controller = Controller(kcache_client, V1ConfigMap, calls := Calls())
    controller.watch(V1Secret, keys, update_filter=lambda old, new: 1 / 0)
    async with running(controller.run()):
        await until(lambda: controller.statistics().workers)
        fake_apiserver.objects.create(manifest("unlabelled", kind="Secret"))
        for target in ("none", "text", "two", "one"):
            fake_apiserver.objects.create(manifest(target, kind="Secret", labels={"for": target}))
        await until(lambda: len(calls.keys) == 3)
        body = {"metadata": {"labels": {"for": "mended"}}}
        fake_apiserver.objects.patch(V1Secret, "unlabelled", "default", body=body)
        await until(lambda: len(calls.keys) == 4)
    assert calls.names == ["x", "y", "one", "mended"]
    assert "must give Keys, not a str" in caplog.text
    assert "update filter failed" in caplog.text


async def test_a_change_overtakes_the_initial_list(fake_apiserver, kcache_client):
    fake_apiserver.objects.seed(*(manifest(f"old-{n:03}") for n in range(300)))
    gate = asyncio.Event()

    async def wait(key):
        await gate.wait()

    controller = Controller(kcache_client, V1ConfigMap, calls := Calls(wait))
    async with running(controller.run()):
        await until(lambda: calls.keys)
        fake_apiserver.objects.delete(V1ConfigMap, "old-250", "default")
        fake_apiserver.objects.create(manifest("new"))
        await until(lambda: controller.statistics().queue.adds == 301)
        gate.set()
        await until(lambda: len(calls.keys) == 301)
    assert calls.names[1:3] == ["old-250", "new"]


async def test_resync_passes_the_filter(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    options = {"resync": 0.01, "update_filter": lambda old, new: False}
    async with running(Controller(kcache_client, V1ConfigMap, calls := Calls(), **options).run()):
        await until(lambda: len(calls.keys) >= 3)
    assert set(calls.names) == {"a"}


async def test_nothing_is_reconciled_until_every_watch_has_synced(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    controller = Controller(kcache_client, V1ConfigMap, calls := Calls()).owns(V1Secret)
    controller.enqueue(Key("early", ""))
    hang = fake_apiserver.faults.hang(resource="secrets")
    async with running(controller.run()):
        await until(lambda: any(each.synced for each in kcache_client.statistics().informers))
        assert not calls.keys
        hang.lift()
        await until(lambda: len(calls.keys) == 2)
    assert calls.keys == [Key("early"), Key("a", "default")]


async def test_a_warm_controller_runs_again_without_a_request(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    async with Controller(kcache_client, V1ConfigMap, calls := Calls()) as controller:
        await fake_apiserver.requests.wait_for(verb="watch")
        await kcache_client.wait_caught_up()
        fake_apiserver.requests.clear()
        for term in (1, 2):
            async with running(controller.run()):
                await until(lambda: len(calls.keys) == term)  # noqa: B023
                with pytest.raises(kcache.UsageError, match="already running"):
                    await controller.run()
        assert not fake_apiserver.requests
        with pytest.raises(kcache.UsageError, match="before it starts"):
            controller.owns(V1Secret)
    assert controller.statistics().queue.adds == 2
    assert not kcache_client.statistics().informers


async def test_the_cache_outlasts_the_grace_period(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    found = []

    async def finish_late(key):
        await until(lambda: not controller.statistics().workers)
        found.append(controller.get(key).metadata.name)

    controller = Controller(kcache_client, V1ConfigMap, calls := Calls(finish_late), grace=60)
    async with running(controller.run()):
        await until(lambda: calls.keys)
    assert found == ["a"]


async def test_two_cancellations_at_once_allow_no_grace(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    calls = Calls(lambda key: asyncio.sleep(200))
    controller = Controller(kcache_client, V1ConfigMap, calls, grace=3600)
    async with running(controller.run()) as task:
        await until(lambda: calls.keys)
        task.cancel()
    assert controller.statistics().results["success"] == 0


async def test_a_missing_right_fails_the_run(cluster):
    async with kcache.ApiClient(cluster.configuration_for("bob"), discovery_cache=None) as api:
        with pytest.raises(kcache.ApiError, match="secrets") as raised:
            await Controller(api, V1Secret, Calls()).run()
        assert raised.value.status == 403
        assert not api.statistics().informers


async def test_closing_the_client_fails_the_run(kcache_client):
    controller = Controller(kcache_client, V1ConfigMap, Calls())
    task = asyncio.create_task(controller.run())
    await until(lambda: controller.statistics().workers)
    await kcache_client.close()
    with pytest.raises(kcache.UsageError, match="closed"):
        await task


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workers": 0}, ValueError, "workers"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"resync": "1h"}, TypeError, "resync"),
        ({"grace": -1}, ValueError, "grace"),
        ({"label_selector": "a b"}, kcache.SelectorError, "a b"),
        ({"namespace": "A/B"}, ValueError, "namespace"),
        ({"wokers": 2}, TypeError, "wokers"),
        ({"update_filter": "generation"}, TypeError, "update_filter"),
    ],
)
async def test_bad_options_fail_at_once(kcache_client, options, error, message):
    with pytest.raises(error, match=message):
        Controller(kcache_client, V1ConfigMap, Calls(), **options)


async def test_wrong_clients_and_keys_are_named(fake_apiserver, kcache_client):
    async with client.ApiClient(fake_apiserver.configuration) as stock:
        with pytest.raises(TypeError, match=r"needs a kcache\.ApiClient"):
            Controller(stock, V1ConfigMap, Calls())
    controller = Controller(kcache_client, V1ConfigMap, Calls())
    with pytest.raises(TypeError, match="Key"):
        controller.enqueue("default/a")
    with pytest.raises(ValueError, match="eu:default/a may name none"):
        controller.enqueue(Key("a", "default", cluster="eu"))


@pytest.mark.parametrize("as_model", [False, True])
@pytest.mark.parametrize(
    ("test", "old", "new", "expected"),
    [
        (generation_changed, {"generation": 1}, {"generation": 1}, False),
        (generation_changed, {"generation": 1}, {"generation": 2}, True),
        (generation_changed, {}, {}, True),
        (generation_changed, {"generation": 1}, {"generation": 1, "deletionTimestamp": "x"}, True),
        (labels_changed, {}, {"labels": {}, "annotations": {"a": "b"}}, False),
        (labels_changed, {"labels": {"a": "b"}}, {}, True),
        (annotations_changed, {}, {"labels": {"a": "b"}}, False),
        (annotations_changed, {"annotations": {"a": "b"}}, {"annotations": {"a": "c"}}, True),
    ],
)
def test_filters(test, old, new, expected, as_model):
    def build(metadata):
        names = {json: name for name, json in client.V1ObjectMeta.attribute_map.items()}
        model = client.V1ObjectMeta(**{names[key]: value for key, value in metadata.items()})
        return V1ConfigMap(metadata=model) if as_model else {"metadata": metadata}

    assert test(build(old), build(new)) is expected
