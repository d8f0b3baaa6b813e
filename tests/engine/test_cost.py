"""Generated workloads, run in simulated time against the real policy of automatic caching."""

import contextlib
import heapq
import itertools
import math
import random
import statistics
from collections import defaultdict
from typing import NamedTuple

import pytest

import kcache
from kcache.engine.automatic.budget import CacheBudget
from kcache.engine.automatic.demand import Answer, Demand
from kcache.engine.automatic.ledger import Ledger
from kcache.errors import SyncError
from kcache.objects.queries import Query
from kcache.transport.traffic import REQUEST_WEIGHT

WATCH_SECONDS = 22
PROOF_BYTES = 1000
CHUNK = 64 * 1024


class Item(NamedTuple):
    namespace: str
    name: str
    size: int
    changes_per_second: float


class Reader(NamedTuple):
    """Makes its reads together, again and again."""

    queries: list
    period: float
    begins: float
    ends: float


class Workload(NamedTuple):
    items: list
    readers: list
    seconds: float
    lifetime: float = math.inf
    """Of each client. Its caches and accounts end with it."""

    def within(self, query):
        name = query.required("metadata.name")
        return [i for i in self.items if query.overlaps(i.namespace) and name in (None, i.name)]

    def reads(self):
        def of(reader):
            times = itertools.count(reader.begins, reader.period)
            times = itertools.takewhile(lambda time: time < min(reader.ends, self.seconds), times)
            return ((time, reader.queries) for time in times)

        return heapq.merge(*map(of, self.readers), key=lambda read: read[0])


def get(item):
    return Query(item.namespace).named(item.name)


def generate(seed):
    rng = random.Random(seed)

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    seconds, items, readers = between(60, 7200), [], []
    for namespace in "abc"[: rng.randint(1, 3)]:
        own = []
        for kind in range(rng.randint(1, 3)):
            size, churn = int(between(300, 500_000)), rng.choice([0, between(0.0005, 5)])
            count = int(between(1, min(1000, 20_000_000 / size)))
            own += [Item(namespace, f"{kind}-{n}", size, churn / count) for n in range(count)]
        items += own
        for _ in range(rng.randint(1, 2)):
            gets = [get(each) for each in rng.sample(own, int(between(1, min(len(own), 60) + 0.9)))]
            queries = [Query(namespace)] if rng.random() < 0.25 else gets
            period = max(between(0.2, 300), seconds * len(queries) / 1500)
            begins, ends = sorted(
                rng.choice([edge, rng.uniform(0, seconds)]) for edge in (0, seconds)
            )
            readers.append(Reader(queries, period, begins, ends))
    return Workload(items, readers, seconds, rng.choice([math.inf] * 3 + [between(5, 600)]))


class Simulation:
    """Does for the policy what the planner and the reflector do, and weighs it all itself."""

    def __init__(self, workload):
        self.workload, self.time, self.ledger = workload, 0.0, Ledger()
        self.stock = self.weight = self.starts = self.largest_loss = 0
        self.caches, self.costs = {}, defaultdict(int)
        self.content = {}
        self.new_client()

    def new_client(self):
        for scope in list(self.caches):
            self.stop(scope)
        self.born = self.time
        self.demand = Demand(kcache.Auto(), 30, self.ledger, lambda: self.time)

    def sizes(self, scope):
        """Of the objects in a scope, and the bytes of their events in each second."""
        if scope not in self.content:
            items = self.workload.within(scope)
            churn = sum(each.size * each.changes_per_second for each in items)
            self.content[scope] = [each.size for each in items], churn
        return self.content[scope]

    def run(self):
        for time, queries in self.workload.reads():
            self.wait_until(time)
            if time > self.born + self.workload.lifetime:
                self.new_client()
            for query in queries:
                self.read(query)
        self.wait_until(self.workload.seconds)
        self.new_client()
        return self

    def wait_until(self, time):
        while self.caches and self.time + 1 < time:
            self.pass_time(self.time + 1)
        self.pass_time(time)

    def pass_time(self, time):
        before, self.time = self.time, time
        for scope in list(self.caches):
            with self.until_refused(scope):
                self.pay(scope, 0, int(self.sizes(scope)[1] * (time - before)))
                if time // WATCH_SECONDS > before // WATCH_SECONDS:
                    self.pay(scope, 2, PROOF_BYTES)
                    self.consider(scope)
                if any(wider != scope and wider.covers(scope) for wider in self.caches):
                    self.stop(scope)

    def read(self, query):
        sizes, _ = self.sizes(query)
        answer = Answer(len(sizes), sum(sizes), sum(sizes), len(sizes))
        weight = REQUEST_WEIGHT + answer.wire_bytes
        self.stock += weight
        self.ledger.stock += weight
        for scope in (Query(), Query(query.namespace), query):
            if scope in self.caches:
                self.caches[scope].earn(query, 1, answer)
                self.costs[scope] -= weight
                return
        self.weight += weight
        self.demand.note_read(query, is_watch=False, is_concurrent=False)
        self.demand.note_reply(query, answer)
        self.consider(query)

    def consider(self, query):
        def is_possible(scope):
            return not any(each.covers(scope) for each in self.caches)

        if len(self.caches) < 32 and (scope := self.demand.best_scope(query, is_possible)):
            self.starts += 1
            budget = self.caches[scope] = CacheBudget(self.demand, scope)
            sizes, fetched = self.sizes(scope)[0], 0
            with self.until_refused(scope):
                while fetched < len(sizes):
                    limit = budget.next_page(fetched, len(sizes) if fetched else None)
                    self.pay(scope, 1, sum(sizes[fetched : fetched + limit]))
                    fetched += limit
                budget.listed()
                self.pay(scope, 1, 0)

    def pay(self, scope, requests, size):
        budget = self.caches[scope]
        budget.charge(requests, 0)
        self.add(scope, requests * REQUEST_WEIGHT)
        for start in range(0, size, CHUNK):
            self.add(scope, chunk := min(CHUNK, size - start))
            budget.charge(0, chunk)

    def add(self, scope, weight):
        self.weight += weight
        self.costs[scope] += weight
        assert self.weight <= 2 * self.stock + 500_000 + CHUNK * len(self.caches)

    @contextlib.contextmanager
    def until_refused(self, scope):
        try:
            yield
        except SyncError:
            self.stop(scope)

    def stop(self, scope):
        self.caches.pop(scope).close()
        self.largest_loss = max(self.largest_loss, self.costs.pop(scope, 0))

    def best_in_hindsight(self, after_reads=0):
        """Of the choices that cache a scope from its first read to its last, or never."""
        clients, born = defaultdict(lambda: defaultdict(list)), 0
        for time, queries in self.workload.reads():
            born = time if time > born + self.workload.lifetime else born
            for query in queries:
                clients[born][query].append(time)

        def cached(scope, reads):
            covered = [query for query in reads if scope.covers(query)]
            timed = sorted(
                (t, sum(self.sizes(query)[0])) for query in covered for t in reads[query]
            )
            live = sum(REQUEST_WEIGHT + size for _, size in timed[:after_reads])
            sizes, churn = self.sizes(scope)
            upkeep = churn + (2 * REQUEST_WEIGHT + PROOF_BYTES) / WATCH_SECONDS
            return live + 2 * REQUEST_WEIGHT + sum(sizes) + upkeep * (timed[-1][0] - timed[0][0])

        def best(reads):
            alone = defaultdict(float)
            for query, times in reads.items():
                live = len(times) * (REQUEST_WEIGHT + sum(self.sizes(query)[0]))
                alone[query.namespace] += min(live, cached(query, {query: times}))
            spaces = sum(min(cost, cached(Query(at), reads)) for at, cost in alone.items())
            return min(spaces, cached(Query(), reads))

        return sum(map(best, clients.values()))


