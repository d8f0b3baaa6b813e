"""The six guarantees, under any order of own writes, others' writes, reads and faults.

Watches are held back and released an event at a time, so caches lag as far as a run likes. Each
object has a history of states, and a floor: the earliest state that a read may still show.
"""

import asyncio
import contextlib
import functools
import time
from types import SimpleNamespace

import aiohttp
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from kubernetes_asyncio import client
from kubernetes_asyncio.client import ApiException, V1ConfigMap

import kcache
from kcache.engine.options import bypassing
from kcache.informers.list_fetcher import PAGE_SIZE
from kcache.testing import FakeApiServer
from tests.proxy import Proxy
from tests.support import Replay, config_map, identities, until

SPACE = "default"
NAMES = st.sampled_from("ab")
ACTIONS = st.sampled_from(["on", "off", "delete", "deletecollection"])
READ_SELECTORS = st.sampled_from([None, "on"])
LAYOUTS = {
    "whole": [{"namespace": SPACE}],
    "filtered": [{"namespace": SPACE, "label_selector": "on"}],
    "overlapping": [{"label_selector": "on"}, {"namespace": SPACE}],
}
MAX_STALENESS = 1000


def on_loop(step):
    @functools.wraps(step)
    def run(self, **arguments):
        # Guarantee 6: no step hangs.
        return self.runner.run(asyncio.wait_for(step(self, **arguments), 60))

    return run


def state_of(item):
    return item and (item.metadata.resource_version, "on" in (item.metadata.labels or {}))


def is_relist(request):
    return request.query.get("limit") == str(PAGE_SIZE)


