"""Listers, handlers and events, on the fake and on the real server."""

import asyncio
import dataclasses
import gc
import logging

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap, V1Node, V1Pod

import kcache
from tests.population import send
from tests.support import (
    Replay,
    config_map,
    create_crd,
    identities,
    names,
    new_group,
    pod,
    until,
    widget,
)


@pytest.fixture
async def api(connect):
    return connect(cache=None)


@pytest.fixture
def put(other, namespace):
    async def put(name, labels=None, **data):
        body = config_map(name, labels, **data)
        try:
            return await other.replace_namespaced_config_map(name, namespace, body)
        except client.ApiException:
            return await other.create_namespaced_config_map(namespace, body)

    return put


async def test_lister_reads(api, other, namespace):
    owner = {"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "owner-1"}
    for name, labels, node in [("b", {"app": "x"}, "n1"), ("a", {"app": "y"}, "n1"), ("c", {}, "")]:
        body = pod(name, labels, nodeName=node)
        body["metadata"]["ownerReferences"] = [owner] if name == "c" else None
        await other.create_namespaced_pod(namespace, body)
    pods = await api.lister(V1Pod, namespace=namespace)
    assert (pods.synced, pods.fresh, pods.resource.plural) == (True, True, "pods")
    assert (
        pods.get("a") == pods.get("a", namespace) == await other.read_namespaced_pod("a", namespace)
    )
    assert pods.get("missing") is pods.get("a", "elsewhere") is None
    assert names(pods.list()) == ["a", "b", "c"]
    assert names(pods.list(namespace, "app in (x,z)", "spec.nodeName=n1")) == ["b"]
    assert names(pods.by_index("spec.nodeName", "n1")) == ["a", "b"]
    assert names(pods.by_index("owner", "owner-1")) == ["c"]
    assert list(pods.by_key) == [f"{namespace}/{name}" for name in "abc"]
    assert (len(pods.by_key), f"{namespace}/a" in pods.by_key, "a" in pods.by_key) == (
        3,
        True,
        False,
    )
    pods.get("a").metadata.labels["app"] = "edited"
    assert pods.get("a").metadata.labels == {"app": "y"}
    raw = await api.lister("po", namespace=namespace, raw=True)
    assert raw.get("a")["spec"]["nodeName"] == "n1"


async def test_bad_arguments_name_their_cause(api, namespace):
    pods = await api.lister(V1Pod)
    with pytest.raises(ValueError, match="needs a namespace"):
        pods.get("a")
    with pytest.raises(kcache.SelectorError, match="found 'b'"):
        pods.list(label_selector="a b")
    with pytest.raises(kcache.SelectorError, match=r"'spec\.foo', only by metadata\.name"):
        pods.list(field_selector="spec.foo=1")
    with pytest.raises(kcache.SelectorError, match=r"'spec\.foo'"):
        await anext(api.informer(V1Pod).events(field_selector="spec.foo=1"))
    with pytest.raises(kcache.UsageError, match="no index 'typo', only namespace"):
        pods.by_index("typo", "x")
    with pytest.raises(TypeError, match="label_selector must be a string"):
        api.informer(V1Pod, label_selector={"a": "b"})
    for bad in ("", "a/b", [], ["ok", None]):
        with pytest.raises(ValueError, match="namespace"):
            api.informer(V1Pod, namespace=bad)
    with pytest.raises(TypeError, match="not a kubernetes-asyncio model"):
        api.informer(dict)
    with pytest.raises(kcache.UsageError, match="has not synced"):
        api.informer(V1Node).list()
    with pytest.raises(kcache.UsageError, match="nodes are not namespaced"):
        await api.lister(V1Node, namespace=namespace)
    with pytest.raises(kcache.ApiError, match=r"pods in all namespaces with spec\.foo=1.*400"):
        await api.lister(V1Pod, field_selector="spec.foo=1")
    with pytest.raises(kcache.UnknownResourceError, match="list and watch wodgets in all names"):
        await api.lister("wodgets")


async def test_an_unwatchable_resource_is_an_error_and_is_not_asked_for(api, proxy):
    with pytest.raises(
        kcache.ApiError, match=r"cannot watch componentstatuses in the cl"
    ) as caught:
        await api.lister("componentstatuses")
    assert caught.value.status == 405
    assert not any("componentstatuses" in each.path for each in proxy.requests)


async def test_equal_arguments_share_a_watch_until_the_last_holder_closes(api, proxy, namespace):
    first = await api.lister(V1ConfigMap, namespace=namespace, label_selector="a=1,b")
    second = await api.lister("cm", namespace=[namespace], label_selector=" b, a==1", raw=True)
    assert [each.lists for each in api.statistics().informers] == [1]
    await first.close()
    await first.close()
    with pytest.raises(kcache.UsageError, match="closed"):
        first.list()
    await until(lambda: len(proxy.watches) == 1)
    assert second.list() == []
    await second.close()
    await until(lambda: len(proxy.watches) == 0)
    assert api.statistics().informers == ()


async def test_a_set_of_namespaces(api, other, namespace):
    spaces = [namespace, f"{namespace}-b", f"{namespace}0"]
    for space in spaces:
        if space != namespace:
            await other.create_namespace({"metadata": {"name": space}})
        await other.create_namespaced_config_map(space, config_map(f"in-{space}"))
    informer = api.informer(V1ConfigMap, namespace=set(spaces[:2]))
    replay = Replay(informer)
    await replay.subscription.wait_idle()
    assert [each.metadata.namespace for each in informer.list()] == [spaces[1], spaces[0]]
    assert replay.objects == identities(informer.list())


async def test_handlers_get_the_content_then_each_change(api, other, namespace, put):
    await put("before", v="1")
    informer = api.informer(V1ConfigMap, namespace=namespace)
    plain, with_old = [], []

    async def on_update(old, new):
        await asyncio.sleep(0)
        with_old.append((old.data["v"], new.data["v"]))

    informer.add_handler(
        on_add=lambda each: plain.append(("add", each.data["v"])),
        on_update=lambda each: plain.append(("update", each.data["v"])),
        on_delete=lambda each: plain.append(("delete", each.data["v"])),
    )
    informer.add_handler(on_update=on_update, old_on_update=True)
    await informer.wait_synced()
    await put("before", v="2")
    await put("before", v="3")
    await other.delete_namespaced_config_map("before", namespace)
    await put("after", v="4")
    await api.wait_caught_up()
    assert plain == [("add", "1"), ("update", "2"), ("update", "3"), ("delete", "3"), ("add", "4")]
    assert with_old == [("1", "2"), ("2", "3")]
    late = Replay(informer)
    await late.subscription.wait_idle()
    assert late.events == [("ADDED", "after")]


async def test_events(api, namespace, put):
    await put("a", v="1")
    informer = api.informer(V1ConfigMap, namespace=namespace, raw=True)
    async with informer.events(old_on_update=True) as events:
        first = await anext(events)
        assert (first.type, first.name, first.initial, first.old) == ("ADDED", "a", True, None)
        await put("a", v="hush")
        second = await anext(events)
        assert (second.type, second.initial, second.namespace) == ("MODIFIED", False, namespace)
        assert (second.old["data"], second.object["data"]) == ({"v": "1"}, {"v": "hush"})
        assert "hush" not in repr(second)
        waiting = asyncio.ensure_future(anext(events, "ended"))
        await asyncio.sleep(0)
        await informer.close()
        assert await waiting == "ended"


async def test_leaving_an_events_loop_ends_its_subscription(api, namespace, put):
    await put("a")
    informer = api.informer(V1ConfigMap, namespace=namespace)
    async for _ in informer.events():
        break
    gc.collect()
    await put("b")
    await api.wait_caught_up()
    assert api.statistics().informers[0].handler_backlog == 0


async def test_a_filtered_subscription_sees_objects_enter_and_leave(api, namespace, put):
    informer = api.informer(V1ConfigMap, namespace=namespace)
    by_label = Replay(informer, label_selector="on")
    by_name = Replay(informer, field_selector="metadata.name=b")
    await informer.wait_synced()
    for name, labels in [("a", {}), ("a", {"on": "1"}), ("a", {"on": "2"}), ("b", {}), ("a", {})]:
        await put(name, labels)
    await api.wait_caught_up()
    assert by_label.events == [("ADDED", "a"), ("MODIFIED", "a"), ("DELETED", "a")]
    assert by_name.events == [("ADDED", "b")]


async def test_a_failing_or_stuck_handler_harms_no_other(api, other, namespace, put, caplog):
    informer = api.informer(V1ConfigMap, namespace=namespace)
    release, calls = asyncio.Event(), []

    async def stuck(each):
        calls.append(each.metadata.name)
        await release.wait()

    async def cancelled(each):
        raise asyncio.CancelledError

    informer.add_handler(on_add=lambda each: 1 / 0)
    informer.add_handler(on_add=cancelled)
    slow = informer.add_handler(on_add=stuck, on_delete=lambda each: calls.append("deleted"))
    healthy = Replay(informer)
    await informer.wait_synced()
    await put("a")
    await other.delete_namespaced_config_map("a", namespace)
    await until(lambda: len(healthy.events) == 2)
    assert (calls, api.statistics().informers[0].handler_backlog) == (["a"], 2)
    with pytest.raises(kcache.SyncTimeoutError, match=r"configmaps in namespace .* 2 changes"):
        await slow.wait_idle(0.01)
    release.set()
    await api.wait_caught_up()
    assert calls == ["a", "deleted"]
    assert api.statistics().informers[0].callback_errors == 2
    assert "ZeroDivisionError" in caplog.text
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 2


async def test_a_stuck_handlers_backlog_is_bounded(api, namespace, put, monkeypatch):
    monkeypatch.setattr("kcache.informers.backlog.COALESCE_ABOVE", 3)
    informer = await api.informer(V1ConfigMap, namespace=namespace).__aenter__()
    events = informer.events()
    for version in range(20):
        await put("a", v=f"{version}")
    await api.wait_caught_up()
    assert api.statistics().informers[0].handler_backlog == 3
    assert [(await anext(events)).object.data["v"] for _ in range(3)] == ["0", "1", "19"]


async def test_a_handler_can_close_its_own_informer(api, namespace, put):
    await put("a")
    informer, done = api.informer(V1ConfigMap, namespace=namespace), asyncio.Event()

    async def on_add(_):
        await informer.close()
        done.set()

    informer.add_handler(on_add=on_add)
    await done.wait()
    assert api.statistics().informers == ()


async def test_resync_comes_from_the_cache(api, proxy, namespace, put):
    await put("a")
    events = api.informer(V1ConfigMap, namespace=namespace).events(resync=0.01)
    kinds = [await anext(events) for _ in range(3)]
    assert [(each.type, each.resync) for each in kinds] == [
        ("ADDED", False),
        *[("MODIFIED", True)] * 2,
    ]
    assert api.statistics().informers[0].lists == 1


async def test_user_indexes(api, namespace, put):
    await put("a", tags="x y")
    await put("broken")
    informer = api.informer(V1ConfigMap, namespace=namespace)
    informer.add_index("tag", lambda each: each.data["tags"].split())
    lister = await api.lister(V1ConfigMap, namespace=namespace)
    await informer.wait_synced()
    lister.add_index("owner", lambda each: each.metadata.name)
    await put("b", tags="y")
    await put("a", tags="y z")
    await api.wait_caught_up()
    await informer.relist()
    assert [names(lister.by_index("tag", tag)) for tag in "xyz"] == [[], ["a", "b"], ["a"]]
    assert names(lister.by_index("owner", "broken")) == ["broken"]
    assert informer.by_index("owner", "broken") == []  # Its own is still the built-in one.
    assert lister.statistics()[0].callback_errors > 0
    with pytest.raises(kcache.UsageError, match="another index named 'tag'"):
        lister.add_index("tag", lambda each: None)


async def test_reduced_caches_never_answer_a_drop_in_read(connect, namespace, put):
    api = connect(cache="auto")
    await put("a", {"l": "1"}, big="data")
    slim = await api.lister(V1ConfigMap, namespace=namespace, metadata_only=True)
    custom = await api.lister(
        V1ConfigMap, namespace=namespace, raw=True, transform=lambda each: {"n": len(each["data"])}
    )
    await put("b", {"l": "2"}, big="data", more="data")
    await api.wait_caught_up()
    assert [(each.kind, each.metadata.name, each.data) for each in slim.list()] == [
        ("ConfigMap", "a", None),
        ("ConfigMap", "b", None),
    ]
    assert (custom.get("a"), custom.list(label_selector="l=2")) == ({"n": 1}, [{"n": 2}])
    read = await client.CoreV1Api(api).read_namespaced_config_map("a", namespace)
    assert (read.data, api.statistics().hits) == ({"big": "data"}, 0)


async def test_custom_resources_are_dicts(api, stock, namespace):
    group = new_group()
    await create_crd(stock, group)
    path = f"/apis/{group}/v1/namespaces/{namespace}/widgets"
    first = await send(stock, "POST", path, widget(group, "a", color="red"))
    widgets = await api.lister(f"widgets.{group}")
    second = await send(stock, "POST", path, widget(group, "b"))
    await api.wait_caught_up()
    assert widgets.list() == [first, second]


async def test_a_second_event_loop_is_a_clear_error(api, namespace):
    lister = await api.lister(V1ConfigMap, namespace=namespace)

    async def read_lister():
        lister.list()

    v1 = client.CoreV1Api(api)
    for use in (read_lister, v1.list_node, api.close, lambda: api.lister(V1Pod)):
        with pytest.raises(kcache.UsageError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, use())
    assert (await asyncio.to_thread(api.statistics)).ready


async def test_an_index_ends_with_its_holder(api, namespace, put):
    stays, calls = await api.lister(V1ConfigMap, namespace=namespace), []
    async with await api.lister(V1ConfigMap, namespace=namespace) as leaves:
        leaves.add_index("mine", calls.append)
    await put("a")
    await api.wait_caught_up()
    stays.add_index("mine", lambda each: each.metadata.name)
    assert (calls, names(stays.by_index("mine", "a"))) == ([], ["a"])


async def test_equal_transforms_share_a_watch_without_being_hashable(api, namespace):
    @dataclasses.dataclass
    class Keep:
        member: str

        def __call__(self, document):
            return {self.member: document[self.member]}

    for member in ("metadata", "metadata", "kind"):
        await api.lister(V1ConfigMap, namespace=namespace, transform=Keep(member))
    assert len(api.statistics().informers) == 2