def test_no_workload_breaks_a_bound_and_most_come_near_the_best():
    ratios = []
    for seed in range(80):
        run = Simulation(generate(seed)).run()  # It checks the first bound at each step.
        # What is not proportional to the run's length: the allowance, and the first losses.
        fixed = 500_000 + 2 * run.largest_loss
        assert run.weight <= 1.05 * run.stock + fixed, seed
        if run.stock:
            ratios.append([run.weight / run.best_in_hindsight(reads) for reads in (0, 4)])
    unlimited, within_limits = map(statistics.median, zip(*ratios, strict=True))
    print(f"Median over the best in hindsight: {unlimited:.2f}")
    print(f"Over the best that heeds after_reads: {within_limits:.2f}")
    assert within_limits < 1.5


SMALL = [Item("a", f"small-{n}", 1000, 0) for n in range(5)]
BUSY = Item("a", "busy", 100_000, 5)
LARGE = [Item("a", f"large-{n}", 400_000, 0) for n in range(10)]
HOURS = 6 * 3600


@pytest.mark.parametrize(
    "workload",
    [
        Workload([BUSY], [Reader([get(BUSY)], 5, 0, HOURS)], HOURS),
        Workload(SMALL, [Reader([get(SMALL[0])], 120, 0, HOURS)], HOURS),
        Workload([*SMALL, BUSY], [Reader(list(map(get, SMALL)), 15, 0, HOURS)], HOURS),
        Workload(
            [*SMALL, *LARGE], [Reader(list(map(get, SMALL)) * 5, 200, 0, 4 * HOURS)], 4 * HOURS, 100
        ),
        Workload(SMALL, [Reader([get(SMALL[0])] * 4, 300, 0, 40 * HOURS)], 40 * HOURS),
    ],
    ids=["busy object", "rare get", "busy neighbour", "short clients", "ends as a cache starts"],
)
def test_a_long_run_is_at_most_5_percent_heavier(workload):
    run = Simulation(workload).run()
    assert run.weight <= 1.05 * run.stock


def test_narrow_caches_pay_where_the_namespace_is_too_dear_and_do_not_flap():
    run = Simulation(Workload([*SMALL, BUSY], [Reader(list(map(get, SMALL)), 1, 0, 3600)], 3600))
    run.run()
    assert run.weight < run.stock / 8
    assert run.starts <= 6 * 5  # The namespace is tried again after 2, 4, 8 and 16 minutes.


def test_a_sidecar_that_fetches_its_dashboards_each_minute_is_5_times_lighter():
    dashboards = [Item("a", f"dashboard-{n}", 80_000, 0.0001) for n in range(20)]
    run = Simulation(Workload(dashboards, [Reader([Query("a")], 60, 0, 3600)], 3600)).run()
    assert run.weight < run.stock / 5