class Cluster(RuleBasedStateMachine):
    clock = SimpleNamespace(ahead=0)

    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.stack = contextlib.AsyncExitStack()
        self.history = {name: [None] for name in "ab"}
        self.floor = dict.fromkeys("ab", 0)
        self.past = {name: set() for name in "ab"}
        self.writes = 0
        self.held_relist = None

    @initialize(
        layout=st.sampled_from(sorted(LAYOUTS)), streaming=st.booleans(), trusting=st.booleans()
    )
    @on_loop
    async def start(self, layout, streaming, trusting):
        self.overlapping, self.whole = layout == "overlapping", layout != "filtered"
        enter = self.stack.enter_async_context
        self.server = await enter(FakeApiServer(streaming_lists=streaming, bookmark_interval=None))
        self.proxy = await enter(Proxy(self.server.configuration))
        self.other = client.CoreV1Api(await enter(client.ApiClient(self.server.configuration)))
        self.api = kcache.ApiClient(
            self.proxy.configuration,
            cache=[kcache.Cached(V1ConfigMap, **scope) for scope in LAYOUTS[layout]],
            trust_misses=trusting,
            max_staleness=MAX_STALENESS,
            discovery_cache=None,
        )
        self.own = client.CoreV1Api(await enter(self.api))
        self.informer = self.api.informer(V1ConfigMap, **LAYOUTS[layout][0])
        self.replay = Replay(self.informer)
        self.informer.add_handler(on_add=lambda each: asyncio.Event().wait())
        await self.api.wait_synced()
        await until(lambda: len(self.proxy.watches) == len(LAYOUTS[layout]))
        self.hold = self.proxy.faults.hold_watches()

    def teardown(self):
        try:
            if hasattr(self, "replay"):
                self.settle()
        finally:
            self.runner.run(self.stack.aclose())
            self.runner.close()

    async def write(self, v1, name, action):
        self.writes += 1
        if action == "delete":
            return await v1.delete_namespaced_config_map(name, SPACE)
        if action == "deletecollection":
            selector = f"metadata.name={name}"
            return await v1.delete_collection_namespaced_config_map(SPACE, field_selector=selector)
        body = config_map(name, {action: "1"}, n=f"{self.writes}")
        if self.history[name][-1] is None:
            return await v1.create_namespaced_config_map(SPACE, body)
        return await v1.replace_namespaced_config_map(name, SPACE, body)

    def record(self, name):
        """Returns whether the object has changed."""
        now = self.server.objects.get("configmaps", name, SPACE)
        state = now and (now["metadata"]["resourceVersion"], "on" in now["metadata"]["labels"])
        if changed := state != self.history[name][-1]:
            self.history[name].append(state)
        return changed

    @rule(name=NAMES, actions=st.lists(st.sampled_from(["on", "off", "delete"]), max_size=3))
    @on_loop
    async def others_write(self, name, actions):
        for action in actions:
            with contextlib.suppress(ApiException):
                await self.write(self.other, name, action)
            self.record(name)

    @rule(name=NAMES, action=ACTIONS, lost=st.sampled_from([False, False, True]))
    @on_loop
    async def own_write(self, name, action, lost):
        if lost:
            self.proxy.faults.disconnect(applied=True, where=lambda each: each.method != "GET")
        with contextlib.suppress(ApiException, aiohttp.ClientError):
            await self.write(self.own, name, action)
        if self.record(name):  # Guarantee 2.
            self.floor[name] = len(self.history[name]) - 1
        await self.look("on")

    def shown(self, name, state, selector=None):
        """Guarantees 2 and 3: what a read shows is a true state, and not below the floor."""
        history = self.history[name]
        fits = [state == (None if true and selector and not true[1] else true) for true in history]
        allowed = [n for n in range(self.floor[name], len(history)) if n not in self.past[name]]
        assert any(fits[n] for n in allowed), f"{name} shown as {state}; {allowed} of {history}"
        self.floor[name] = next(n for n in allowed if fits[n])
        if bypassing.get():  # This is the latest state, so all that look different are past.
            self.past[name].update(n for n, fit in enumerate(fits) if not fit)

    async def look(self, selector, *, everywhere=False):
        if everywhere and self.overlapping:
            listed = await self.own.list_config_map_for_all_namespaces(label_selector=selector)
        else:
            listed = await self.own.list_namespaced_config_map(SPACE, label_selector=selector)
        found = {item.metadata.name: item for item in listed.items}
        for name in "ab":
            self.shown(name, state_of(found.get(name)), selector)
        return listed.items

    @rule(selector=READ_SELECTORS, live=st.booleans())
    @on_loop
    async def read_list(self, selector, live):
        with kcache.live() if live else contextlib.nullcontext():
            await self.look(selector)

    @rule(name=NAMES, live=st.booleans())
    @on_loop
    async def read_one(self, name, live):
        item = None
        with kcache.live() if live else contextlib.nullcontext():
            try:
                item = await self.own.read_namespaced_config_map(name, SPACE)
            except ApiException as error:
                assert error.status == 404
        self.shown(name, state_of(item))

    @rule(events=st.integers(1, 8))
    @on_loop
    async def deliver(self, events):
        """The states in between must not show either, so look after each event."""
        for _ in range(events):
            if not self.hold.waiting:
                return
            self.hold.release()
            await asyncio.sleep(0.001)  # For the event to arrive, unless its watch is silenced.
            await self.look("on", everywhere=True)
            await self.look(None if self.whole else "on")

    @rule(name=NAMES, own=st.booleans(), last=st.sampled_from(["off", "delete"]))
    def flicker(self, name, own, last):
        """An object comes and goes, and the client knows, before the cache has heard of either."""
        if own:
            self.own_write(name=name, action="on", lost=False)
            self.own_write(name=name, action=last, lost=False)
        else:
            self.others_write(name=name, actions=["on", last])
            self.read_list(selector="on", live=True)
        self.deliver(events=8)

    @rule(name=NAMES)
    def one_cache_runs_ahead(self, name):
        self.settle()
        self.break_watches(fault="silence")
        self.others_write(name=name, actions=["on"])
        self.deliver(events=2)

    @rule(name=NAMES, action=ACTIONS)
    def cached_object_changes(self, name, action):
        """Once for each way that the news can come, with no earlier expectation to cover for it."""
        for news in ("reply", "lost reply", "get", "list", "relist"):
            self.others_write(name=name, actions=["on"])
            self.settle()
            if news in ("reply", "lost reply"):
                self.own_write(name=name, action=action, lost=news == "lost reply")
                continue
            self.others_write(name=name, actions=[action])
            if news == "get":
                self.read_one(name=name, live=True)
            elif news == "list":
                self.read_list(selector="on", live=True)
            else:
                self.break_watches(fault="compact")
                self.settle()
            self.read_list(selector="on", live=False)

    @rule()
    @on_loop
    async def relist_begins(self):
        """Its content is fixed now, and arrives at `relist_ends` or `settle`."""
        await self.release_relist()
        held = self.proxy.faults.hang(applied=True, times=1, where=is_relist)
        self.proxy.faults.respond(
            503, body=b"no", where=lambda each: "sendInitialEvents" in each.query
        )
        relisting = asyncio.ensure_future(self.informer.relist())
        self.held_relist = held, relisting
        await until(lambda: held.waiting or relisting.done())

    @rule()
    @on_loop
    async def relist_ends(self):
        await self.release_relist()
        await self.look(None if self.whole else "on")

    async def release_relist(self):
        if self.held_relist is not None:
            (held, relisting), self.held_relist = self.held_relist, None
            held.lift()
            await relisting

    @rule(name=NAMES)
    def relist_is_overtaken(self, name):
        self.others_write(name=name, actions=["on", "delete"])
        self.read_one(name=name, live=True)
        self.relist_begins()
        self.others_write(name=name, actions=["on"])
        self.read_one(name=name, live=True)
        self.relist_ends()

    @rule(fault=st.sampled_from(["cut", "compact", "429", "502", "silence"]))
    @on_loop
    async def break_watches(self, fault):
        if fault == "silence":
            oldest = self.proxy.watches[:1]
            self.proxy.faults.silence_watches(where=oldest.__contains__)
            return
        if fault == "compact":
            self.server.faults.compact()
        elif fault != "cut":
            self.proxy.faults.respond(int(fault), body=b"no", verb="watch")
        self.proxy.faults.cut_watches()

    @rule()
    @on_loop
    async def settle(self):
        self.proxy.faults.cut_watches()
        self.hold.lift()
        await self.release_relist()
        expected = await self.other.list_namespaced_config_map(SPACE, label_selector="on")

        async def is_same_from_the_cache():  # Guarantee 1.
            hits = self.api.statistics().hits
            return await self.look("on") == expected.items and self.api.statistics().hits > hits

        await until(is_same_from_the_cache)
        # Guarantee 5, beside a handler that never returns.
        wanted = identities(expected.items)
        await until(lambda: identities(self.informer.list(label_selector="on")) == wanted)
        await until(lambda: self.replay.objects == identities(self.informer.list()))
        assert not self.replay.faults
        await until(lambda: len(self.proxy.watches) == len(self.api.statistics().informers))
        self.hold = self.proxy.faults.hold_watches()

    @rule()
    @on_loop
    async def time_passes(self):
        """Guarantee 4: with no word from the server since, no cache answers."""
        self.clock.ahead = MAX_STALENESS + 1
        before = self.api.statistics()
        await self.look("on")
        after = self.api.statistics()
        assert after.hits == before.hits
        self.clock.ahead = 0


@pytest.mark.usefixtures("quick")
@pytest.mark.slow
def test_the_guarantees_hold(monkeypatch):
    clock = SimpleNamespace(now=lambda: time.monotonic() + Cluster.clock.ahead)
    monkeypatch.setattr("kcache.informers.cache.clock", clock)
    monkeypatch.setattr("kcache.informers.catch_up.WAIT_TIMEOUT", 0.002)
    monkeypatch.setattr("kcache.informers.catch_up.STUCK_AFTER", 0.2)
    # A list that ends while the clock is ahead seems so slow that the next would be put off.
    monkeypatch.setattr("kcache.informers.catch_up.LIST_SPACING", 0)
    monkeypatch.setattr("kcache.informers.list_fetcher.STALL", 0.05)
    # No shrinking: it takes minutes, and sockets make a run only roughly repeatable.
    brief = settings(max_examples=40, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(Cluster, settings=brief)
