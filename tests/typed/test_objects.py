"""Typed objects in listers, controllers, the helpers and the fake."""

import copy
import importlib
import pickle

import pydantic
import pytest
from kubernetes_asyncio import client
from pydantic import Field

import kcache
from kcache.controller import (
    Controller,
    Key,
    apply,
    apply_status,
    finalize,
    find_condition,
    generation_changed,
    make_condition,
    read,
)
from kcache.controller.documents import send
from kcache.fleet import Fleet
from tests.controller.support import Calls, manifest, running, writes
from tests.support import until
from tests.typed.support import collection, defined, model, new_group, resource

ME = {"field_manager": "me"}


class Spec(kcache.Model):
    image_name: str
    replicas: int = Field(1, ge=0)
    args: list[str] = Field(default_factory=list)

    @pydantic.field_validator("image_name")
    @classmethod
    def _is_known(cls, name):
        if name.startswith("bad"):
            raise ValueError("no such image")
        return {"crash": None}[name] if name == "crashes" else name


class Status(kcache.Model):
    conditions: list[kcache.Condition] = Field(default_factory=list)


class App(kcache.CustomResource, group="example.com", version="v1"):
    spec: Spec
    status: Status = Status()


def app(name, image="web", kind=App, namespace="default"):
    document = {"metadata": {"name": name, "namespace": namespace}, "spec": {"imageName": image}}
    return document | {"apiVersion": kind.resource_name.rpartition("/")[0], "kind": "App"}


@pytest.fixture
def objects(fake_apiserver):
    fake_apiserver.objects.load(App)
    return fake_apiserver.objects


@pytest.fixture
async def api(cluster):
    async with kcache.ApiClient(cluster.configuration, discovery_cache=None) as api:
        yield api


def test_only_what_was_stated_is_sent():
    item = App(metadata=client.V1ObjectMeta(name="a"), spec=Spec(image_name="web"))
    head = {"apiVersion": "example.com/v1", "kind": "App", "metadata": {"name": "a"}}
    assert item.to_dict() == head | {"spec": {"imageName": "web"}}
    item.spec.replicas = 1
    item.spec.args.append("-v")
    item.metadata.labels["a"] = "b"
    assert item.to_dict()["spec"] == {"imageName": "web", "replicas": 1, "args": ["-v"]}
    assert item.to_dict()["metadata"] == {"name": "a", "labels": {"a": "b"}}
    assert item == copy.deepcopy(item) == pickle.loads(pickle.dumps(item))
    with pytest.raises(pydantic.ValidationError):
        item.spec.replicas = -1


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"spec": {"imageName": "bad-hunter2"}}, "spec.imageName: .*no such image"),
        ({"spec": {"imageName": "a", "replicas": "hunter2"}}, "spec.replicas"),
        ({"spec": {"image_name": "hunter2"}}, "spec.imageName: Field required"),
        ({"spec": {"imageName": "crashes"}}, "a validator raised KeyError"),
        ({"kind": "Other"}, "must be example.com/v1 and App"),
    ],
)
def test_an_invalid_object_is_named_and_its_values_are_not(change, why):
    with pytest.raises(
        kcache.InvalidObjectError, match=f"App default/a is not valid: .*{why}"
    ) as e:
        App.from_dict(app("a") | change)
    assert "hunter2" not in str(e.value)


