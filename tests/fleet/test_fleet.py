import asyncio
import contextlib
import json
import re

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import V1ConfigMap

import kcache
from kcache.fleet import Answers, ClusterUnavailableError, Fleet
from tests.controller.support import manifest, running
from tests.support import names, until


def listed(answers):
    return {cluster: names(objects) for cluster, objects in answers.partial.items()}


async def count_config_maps(cluster, api):
    return len((await client.CoreV1Api(api).list_namespaced_config_map("default")).items)


async def test_reads_follow_clusters_as_they_join_and_leave(fleet, servers):
    maps = await fleet.lister(V1ConfigMap, namespace="default", timeout=60)
    maps.add_index("initial", lambda item: item.metadata.name[0])
    assert listed(maps.list()) == {"eu": ["eu", "shared"], "us": ["shared", "us"]}
    assert {name: bool(found) for name, found in maps.get("eu").items()} == {"eu": 1, "us": 0}

    await fleet.join("ap", servers["eu"].configuration)
    assert list(maps.list().missing) == ["ap"]
    assert not await maps.wait_synced(60)
    api = fleet["eu"]
    await fleet.leave("eu")
    found = maps.by_index("initial", "e")
    assert (listed(found), found.complete) == ({"ap": ["eu"], "us": []}, True)
    assert list(fleet) == list(fleet.statistics()) == ["us", "ap"]
    with pytest.raises(kcache.UsageError, match="closed"):
        await count_config_maps("eu", api)

    await maps.close()
    assert not fleet["us"].statistics().informers
    with pytest.raises(kcache.UsageError, match="closed"):
        maps.list()


async def test_a_cluster_that_never_answers_holds_up_no_other(fleet, servers):
    with servers["eu"].faults.hang():
        maps = await fleet.lister(V1ConfigMap, timeout=0.01)
        await until(lambda: "us" in maps.list().partial)
        assert str(maps.missing["eu"]) == "cluster eu has not synced"
        assert maps.last_known("eu") is None
        async with contextlib.aclosing(maps.events()) as events:
            assert (await anext(events)).cluster == "us"
        await fleet.leave("eu")
    assert maps.list().complete


async def test_a_cluster_that_never_answers_becomes_unhealthy(fake_apiserver):
    async with Fleet(probe_period=0.01, probe_timeout=0.01, discovery_cache=None) as fleet:
        fake_apiserver.faults.hang()
        await fleet.join("eu", fake_apiserver.configuration)
        maps = await fleet.lister(V1ConfigMap, timeout=3600)
        # The engine's timer and aiohttp's have the same deadline, and word it differently.
        assert re.search("eu is unhealthy: .*(timed out|in time)", str(maps.missing["eu"]))


async def test_one_failed_check_or_a_hidden_path_is_no_outage(fleet, servers, caplog):
    servers["eu"].faults.respond(500, path="/readyz")
    servers["us"].faults.deny(path="/readyz")
    for server in servers.values():
        server.requests.clear()
        await server.requests.wait_for(count=4, timeout=60, path="/readyz")
    assert "unhealthy" not in caplog.text
    servers["us"].faults.clear()
    servers["us"].faults.reject_token()
    await until(lambda: fleet.unhealthy)
    assert fleet.unhealthy == {"us": "/readyz: 401 Unauthorized"}


async def test_after_an_outage_a_cluster_is_missing_until_it_has_caught_up(fleet, servers):
    maps, eu = await fleet.lister(V1ConfigMap, timeout=60), servers["eu"]
    await until(lambda: eu.watches)
    eu.faults.silence_watches()
    with eu.faults.respond(500, path="/readyz", times=None):
        await until(lambda: fleet.unhealthy)
        eu.objects.delete(V1ConfigMap, "shared", "default")
        assert list(maps.list().partial) == ["us"]
        assert names(maps.last_known("eu").list()) == ["eu", "shared"]
        hang = eu.faults.hang(resource="configmaps")
    await until(lambda: not fleet.unhealthy)
    assert "catching up" in str(maps.missing["eu"])
    hang.lift()
    assert not await maps.wait_synced(60)
    assert listed(maps.list())["eu"] == ["eu"]


async def test_each_cluster_has_its_own_rights_and_resources(fleet, servers):
    await fleet.join("guest", servers["eu"].configuration_for("bob"))
    maps = await fleet.lister(V1ConfigMap, timeout=3600)
    assert list(maps.missing) == ["guest"]
    assert "forbidden" in str(maps.missing["guest"])
    unknown = await fleet.lister("widgets.example.com", timeout=3600)
    assert sorted(unknown.missing) == ["eu", "guest", "us"]


