"""Whatever the order of replies, events and relists, an open barrier shows nothing ruled out.

The history checker asks the same of the whole client. With no I/O, this tries far more orders.
"""

import functools
import random

import pytest

from kcache.consistency.expectations import Absent, Changed, Deleted, Doubt, Listed, present
from kcache.objects.queries import Query
from tests.consistency.support import EVERYTHING, HandFedCache, at, tick

RED = Query.parse(None, "color=red", "")
KEY = {"key": "n/a", "namespace": "n"}
state_at = functools.cache(lambda version, uid, color: at(version, uid=uid, color=color))


def view(query, state):
    return state if state is not None and query.matches(state) else None


class World:
    """A server with one name, a lagging cache of it, and replies that are on their way."""

    def __init__(self, chance, scope):
        self.chance, self.cache, self.states = chance, HandFedCache(scope=scope), {10: None}
        self.under_way, self.reads, self.ruled_out, self.trace = [], [], set(), []

    @property
    def latest(self):
        return max(self.states)

    def change(self):
        old, version = self.states[self.latest], self.latest + 1
        uid, color = old.uid if old else str(version), self.chance.choice(["red", "blue"])
        is_deleted = old and self.chance.random() < 0.5
        self.states[version] = None if is_deleted else state_at(version, uid, color)

    def send(self, make, query=EVERYTHING):
        """The server has just answered. `make` gives the log's entry when the reply arrives."""
        shown = view(query, self.states[self.latest])
        older = {v for v, state in self.states.items() if view(query, state) is not shown}
        sent, step = tick(), len(self.trace)

        def reply():
            self.trace.append(f"(the reply to step {step})")
            self.cache.log.add(make(sent=sent, learned=tick()))
            self.ruled_out |= older

        self.under_way.append(reply)

    def get(self):
        state = self.states[self.latest]
        self.send(functools.partial(present, state) if state else functools.partial(Absent, **KEY))

    def list(self):
        query = self.chance.choice([EVERYTHING, RED])
        items = [state] if (state := view(query, self.states[self.latest])) else []
        details = {"namespace": None, "query": query, "items": items, "version": self.latest}
        self.send(functools.partial(Listed, **details), query)

    def delete(self):
        if state := self.states[self.latest]:
            self.states[self.latest + 1] = None
            self.send(functools.partial(Deleted, uid=state.uid, **KEY))

    def lose_a_reply(self):
        self.change()
        kinds = [functools.partial(Changed, **KEY), functools.partial(Doubt, namespace="n")]
        kind = self.chance.choice(kinds)
        self.send(lambda sent, learned: kind(learned=learned))

    def relist(self):
        version, sent = self.latest, tick()

        def finish():
            if sent > self.cache.freshness.listed_at and version >= self.cache.position:
                self.trace.append(f"(relisted at {version})")
                held = view(self.cache.scope, self.states[version])
                self.cache.relist(version, sent, *filter(None, [held]))

        self.under_way.append(finish)

    def deliver_a_reply(self):
        if self.under_way:
            self.under_way.pop(self.chance.randrange(len(self.under_way)))()

    def deliver_an_event(self):
        cache = self.cache
        for version in range(cache.position + 1, self.latest + 1):
            new = view(cache.scope, self.states[version])
            if new or cache.get("n/a"):
                return cache.arrive(new or state_at(version, "", ""), deleted=not new)

    def begin_a_read(self):
        self.reads.append((self.cache.log.sequence, set(self.ruled_out), len(self.trace)))

    def look(self):
        """A read may go on waiting for other objects, so it is asked again after it was open."""
        cache = self.cache
        for up_to, ruled_out, step in self.reads:
            possible = [view(cache.scope, self.states[v]) for v in self.states.keys() - ruled_out]
            if cache.barrier.is_open(EVERYTHING, up_to) and cache.get("n/a") not in possible:
                states = {
                    v: state and (state.uid, *state.labels.values())
                    for v, state in self.states.items()
                }
                pytest.fail(
                    f"the read of step {step} got v{cache.position} of {states} after {self.trace}"
                )


REQUESTS = [World.change, World.get, World.list, World.delete, World.lose_a_reply, World.relist]


def play(seed, scope):
    """Requests come first and events later, since the cache has to lag for anything to go wrong."""
    world = World(chance := random.Random(seed), scope)
    length, eagerness = chance.randint(4, 16), chance.choice([0.3, 0.7, 1])
    for place in range(length):
        steps = [chance.choice(REQUESTS)]
        steps += [World.deliver_a_reply, World.begin_a_read] * (chance.random() < 0.8)
        steps += [World.look] * (chance.random() < eagerness)
        while chance.random() < 0.7 * place / length:
            steps += [World.deliver_an_event] + [World.look] * (chance.random() < eagerness)
        for step in steps:
            world.trace.append(step.__name__)
            step(world)


@pytest.mark.parametrize("scope", [EVERYTHING, RED], ids=["whole", "filtered"])
def test_no_order_shows_a_state_that_was_ruled_out(scope):
    for seed in range(2000):
        play(seed, scope)