@pytest.mark.parametrize("scope", ["Namespaced", "Cluster"])
async def test_every_helper_takes_and_gives_the_class(api, namespace, scope):
    kind = model("App", App, {"group": new_group(), "version": "v1", "scope": scope})
    namespace = namespace if scope == "Namespaced" else None
    wanted = kind(metadata={"name": "a", "namespace": namespace}, spec=Spec(image_name="web"))
    async with defined(api, kind):
        before = writes(api)
        for _ in range(2):
            item = await apply(api, wanted, **ME)
            assert not await finalize(api, item, "example.com/a", cleanup := Calls())
            ready = make_condition(item, "Ready", True, "Up")
            item = await apply_status(api, item, Status(conditions=[ready]), **ME)
        assert writes(api) == before + 3
        assert (type(item), item.spec.replicas, find_condition(item, "Ready")) == (kind, 1, ready)
        theirs = make_condition(item, "Other", None, "Unsure")
        item = await apply_status(api, item, {"conditions": [theirs]}, field_manager="you")
        assert item.status.conditions == [ready, theirs]
        assert item == await read(api, kind, "a", namespace)
        assert (await read(api, kind, "a", namespace, raw=True))["spec"]["imageName"] == "web"
        await send(api, "DELETE", f"{collection(kind, namespace)}/a")
        assert await finalize(api, await read(api, kind, "a", namespace), "example.com/a", cleanup)
        assert (type(cleanup.keys[0]), await read(api, kind, "a", namespace)) == (kind, None)


@pytest.mark.parametrize("library", ["kubernetes_asyncio", "kubernetes"])
@pytest.mark.parametrize("write", ["apply", "replace"])
async def test_what_the_class_does_not_know_survives_a_write(api, namespace, library, write):
    models, options = importlib.import_module(f"{library}.client"), {"group": new_group()}
    newer = resource(options, spec=dict)
    older = resource(options, spec=model("Spec", size=int, template=models.V1PodTemplateSpec))
    container = {
        "name": "a",
        "future": 1,
        "resources": {"limits": {"cpu": "1"}},
        "livenessProbe": {"exec": {"command": ["true"]}},
        "readinessProbe": {"httpGet": {"port": 80}},
    }
    spec = {"size": 1, "future": {"a": [None]}, "template": {"spec": {"containers": [container]}}}
    async with defined(api, newer):
        await apply(api, newer(metadata={"name": "a", "namespace": namespace}, spec=spec), **ME)
        item = await read(api, older, "a", namespace)
        assert type(item.spec.template.spec) is models.V1PodSpec
        item.spec.size = spec["size"] = 2
        item.spec.template.spec.containers[0].image = container["image"] = "new"
        if write == "apply":
            await apply(api, copy.deepcopy(item), **ME)
        else:
            await send(api, "PUT", f"{collection(older, namespace)}/a", item.to_dict())
        assert (await read(api, newer, "a", namespace)).spec == spec


async def test_a_built_in_field_is_checked_by_the_server_too(api, namespace):
    kind = resource(spec=client.V1PodTemplateSpec, status=(list[client.V1Condition] | None, None))

    def widget(**container):
        spec = {"spec": {"containers": [container]}}
        return {"metadata": {"name": "a"}, "spec": spec} | head

    head = {"apiVersion": kind.resource_name.rpartition("/")[0], "kind": "Widget"}
    async with defined(api, kind):
        for wrong in widget(image="no name"), widget(name="a", ports=[{"containerPort": "80"}]):
            with pytest.raises(client.ApiException, match="containers"):
                await send(api, "POST", collection(kind, namespace), wrong)
            with pytest.raises(kcache.InvalidObjectError, match="containers"):
                kind.from_dict(wrong)
        right = widget(name="a", resources={"limits": {"cpu": 1, "memory": "1Gi"}})
        item = kind.from_dict(await send(api, "POST", collection(kind, namespace), right))
    assert item.spec.spec.containers[0].resources.limits == {"cpu": "1", "memory": "1Gi"}
    item.status = [make_condition(item, "Ready", True, "Up")]
    assert type(item.status[0]) is client.V1Condition