async def test_events_name_their_cluster_and_a_departure_deletes_nothing(fleet, servers):
    maps, seen = fleet.informer(V1ConfigMap, field_selector="metadata.name=shared"), []

    async def consume():
        async for event in maps.events(old_on_update=True, on_leave=seen.append):
            assert isinstance(event, kcache.Event)
            seen.append((event.cluster, event.type, event.initial, bool(event.old)))

    async with running(consume()) as consuming:
        await until(lambda: len(seen) == 2)
        servers["us"].objects.patch(V1ConfigMap, "shared", "default", body={"data": {"a": "b"}})
        await until(lambda: len(seen) == 3)
        await fleet.leave("us")
        await fleet.join("us", servers["eu"].configuration)
        await until(lambda: len(seen) == 5)
        await fleet.close()
        await consuming
    assert sorted(seen[:2]) == [("eu", "ADDED", True, False), ("us", "ADDED", True, False)]
    assert seen[2:] == [("us", "MODIFIED", False, True), "us", ("us", "ADDED", True, False)]


async def test_a_slow_consumer_loses_nothing(fleet, servers):
    servers["eu"].objects.seed(*(manifest(f"m-{n}") for n in range(200)))
    async with (
        fleet.informer(V1ConfigMap) as maps,
        contextlib.aclosing(maps.events()) as events,
    ):
        seen = set()
        while len(seen) < 204:
            event = await anext(events)
            assert (event.cluster, event.name) not in seen
            seen.add((event.cluster, event.name))


async def test_gather_says_who_is_missing_and_why(fleet, servers):
    await fleet.join("guest", servers["eu"].configuration_for("bob"))
    with servers["us"].faults.respond(500, path="/readyz", times=None):
        await until(lambda: fleet.unhealthy)
        counts = await fleet.gather(count_config_maps, timeout=60)
    assert counts.partial == {"eu": 2}
    assert counts.missing["guest"].status == 403
    assert isinstance(counts.missing["us"], ClusterUnavailableError)

    slow = await fleet.gather(lambda name, api: asyncio.sleep(3600 * (name == "eu")), timeout=0.05)
    assert "guest" in slow
    assert str(slow.missing["eu"]) == "cluster eu did not answer in 0.05 s"


async def test_contexts_join_and_a_broken_one_is_named(fake_apiserver, tmp_path):
    document = json.loads(fake_apiserver.kubeconfig.read_text())
    document["contexts"].append({"name": "broken", "context": {"cluster": "none", "user": "bob"}})
    (path := tmp_path / "kubeconfig").write_text(json.dumps(document))
    async with Fleet(discovery_cache=None) as fleet:
        first = await fleet.join_contexts(path, contexts=["admin"])
        joined = await fleet.join_contexts(path)
        assert sorted(fleet) == list(joined.partial) == ["admin", "alice", "bob"]
        assert joined["admin"] is first["admin"]
        assert isinstance(joined.missing["broken"], kcache.ConfigurationError)
        assert list((await fleet.gather(count_config_maps, timeout=60)).partial) == ["admin"]


async def test_mistakes_are_named(fleet, servers):
    with pytest.raises(kcache.UsageError, match="already has a cluster named 'eu'"):
        await fleet.join("eu", servers["us"].configuration)
    with pytest.raises(TypeError, match="needs a Configuration"):
        await fleet.join("ap", None)
    with pytest.raises(kcache.UsageError, match="no cluster named 'ap'"):
        await fleet.leave("ap")
    with pytest.raises(TypeError, match="cahce"):
        Fleet(cahce=None)
    async with Fleet() as empty:
        with pytest.raises(kcache.SelectorError):
            empty.informer(V1ConfigMap, label_selector="a b")
        with pytest.raises(kcache.SelectorError):
            empty.informer(V1ConfigMap).list(label_selector="a b")
    with pytest.raises(kcache.UsageError, match="closed"):
        await empty.join("eu", servers["eu"].configuration)


async def test_a_real_server_passes_its_health_check_for_a_user_with_no_rights(control_plane):
    async with Fleet(probe_period=0.01, probe_timeout=60, discovery_cache=None) as fleet:
        api = await fleet.join("real", control_plane.configuration_for("bob"))
        await until(lambda: api.statistics().requests.total > 2)
        assert list(api.statistics().requests.by_method["GET"]) == [200]
        assert not fleet.unhealthy


@pytest.mark.parametrize(
    "read",
    [
        *(len, bool, list, dict),
        lambda answers: sum(answers.values()),
        lambda answers: answers == {"eu": 1},
        lambda answers: answers["us"],
        lambda answers: answers.get("us"),
        lambda answers: "us" in answers,
    ],
)
def test_answers_that_lack_a_cluster_cannot_be_read_as_whole(read):
    answers = Answers({"eu": 1}, {"us": OSError("down")})
    with pytest.raises(ClusterUnavailableError, match="no answer from us"):
        read(answers)
    assert (answers["eu"], answers.get("ap"), answers.partial) == (1, None, {"eu": 1})
    assert "missing ['us']" in repr(answers)
    read(Answers({"eu": 1, "us": 2}, {}))
