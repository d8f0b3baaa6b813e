"""One run: a program and another process work on a few objects while faults come and go."""

import asyncio
import bisect
import contextlib
import itertools
import logging.handlers
import math
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.history.checker import violations
from tests.history.observer import Observer
from tests.history.operations import Session
from tests.history.others import Others, WriteGate, connect, from_program
from tests.history.records import NAMESPACES, Event, History, Key, Query, State

KEYS = [Key(namespace, name) for namespace in NAMESPACES for name in "abcdefghijkl"]
WORKERS = 16
# Every object ends up red and on n1, so each of these sees the end of the run.
FOLLOWED = [
    Query("east"),
    Query("east", "color=red"),
    Query("west", name="a"),
    Query(None, "color=red"),
    Query(None, "color in (green,red)"),
]
INFORMED = Query(None, "color=red")
SECONDS_TO_SETTLE = 90

CHANGES = [Others.relabel, Others.relabel, Others.recreate, Others.recreate, Others.remove]
# What the program does, each with the change by another process that gives it most to do.
ACTIONS = {
    Session.create: Others.remove,
    Session.relabel: Others.recreate,
    Session.replace: Others.relabel,
    Session.remove_finalizer: Others.recreate_terminating,
    Session.delete: Others.recreate,
    Session.delete_now: Others.recreate,
    Session.delete_collection: Others.recreate,
    Session.live_get: Others.remove,
    Session.live_list: Others.relabel,
    Session.live_pages: Others.remove,
    Session.list_not_older: Others.relabel,
}
POD_ACTIONS = {
    Session.bind: Others.recreate_unbound,
    Session.evict: Others.recreate,
    Session.patch_status: Others.create,
    Session.live_status: Others.relabel,
}
# A list that goes to the server brings news of many objects, which can make up for a fault. So
# there are times with gets alone.
READS = [[Session.get], [Session.get, Session.list, Session.pages], [Session.get, Session.list]]


@dataclass
class Result:
    violations: list[str]
    made: Counter
    """Calls and watches by their verbs."""
    cached: Counter
    """Those for which the server certainly got no request."""
    changes: int

    def report(self):
        """The shortest counterexample, which is the easiest to follow."""
        count = len(self.violations)
        return f"{count} violations, such as:\n{min(self.violations, key=len)}" if count else "ok"


async def run(program, seed, faults, *, calm=0.1, actions=None):
    """Play these faults in turn, with `calm` seconds after each, and check the history.

    `actions` narrows what the program does besides reading and watching.
    The seed fixes every choice, but not the timing, so a failure may take several runs to recur.
    """
    server = program.server
    server.requests.clear()
    async with (
        _logged_errors() as errors,
        connect(server) as http,
        Observer(server, http, program.setup.kind, random.Random(seed)) as observer,
    ):
        play = Run(program, http, observer, seed, actions)
        async with play.informing():
            await play.play(faults, calm)
    history = play.history
    found = violations(history) + [logging.Formatter().format(each) for each in errors]
    return Result(found, *_count(history, server.requests), len(history.log.changes))


@contextlib.asynccontextmanager
async def _logged_errors():
    """kcache hides a fault of its own by asking the server, so only its log can show one."""
    handler = logging.handlers.BufferingHandler(math.inf)
    handler.setLevel(logging.ERROR)
    logging.getLogger("kcache").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("kcache").removeHandler(handler)


