"""Objects that leave a controller's selectors while they carry its finalizer."""

import contextlib

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.controller import Controller, Key, add_finalizer, finalize, read
from tests.controller.support import Calls, manifest, running, writes

FINALIZER = "example.com/cleanup"


class Scene:
    def __init__(self, api, configuration, namespace):
        self.api, self.configuration, self.namespace = api, configuration, namespace
        self.core, self.cleaned, self.controllers = client.CoreV1Api(api), [], []

    @contextlib.asynccontextmanager
    async def operator(self, shard="a", *, cached=False, **options):
        """A process of its own, which remembers nothing of earlier ones."""

        async def cleanup(item):
            self.cleaned.append((shard, item.metadata.name, item.data))

        async def reconcile(key):
            if item := controller.get(key) if cached else await controller.read(key):
                await finalize(api, item, FINALIZER, cleanup)

        async with kcache.ApiClient(self.configuration, discovery_cache=None) as api:
            scope = {"namespace": self.namespace, "label_selector": f"shard={shard}"} | options
            controller = Controller(api, "configmaps", reconcile, **scope)
            async with running(controller.run()):
                self.controllers.append(controller)
                await self.idle()
                yield controller
                self.controllers.remove(controller)

    async def idle(self):
        for controller in self.controllers * 2:  # Each may cause work for the other.
            await controller.wait_idle(60)

    async def create(self, name, shard="a", **metadata):
        body = manifest(name, self.namespace, labels={"shard": shard}, **metadata)
        await self.core.create_namespaced_config_map(self.namespace, body | {"data": {"n": name}})
        await self.idle()

    async def move(self, name, shard):
        body = {"metadata": {"labels": shard and {"shard": shard}}}
        await self.core.patch_namespaced_config_map(name, self.namespace, body)
        await self.idle()

    async def delete(self, name):
        await self.core.delete_namespaced_config_map(name, self.namespace)
        await self.idle()

    async def left(self):
        found = await self.core.list_namespaced_config_map(self.namespace)
        return {each.metadata.name: each.metadata.finalizers for each in found.items}


@pytest.fixture
async def scene(cluster, namespace):
    async with kcache.ApiClient(cluster.configuration, cache=None, discovery_cache=None) as api:
        yield Scene(api, cluster.configuration, namespace)


@pytest.mark.parametrize("cached", [False, True])
async def test_it_is_cleaned_up_when_it_is_deleted_and_no_sooner(scene, cached):
    await scene.create("x")
    async with scene.operator(cached=cached) as controller:
        await scene.move("x", None)
        assert (scene.cleaned, await scene.left()) == ([], {"x": [FINALIZER]})
        assert await controller.read(Key("x", scene.namespace)) is None
        await scene.delete("x")
        assert writes(controller.clients[0]) == 2
    assert (scene.cleaned[0], await scene.left()) == (("a", "x", {"n": "x"}), {})


@pytest.mark.parametrize("deleted_meanwhile", [False, True])
@pytest.mark.parametrize("came_with", [[], [FINALIZER]])
async def test_it_may_leave_while_the_controller_is_down(scene, deleted_meanwhile, came_with):
    await scene.create("x", finalizers=came_with)
    async with scene.operator():
        pass
    await scene.move("x", None)
    if deleted_meanwhile:
        await scene.delete("x")
    async with scene.operator():
        if not deleted_meanwhile:
            await scene.delete("x")
    assert (len(scene.cleaned), await scene.left()) == (1, {})


async def test_an_unmarked_finalizer_is_known_by_its_name(scene):
    await scene.create("old", "none", finalizers=[FINALIZER])
    await scene.create("theirs", "none", finalizers=["example.com/theirs"])
    for name in "old", "theirs":
        await scene.delete(name)
    async with scene.operator():
        await scene.create("x")
    assert await scene.left() == {"theirs": ["example.com/theirs"], "x": [FINALIZER]}


async def test_shards_that_share_a_finalizer_clean_up_only_their_own(scene):
    for name, shard in ("stays", "b"), ("moves", "a"), ("moves-on", "a"), ("returns", "a"):
        await scene.create(name, shard)
    async with scene.operator("a"), scene.operator("b"):
        for name in "moves", "moves-on", "returns":
            await scene.move(name, "b")
        await scene.move("moves-on", None)
        await scene.move("returns", "a")
        for name in await scene.left():
            await scene.delete(name)
    cleaned = sorted((name, shard) for shard, name, _ in scene.cleaned)
    assert cleaned == [("moves", "b"), ("moves-on", "b"), ("returns", "a"), ("stays", "b")]
    assert await scene.left() == {}


async def test_a_field_selector_can_be_left_too(fake_apiserver, kcache_client):
    async def reconcile(key):
        if node := await controller.read(key):
            await finalize(kcache_client, node, FINALIZER, cleanup)

    objects, cleanup = fake_apiserver.objects, Calls()
    objects.create(manifest("n", None, kind="Node"))
    controller = Controller(
        kcache_client, "no", reconcile, field_selector="spec.unschedulable=false"
    )
    async with running(controller.run()):
        await controller.wait_idle(60)
        objects.patch("node", "n", body={"spec": {"unschedulable": True}})
        objects.delete("node", "n")
        await controller.wait_idle(60)
    assert (len(cleanup.keys), objects.list("nodes")) == (1, [])


@pytest.mark.parametrize(
    ("scope", "looks"),
    [
        ({"label_selector": "a=b"}, 1),
        ({"field_selector": "spec.nodeName=a"}, 0),
        ({"field_selector": "metadata.name!=a"}, 0),
    ],
)
async def test_without_finalizers_there_is_no_second_watch(
    fake_apiserver, kcache_client, scope, looks
):
    controller = Controller(kcache_client, "pods", Calls(), **scope)
    async with running(controller.run()):
        await controller.wait_idle(60)
        assert len(kcache_client.statistics().informers) == 1
    wide = fake_apiserver.requests.matching(
        resource="pods", where=lambda r: not r.query.keys() & {"labelSelector", "fieldSelector"}
    )
    assert bool(wide) == bool(looks)


@pytest.mark.parametrize("replaced", [False, True])
async def test_marking_neither_revives_an_object_nor_touches_its_successor(scene, replaced):
    async def reconcile(key):
        with pytest.raises(client.ApiException, match="is gone"):
            await add_finalizer(scene.api, stale, FINALIZER)

    await scene.create("x")
    stale = await read(scene.api, "cm", "x", scene.namespace)
    await scene.delete("x")
    if replaced:
        await scene.create("x", "b")
    scope = {"namespace": scene.namespace, "label_selector": "shard=a"}
    controller = Controller(scene.api, "configmaps", reconcile, **scope)
    controller.enqueue(Key("x", scene.namespace))
    async with running(controller.run()):
        await controller.wait_idle(60)
    assert controller.statistics().results["success"] == 1
    assert await scene.left() == ({"x": None} if replaced else {})
