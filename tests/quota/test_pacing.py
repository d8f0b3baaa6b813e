"""Pacers against a model of a cluster, in which a create's changes come later."""

import itertools
import random
from collections import Counter, defaultdict, deque

import pytest

from kcache.quota.pacing import Pacer

TICKS = 10  # In a second.


class Simulation:
    """Submitters that always have more to create, and a controller.

    A create is one change. The controller gets to it after `reaction` seconds, if it has the
    `capacity`. A third of the other changes come then, and the rest over `delay` seconds.
    """

    def __init__(self, quota=200, changes=14, delay=3, processes=3, latency=0.1, reaction=0):
        random.seed(0)
        self.quota, self.cost, self.delay, self.latency = quota, changes, delay, latency
        self.reaction, self.queue, self.uids, self.tick = reaction, deque(), itertools.count(), 0
        self.changes, self.creates, self.updates = Counter(), defaultdict(list), defaultdict(list)
        self.pacers, self.made = [Pacer(quota) for _ in range(processes)], Counter()

    def run(self, seconds, background=0, capacity=1000):
        """Gives the load in each window of 10 s, as a fraction of the quota."""
        first, self.made = self.tick, Counter()
        for self.tick in range(first + 1, first + seconds * TICKS + 1):
            self.changes[self.tick] += round(background * self.quota / TICKS)
            for pacer in self.pacers:
                self._submit(pacer)
            self._control(int(capacity / TICKS + random.random()))
        load = [self.changes[tick] / 10 / self.quota for tick in range(first, self.tick)]
        return [sum(load[at : at + 10 * TICKS]) for at in range(0, len(load) - 9 * TICKS, TICKS)]

    def _submit(self, pacer):
        seen = self.tick - round(self.latency * TICKS)
        for _ in range(self.changes[seen]):
            pacer.see_change()
        for uid in self.creates[seen]:
            pacer.see_create(uid)
        for uid in self.updates[seen]:
            pacer.see_update(uid)
        pacer.advance(1 / TICKS)
        while pacer.may_create:
            pacer.spend()
            self.made[pacer] += 1
            self.changes[self.tick] += 1
            self.creates[self.tick].append(uid := next(self.uids))
            if self.cost > 1:
                self.queue.append((self.tick + self.reaction * TICKS, uid))

    def _control(self, most):
        for _ in range(most):
            if not self.queue or self.queue[0][0] > self.tick:
                return
            self.updates[self.tick + 1].append(self.queue.popleft()[1])
            for _ in range(self.cost - 1):
                after = self.delay * random.choice([0, 0.5, 1])
                self.changes[self.tick + 1 + round(after * TICKS)] += 1

    @property
    def smallest_share(self):
        """As a fraction of an equal one."""
        return min(self.made[each] for each in self.pacers) * len(self.pacers) / self.made.total()


@pytest.mark.parametrize(
    "situation",
    [
        {},
        {"delay": 0},
        {"delay": 10},
        {"reaction": 5, "delay": 1},
        {"changes": 1},
        {"changes": 1, "processes": 1},
        {"changes": 100},
        {"processes": 1},
        {"processes": 30},
        {"quota": 15},
        {"quota": 2000},
        {"latency": 1},
    ],
    ids=str,
)
def test_the_load_settles_at_the_quota_and_is_shared_equally(situation):
    simulation = Simulation(**situation)
    simulation.run(20)
    windows = simulation.run(60)
    assert min(windows) > 0.75 and max(windows) < 1.2
    assert simulation.smallest_share > 0.8


@pytest.mark.parametrize("delay", [0, 3, 10])
def test_the_start_does_not_overshoot(delay):
    assert max(Simulation(delay=delay).run(30)) < 1.2


def test_a_load_that_comes_very_late_causes_no_lasting_oscillation():
    simulation = Simulation(delay=30)
    assert max(simulation.run(150)) < 1.6
    windows = simulation.run(60)
    assert min(windows) > 0.9 and max(windows) < 1.1


@pytest.mark.parametrize(("quota", "settling"), [(200, 0), (30, 20)])
def test_one_that_starts_a_little_later_does_not_crowd_the_others_out(quota, settling):
    simulation = Simulation(quota, processes=2)
    simulation.run(3)
    simulation.pacers.append(Pacer(quota))
    simulation.run(settling)
    simulation.run(20)
    assert simulation.smallest_share > 0.6


def test_a_newcomer_gets_its_share_and_the_last_one_gets_all():
    simulation = Simulation()
    simulation.run(40)
    simulation.pacers.append(Pacer(simulation.quota))
    assert max(simulation.run(20)) < 1.1
    simulation.run(10)
    assert simulation.smallest_share > 0.8
    del simulation.pacers[:-1]
    assert min(simulation.run(30)) > 0.8


def test_creates_give_way_to_other_load_and_return():
    simulation = Simulation()
    simulation.run(30)
    assert max(simulation.run(40, background=0.6)[20:]) < 1.1
    simulation.run(60, background=1.5)
    assert max(simulation.run(20, background=1.5)) < 1.55
    assert min(simulation.run(40)[25:]) > 0.75


@pytest.mark.parametrize("settled_for", [0, 40])
def test_a_slow_controller_is_kept_busy_and_gets_no_backlog(settled_for):
    simulation = Simulation()
    simulation.run(settled_for)
    simulation.run(60, capacity=5)
    assert len(simulation.queue) < 25
    assert simulation.made.total() > 0.85 * 5 * 60
    assert max(simulation.run(40)) < 1.25


def test_creates_slow_down_while_the_controller_is_stopped():
    simulation = Simulation()
    simulation.run(40)
    simulation.run(15)
    usual = simulation.made.total()
    simulation.run(15, capacity=0)
    assert simulation.made.total() < usual * 0.75


def test_it_learns_what_a_create_costs():
    simulation = Simulation()
    simulation.run(40)
    assert simulation.pacers[0].changes_per_create == pytest.approx(14, rel=0.1)
    assert simulation.pacers[0].load == pytest.approx(200, rel=0.1)