class Run:
    """The tasks of a run, and what its faults may steer."""

    def __init__(self, program, http, observer, seed, actions):
        server, setup = program.server, program.setup
        self.setup, self.faults, self.observer = setup, server.faults, observer
        self.random, self.gate = random.Random(seed), WriteGate(server)
        staleness = 0 if setup.way == "stock" else setup.max_staleness
        self.history = History(log=observer.log, max_staleness=staleness)
        self._program, self._others = program, Others(http, setup.kind, self.random, self.gate)
        self._is_stopping, self._ending = False, math.inf
        possible = ACTIONS | (POD_ACTIONS if setup.kind == "pod" else {})
        actions = [each for each in possible.items() if actions is None or each[0] in actions]
        self._next_actions = itertools.cycle(self.random.sample(actions, len(actions)))
        status = [[Session.get, Session.get_status]] * (setup.kind == "pod")
        self._read_mixes = READS + status
        self._choose_actions()

    async def play(self, faults, calm):
        for key in KEYS:
            await self._others.create(key)
        # From now on, not even a long-lived cache may answer with a state from before the log.
        await self._session()[0].list(None, query=Query(labels="color"), live=True)
        async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as group:
            try:
                workers = [group.create_task(self._work()) for _ in range(WORKERS)]
                workers += [group.create_task(self._glance()) for _ in range(2)]
                for query in self.random.sample(FOLLOWED, 2):
                    group.create_task(self._follow(query))
                await asyncio.sleep(0.5)
                for fault in faults:
                    self._choose_actions()
                    await fault(self)
                    await asyncio.sleep(calm)
            finally:
                self.faults.clear()
            # Whatever has not ended by then hangs, or is a watch that has lost a change.
            deadline.reschedule(asyncio.get_running_loop().time() + SECONDS_TO_SETTLE)
            self._is_stopping = True
            await asyncio.wait(workers)
            self._ending = time.monotonic()
            for key in KEYS:
                await self._others.recreate(key, color="red", node="n1", finalizer=False)
        await self.observer.catch_up()

    def only_poll(self):
        """Leave the program no way to learn of changes but its caches."""
        self._changes, self._actions, self._reads = [Others.touch], [], [Session.get]

    def _choose_actions(self):
        """A few at a time, or none: in a mix of all, one would make up for what another forgets."""
        count = self.random.choice([0, 2, 3, 3, 4])
        self._changes, self._actions = CHANGES, list(itertools.islice(self._next_actions, count))
        self._reads = self.random.choice(self._read_mixes)

    def _session(self):
        """With choices of its own, which do not depend on how the tasks interleave."""
        chance = random.Random(self.random.random())
        shared = {"gate": self.gate, "history": self.history, "faults": self.faults}
        return Session(self._program, chance, **shared), chance

    async def _work(self):
        """An object changes behind the program's back; the program acts on it, and reads it."""
        own, chance = self._session()
        while not self._is_stopping:
            key, change = chance.choice(KEYS), chance.choice(self._changes)
            if self._actions and chance.random() < 0.8:
                action, preparation = chance.choice(self._actions)
                await chance.choice([preparation, preparation, change])(self._others, key)
                await action(own, key)
            else:
                await change(self._others, key)
            for _ in range(chance.randint(1, 4)):
                await chance.choice(self._reads)(own, key)
                await asyncio.sleep(chance.uniform(0, 0.04))

    async def _glance(self):
        """Short watches from the latest state, from any, or from a recent version."""
        own, chance = self._session()
        while not self._is_stopping:
            recent = self.history.log.certain_by(time.monotonic() - chance.expovariate(2))
            version, last = chance.choice([None, None, 0, recent]), time.monotonic() + 0.3
            query = own.query(chance.choice(KEYS))
            await own.watch(query, version, 1, until=lambda _, last=last: time.monotonic() > last)
            await asyncio.sleep(0.05)

    async def _follow(self, query):
        """List and watch as a reflector does, until the last changes of the run arrive."""
        (own, _), version, states = self._session(), None, []

        def is_last(state):
            return state is not None and state.written > self._ending and state.color == "red"

        while not any(map(is_last, states)):
            if version is None:
                version, states = await own.list(None, query=query) or (None, [])
            else:
                events, status = await own.watch(
                    query, version, 60, until=lambda event: is_last(event.state)
                )
                states = [event.state for event in events]
                version = None if status == 410 else events[-1].version if events else version
            await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def informing(self):
        """Record what an informer's handler gets, if the program has a client that offers one."""
        if (api := self._program.shared) is None:
            yield
            return
        events = self.history.handled[INFORMED] = []

        def handler(change):
            return lambda item: events.append(Event(change, 0, State.of(item)))

        informer = api.informer(self.setup.plural, raw=True, label_selector=INFORMED.labels)
        informer.add_handler(
            on_add=handler("ADDED"), on_update=handler("MODIFIED"), on_delete=handler("DELETED")
        )
        await self._program.call(api.wait_synced)
        yield
        # If the last states never come, the checker says which.
        last = set(self.history.log.snapshot(INFORMED, self.history.log.last_version))
        deadline = time.monotonic() + SECONDS_TO_SETTLE
        while not last <= {event.state for event in events} and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self._program.call(informer.close)


def _count(history, requests):
    """By the server's request log, since a run that gets no hits proves nothing."""
    times = defaultdict(list)
    for request in filter(from_program, requests):
        selectors = request.query.get("labelSelector"), request.query.get("fieldSelector")
        times[request.verb, request.namespace or None, request.name, *selectors].append(
            request.time
        )
    made, cached = Counter(), Counter()

    def count(verb, call, *request):
        arrivals = times[request]
        made[verb] += 1
        cached[verb] += bisect.bisect(arrivals, call.start) == bisect.bisect(arrivals, call.end)

    for call in history.calls:
        if call.latest:
            made["no reply" if call.doubtful else "write or live read"] += 1
        elif isinstance(query := call.subject, Query):
            count(call.verb, call, "list", query.namespace, None, query.labels, query.fields)
        else:
            count(call.verb, call, "get", *call.subject, None, None)
    for watch in history.watches:
        if (query := watch.query) and watch.events:
            count("watch", watch, "watch", query.namespace, None, query.labels, query.fields)
    return made, cached
