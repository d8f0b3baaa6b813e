"""Workers move without a dip, and a Spreader's memory survives its process."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kcache.fleet import Spreader, spread

NAMES = "abc"
WEIGHTS = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(0, 3))).filter(
    lambda weights: any(weights.values())
)
STARTS = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(0, 4)))


def test_the_old_cluster_shrinks_as_the_new_one_gets_ready():
    def plan(old, new):
        return spreader.plan(10, {"old": 0, "new": 1}, ready={"old": old, "new": new}).replicas

    spreader = Spreader()
    assert [plan(10, 0), plan(10, 4)] == [{"old": 10, "new": 10}, {"old": 6, "new": 10}]
    spreader = Spreader(step=3)
    assert [plan(10, 0), plan(10, 2)] == [{"old": 10, "new": 3}, {"old": 8, "new": 5}]
    assert plan(8, 0) == {"old": 8, "new": 5}, "a cluster with no weight never grows"


def test_workers_that_were_told_to_stop_are_not_counted_on():
    spreader, ready = Spreader(), {"a": 10, "b": 4}
    assert spreader.plan(10, {"a": 0, "b": 1}, ready=ready).replicas == {"a": 6, "b": 10}
    assert spreader.plan(10, {"a": 1, "b": 0}, ready=ready).replicas == {"a": 10, "b": 4}


@given(
    WEIGHTS,
    st.lists(st.tuples(WEIGHTS, STARTS, st.booleans()), min_size=1, max_size=12),
    st.none() | st.integers(1, 4),
)
def test_whatever_the_weights_do_there_is_no_dip_and_the_move_ends(first, rounds, step):
    now = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kcache.util.clock.now", lambda: now[0])
        patch.setattr(time, "time", lambda: 1e9 + now[0])
        spreader, ready, last = Spreader(step=step), spread(10, first), rounds[-1][0]
        for weights, starts, restart in rounds + [(last, dict.fromkeys(NAMES, 4), False)] * 25:
            if restart:
                saved, spreader = spreader.save(), Spreader(step=step)
                spreader.restore(saved)
                assert spreader.save() == saved
            asked = spreader.plan(10, weights, ready=ready).replicas
            assert sum(min(ready[name], asked[name]) for name in NAMES) >= 10
            assert step is None or sum(asked.values()) <= 10 + step
            ready = {name: min(asked[name], ready[name] + starts[name]) for name in NAMES}
            now[0] += 120
    assert ready == spread(10, last)


def test_a_step_does_not_slow_recovery_from_a_loss():
    spreader, weights = Spreader(step=1), dict.fromkeys("ab", 1)
    assert spreader.plan(10, weights, ready={"a": 5}).replicas == {"a": 10, "b": 0}
    assert spreader.plan(10, weights, ready={"a": 5, "b": 0}).replicas == {"a": 10, "b": 1}


@pytest.mark.parametrize(("wall_time", "left"), [(1100, 200), (0, 300)])
def test_a_deadline_runs_on_in_another_process(monkeypatch, wall_time, left):
    def process(uptime, wall_time):
        monkeypatch.setattr("kcache.util.clock.now", lambda: uptime)
        monkeypatch.setattr(time, "time", lambda: wall_time)
        return Spreader(timeout=300)

    first = process(50.0, 1000.0)
    first.plan(2, {"a": 1}, ready={"a": 0})
    saved = first.save()
    assert saved == '{"asked":{"a":2},"clusters":{"a":{"deadline":1300.0,"goal":2}},"version":1}'
    second = process(7, wall_time)
    second.restore(saved)
    assert second.plan(2, {"a": 1}, ready={"a": 0}).recheck_after == left


@pytest.mark.parametrize(
    "saved",
    [
        "",
        "[]",
        '{"version":2,"clusters":{},"asked":{}}',
        '{"version":1,"clusters":{},"asked":{"a":-1}}',
    ],
)
def test_a_bad_memory_is_refused_and_loses_nothing(saved):
    spreader = Spreader()
    spreader.plan(2, {"a": 1}, ready={"a": 0})
    before = spreader.save()
    with pytest.raises(ValueError, match="not the saved memory"):
        spreader.restore(saved)
    assert spreader.save() == before
