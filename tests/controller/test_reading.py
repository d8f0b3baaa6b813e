"""Reads that see a reconciler's own writes, and waiting for a controller to be idle."""

import asyncio

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import Controller, Key, Requeue, read
from tests.controller.support import Calls, manifest, running
from tests.support import until

KEY = Key("a", "default")


@pytest.mark.parametrize(
    ("kind", "cache", "scope"),
    [
        ("ConfigMap", "auto", {}),
        ("ConfigMap", None, {}),
        ("ConfigMap", "auto", {"metadata_only": True}),
        ("Secret", "auto", {}),
    ],
)
async def test_read_sees_a_write_that_the_cache_lacks(fake_apiserver, kind, cache, scope):
    fake_apiserver.objects.create(manifest("a", kind=kind))
    async with kcache.ApiClient(fake_apiserver.configuration, cache=cache) as api:
        controller, core = Controller(api, kind, Calls(), **scope), client.CoreV1Api(api)
        patch = (
            core.patch_namespaced_secret if kind == "Secret" else core.patch_namespaced_config_map
        )
        async with running(controller.run()):
            await controller.wait_idle()
            fake_apiserver.faults.hold_watches()
            written = await patch("a", "default", {"data": {"x": "YQ=="}})
            assert controller.get(KEY).data is None
            assert await controller.read(KEY) == await read(api, kind, "a", "default") == written


async def test_read_costs_no_request_and_keeps_to_the_selectors(api, namespace):
    rbac, odd = client.RbacAuthorizationV1Api(api), "a,b=c\\d"
    for name, labels in (odd, {"mine": "yes"}), ("theirs", {}):
        await rbac.create_namespaced_role(namespace, {"metadata": {"name": name, "labels": labels}})
    scope = {"namespace": namespace, "label_selector": "mine", "raw": True}
    controller = Controller(api, "roles", Calls(), **scope)
    async with running(controller.run()):
        await controller.wait_idle()
        assert await controller.read(Key(odd, namespace)) == controller.get(Key(odd, namespace))
        assert await controller.read(Key("theirs", namespace)) is None
        assert await controller.read(Key("absent", namespace)) is None
    assert (api.statistics().hits, api.statistics().live_reads) == (3, {})


async def test_read_goes_to_the_server_when_told_to(fake_apiserver, kcache_client):
    fake_apiserver.objects.create(manifest("a"))
    controller = Controller(kcache_client, "configmaps", Calls(), raw=True)
    async with running(controller.run()):
        await controller.wait_idle()
        fake_apiserver.faults.hold_watches()
        changed = fake_apiserver.objects.patch("cm", "a", body={"data": {"a": "1"}})
        with kcache.live():
            assert await controller.read(KEY) == changed
        assert await controller.read(KEY) == changed


async def test_idle_means_that_reconciles_have_stopped_causing_more(api, namespace):
    core = client.CoreV1Api(api)

    async def count_to_five(key):
        await asyncio.sleep(0.01)
        if (count := int((await controller.read(key)).data["count"])) < 5:
            body = {"data": {"count": str(count + 1)}}
            await core.patch_namespaced_config_map("a", namespace, body)
        return Requeue(after=600)

    controller = Controller(api, "configmaps", count_to_five, namespace=namespace)
    async with running(controller.run()):
        await controller.wait_idle()
        await core.create_namespaced_config_map(
            namespace, manifest("a", namespace) | {"data": {"count": "0"}}
        )
        await controller.wait_idle(30)
        assert controller.get(Key("a", namespace)).data == {"count": "5"}


async def test_waiting_in_vain_says_why(fake_apiserver, kcache_client):
    async def fail(key):
        raise OSError

    fake_apiserver.objects.create(manifest("a"))
    controller = Controller(kcache_client, "configmaps", fail, first_backoff=600)
    with pytest.raises(TimeoutError, match="it is not running"):
        await controller.wait_idle(0.01)
    async with running(controller.run()):
        await until(lambda: controller.statistics().results["error"])
        with pytest.raises(TimeoutError, match="failing, such as default/a"):
            await controller.wait_idle(0.05)
