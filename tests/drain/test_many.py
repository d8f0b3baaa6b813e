"""Nodes that take turns, the wait for replacements between them, and the metrics of it all."""

import asyncio

import prometheus_client
import pytest

from kcache.drain import Drainer, DrainError
from kcache.metrics import Collector
from tests.drain.scene import codes, fake_only, short
from tests.support import until


def outcomes(results):
    return [each.code if isinstance(each, DrainError) else "drained" for each in results.values()]


async def test_the_next_node_is_cordoned_once_the_replacements_are_ready(scene):
    for name in "ab":
        await scene.pod(name, nodeName=scene.other_node)
    await scene.pod("broken", app="other", nodeName=scene.other_node, ready=False)
    drainer = Drainer(scene.api)
    task = asyncio.create_task(drainer.drain_many([scene.other_node, scene.node]))

    async def waits_because(text):
        def is_reported():
            reasons = drainer.statistics().blocked.get(scene.other_node, {})
            return short(reasons) == ["a", "b"] and all(text in str(r) for r in reasons.values())

        await until(is_reported)
        assert not await scene.is_cordoned()

    await waits_because("no ready pod has replaced it")
    await scene.pod("c", nodeName="spare", ready=False)
    await waits_because("/c is not ready")
    await scene.set_pod_status("c")
    await waits_because("no ready pod has replaced it")
    await scene.pod("a", nodeName="spare")  # As a StatefulSet's returns, under its old name.
    assert [result.warnings for result in (await task).values()] == [(), ()]
    assert await scene.is_cordoned()


@fake_only
async def test_a_replacement_that_never_comes_is_a_warning(scene):
    await scene.pod("a")
    (warning,) = (await scene.start(replacement_timeout=0.05)).warnings
    assert warning.endswith("/a: no ready pod has replaced it after 0.05 s")


@fake_only
async def test_nodes_that_need_not_take_turns_wait_for_no_replacement(scene):
    await scene.pod("a")
    results = await Drainer(scene.api).drain_many([scene.node, scene.other_node], max_concurrent=2)
    assert outcomes(results) == ["drained", "drained"]


@fake_only
@pytest.mark.parametrize(("max_failed", "second"), [(None, "drained"), (0, "not_started")])
async def test_a_node_that_fails_lets_the_next_begin(scene, max_failed, second):
    await scene.pod("a", nodeName=scene.other_node)
    await scene.budget()
    nodes = [scene.other_node, scene.node]
    results = await Drainer(scene.api, timeout=0.05).drain_many(nodes, max_failed=max_failed)
    assert outcomes(results) == ["timeout", second]
    assert await scene.is_cordoned() == (second == "drained")


@fake_only
async def test_metrics(scene):
    await scene.pod("a")
    await scene.pod("b", app="db")
    await scene.budget(app="db")
    drainer, registry = Drainer(scene.api), prometheus_client.CollectorRegistry()
    registry.register(Collector(drainer))
    value = registry.get_sample_value

    task = asyncio.create_task(drainer.drain(scene.node))
    await until(lambda: codes(drainer.statistics().blocked.get(scene.node, {})) == {"b": "budget"})
    assert value("kcache_drains_running") == 1
    assert value("kcache_drain_blocked_pods", {"reason": "budget"}) == 1
    await scene.set_budget(allowed=1)
    await task
    with pytest.raises(DrainError):
        await drainer.drain("misspelt")

    assert value("kcache_drains_running") == 0
    assert value("kcache_drain_blocked_pods", {"reason": "budget"}) is None
    assert value("kcache_drain_evictions_total", {"outcome": "accepted"}) == 2
    assert value("kcache_drains_total", {"result": "drained"}) == 1
    assert value("kcache_drains_total", {"result": "node_not_found"}) == 1
    assert value("kcache_drain_duration_seconds_count") == 2
