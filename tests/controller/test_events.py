import asyncio

import pytest
from kubernetes_asyncio import client

from kcache.controller import EventRecorder, apply
from kcache.util import clock
from tests.controller.support import manifest


@pytest.fixture
async def item(api, namespace):
    return await apply(api, manifest("a", namespace), field_manager="test")


async def recorded(api, item):
    selector = f"involvedObject.uid={item['metadata']['uid']}"
    found = await client.CoreV1Api(api).list_event_for_all_namespaces(field_selector=selector)
    return sorted(found.items, key=lambda event: event.reason)


async def test_repeats_are_merged_even_after_their_event_has_expired(api, namespace, item):
    events = EventRecorder(api, "test")
    await asyncio.gather(*(events.record(item, "Again", "text") for _ in range(3)))
    await events.record(item, "Failed", "é" * 1000, warning=True)
    again, failed = await recorded(api, item)
    assert (again.count, again.type, again.source.component) == (3, "Normal", "test")
    assert (failed.count, failed.type, failed.message) == (1, "Warning", "é" * 512)
    await client.CoreV1Api(api).delete_namespaced_event(again.metadata.name, namespace)
    await events.record(item, "Again", "text")
    assert (await recorded(api, item))[0].count == 4


async def test_writes_are_limited_and_no_repeat_goes_uncounted(api, item, monkeypatch):
    events, real = EventRecorder(api, "test", burst=2, period=30), clock.now
    for _ in range(10):
        await events.record(item, "Again", "text")
    await events.record(item, "Failed", "text", warning=True)
    assert [event.count for event in await recorded(api, item)] == [2, 1]
    monkeypatch.setattr(clock, "now", lambda: real() + 30)
    for _ in range(2):
        await events.record(item, "Again", "text")
    assert [event.count for event in await recorded(api, item)] == [11, 1]


async def test_a_cluster_scoped_object_with_an_odd_name_gets_events(api, namespace):
    role = client.V1ClusterRole(metadata=client.V1ObjectMeta(name=f"Test:{namespace}"))
    role = await apply(api, role, field_manager="test")
    await EventRecorder(api, "test").record(role, "Seen", "text")
    (event,) = await recorded(api, {"metadata": {"uid": role.metadata.uid}})
    assert (event.metadata.namespace, event.involved_object.kind) == ("default", "ClusterRole")


async def test_a_refusal_is_only_logged(fake_apiserver, kcache_client, caplog):
    fake_apiserver.faults.deny(resource="events")
    item = fake_apiserver.objects.create(manifest("a"))
    await EventRecorder(kcache_client, "test").record(item, "Seen", "text")
    assert "cannot record an Event" in caplog.text and "403" in caplog.text