async def test_a_lister_leaves_an_invalid_object_out_and_says_so(objects, kcache_client, caplog):
    objects.create(App.from_dict(app("good")))
    objects.create(app("bad", "bad"))
    apps = await kcache_client.lister(App)
    apps.add_index("image", lambda item: item.spec.image_name)
    good = apps.get("good", "default")
    assert (type(good), good.spec.image_name, apps.get("absent", "default")) == (App, "web", None)
    assert apps.list() == apps.by_index("image", "web") == list(apps.by_key.values()) == [good]
    assert apps.by_index("namespace", "default") == [apps.by_key["default/good"]]
    assert list(apps.by_key) == ["default/bad", "default/good"]
    with pytest.raises(kcache.InvalidObjectError):
        apps.get("bad", "default")
    (record,) = caplog.records
    assert (record.levelname, "App default/bad is not valid" in record.message) == ("ERROR", True)
    assert len((await kcache_client.lister(App, raw=True)).list()) == len(objects.list(App)) == 2
    assert len(kcache_client.statistics().informers) == 1
    with pytest.raises(ValueError, match="raw=True"):
        kcache_client.informer(App, metadata_only=True)


@pytest.mark.parametrize("style", ["handlers", "events"])
async def test_to_subscribers_an_invalid_object_is_as_it_last_was(objects, kcache_client, style):
    seen = []

    def note(type):
        return lambda *items: seen.append((type, *(each.spec.image_name for each in items)))

    async def iterate():
        async with events:
            async for event in events:
                note(event.type)(*filter(None, [event.old, event.object]))

    informer = await kcache_client.lister(App)
    if style == "handlers":
        handlers = note("ADDED"), note("MODIFIED"), note("DELETED")
        options = dict(zip(("on_add", "on_update", "on_delete"), handlers, strict=True))
        informer.add_handler(old_on_update=True, **options)
    events = informer.events(old_on_update=True, label_selector=None if style == "events" else "no")
    async with running(iterate()):
        for images in ["bad"], ["bad", "1", "bad", "bad2", "2", "3", "bad"]:
            objects.create(app("a", images[0]))
            for image in images:
                objects.patch(App, "a", body={"spec": {"imageName": image}})
                await kcache_client.wait_caught_up()
            objects.delete(App, "a")
            await kcache_client.wait_caught_up()
        await until(lambda: len(seen) == 4)
    assert seen == [
        ("ADDED", "1"),
        ("MODIFIED", "1", "2"),
        ("MODIFIED", "2", "3"),
        ("DELETED", "3"),
    ]


async def test_a_controller_goes_on_past_an_invalid_object(objects, kcache_client, caplog):
    async def reconcile(key):
        item = await controller.read(key)
        assert item == controller.get(key)
        await apply(kcache_client, manifest(key.name), owner=item, **ME)

    def changed(old, new):
        filtered.append(new.spec.replicas)
        return generation_changed(old, new)

    for name in "bad", "good":
        objects.create(app(name, name))
    filtered, controller = [], Controller(kcache_client, App, reconcile, update_filter=changed)
    async with running(controller.run()):
        await controller.wait_idle(60)
        assert [each["metadata"]["name"] for each in objects.list("cm")] == ["good"]
        assert controller.statistics().results["error"] == 1
        assert "App default/bad is not valid" in caplog.text
        for name in "bad", "good":
            objects.patch(App, name, body={"spec": {"imageName": "new", "replicas": 2}})
        await controller.wait_idle(60)
    assert (len(objects.list("cm")), filtered) == (2, [2])


async def test_a_class_names_a_resource_everywhere_else(objects, fake_apiserver):
    objects.create(app("a"))
    async with Fleet(cache=[App]) as fleet:
        api = await fleet.join("one", fake_apiserver.configuration)
        assert (await fleet.lister(App, timeout=60)).get("a", "default")["one"].kind == "App"
        assert (await read(api, App, "a", "default"), api.statistics().hits)[1] == 1
        controller = Controller(api, "pods", calls := Calls())
        async with running(controller.watch(App, lambda item: Key(item.spec.image_name)).run()):
            await controller.wait_idle(60)
    assert calls.names == ["web"]
    assert fake_apiserver.requests.matching(resource=App, verb="watch")
