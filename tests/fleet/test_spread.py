import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kcache.fleet import Spreader, spread

WEIGHTS = {"eus": 20, "cus": 20, "wus": 60}
NAMES = st.sampled_from("abcdefgh")
SMALL = st.dictionaries(NAMES, st.integers(1, 100), min_size=1)
ANY = st.dictionaries(NAMES, st.integers(0, 10**12) | st.floats(0, 1e6), min_size=1)


@pytest.mark.parametrize(
    ("replicas", "weights", "options", "shares"),
    [
        (10, WEIGHTS, {}, [2, 2, 6]),
        (10, {"a": 0.2, "b": 0.2, "c": 0.6}, {}, [2, 2, 6]),
        (1, WEIGHTS, {}, [0, 0, 1]),
        (0, {"a": 0}, {}, [0]),
        (0, {}, {}, []),
        (10, WEIGHTS, {"unhealthy": ["wus"]}, [5, 5, 0]),
        (10, WEIGHTS, {"limits": {"wus": 2, "eus": 3}}, [3, 5, 2]),
        (3, dict.fromkeys("abcd", 1), {"tolerate": 1}, [1, 1, 1, 1]),
        (3, dict.fromkeys("abcd", 1), {"tolerate": 1, "unhealthy": ["a"]}, [0, 2, 2, 1]),
        (10, WEIGHTS, {"tolerate": 1}, [5, 5, 6]),
        (10, WEIGHTS, {"tolerate": 2}, [10, 10, 10]),
        (10, WEIGHTS, {"tolerate": 1, "unhealthy": ["eus", "cus"]}, [0, 0, 10]),
        (10, {"a": 1, "b": 1}, {"tolerate": 1, "limits": {"a": 2}}, [2, 8]),
        (0, WEIGHTS, {"tolerate": 1}, [0, 0, 0]),
    ],
)
def test_examples(replicas, weights, options, shares):
    assert list(spread(replicas, weights, **options).items()) == list(
        zip(weights, shares, strict=True)
    )


@given(st.integers(0, 300) | st.integers(10**6, 10**15), ANY | SMALL)
def test_shares_sum_exactly_and_are_the_exact_ones_rounded(replicas, weights):
    assume(any(weights.values()))
    shares = spread(replicas, weights)
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    assert sum(shares.values()) == replicas
    assert all(abs(shares[n] - replicas * exact[n] / sum(exact.values())) < 1 for n in weights)
    assert shares == spread(replicas, dict(reversed(weights.items())))


@given(SMALL)
def test_scaling_up_takes_from_no_cluster(weights):
    for before, after in itertools.pairwise(spread(count, weights) for count in range(60)):
        assert all(after[name] >= before[name] for name in weights)


@given(st.integers(0, 60), SMALL, st.dictionaries(NAMES, st.integers(0, 20)), st.integers(0, 3))
def test_limits_hold_and_the_rest_goes_to_the_others(replicas, weights, limits, tolerate):
    limits = {name: limit for name, limit in limits.items() if name in weights}
    assume(tolerate < len(weights))
    assume(len(limits) < len(weights) or sum(limits.values()) >= replicas)
    shares = spread(replicas, weights, limits=limits, tolerate=tolerate)
    assert all(shares[name] <= limit for name, limit in limits.items())
    assert sum(shares.values()) >= replicas if tolerate else sum(shares.values()) == replicas


@given(
    st.integers(1, 6),
    st.dictionaries(NAMES, st.integers(1, 100), min_size=2, max_size=4),
    st.integers(1, 3),
)
def test_tolerating_adds_the_fewest_replicas_that_suffice(replicas, weights, lost):
    assume(lost < len(weights))

    def survives(shares):
        return sum(sorted(shares)[:-lost]) >= replicas

    base, shares = spread(replicas, weights), spread(replicas, weights, tolerate=lost)
    assert survives(shares.values())
    assert all(shares[name] >= base[name] for name in weights)
    options = itertools.product(*(range(share, replicas + 1) for share in base.values()))
    assert sum(shares.values()) == min(sum(option) for option in options if survives(option))


@pytest.mark.parametrize(
    ("replicas", "weights", "options", "error", "message"),
    [
        (-1, WEIGHTS, {}, ValueError, "replicas"),
        (1.5, WEIGHTS, {}, TypeError, "whole number"),
        (1, {"a": -1}, {}, ValueError, "weight of 'a'"),
        (1, {"a": math.nan}, {}, ValueError, "weight of 'a'"),
        (1, {"a": "20"}, {}, TypeError, "weight of 'a'"),
        (1, [20, 80], {}, TypeError, "must map"),
        (1, {}, {}, ValueError, "no healthy cluster"),
        (1, {"a": 0}, {}, ValueError, "no healthy cluster"),
        (1, {"a": 1}, {"unhealthy": {"a"}}, ValueError, "no healthy cluster"),
        (1, WEIGHTS, {"unhealthy": "eus"}, TypeError, "collection"),
        (5, {"a": 1}, {"limits": {"a": 2}}, ValueError, "room for 2 of 5"),
        (5, {"a": 1}, {"limits": {"b": 2}}, ValueError, "no weight"),
        (5, WEIGHTS, {"tolerate": 3}, ValueError, "losing 3 of 3"),
    ],
)
def test_bad_input_is_named(replicas, weights, options, error, message):
    with pytest.raises(error, match=message):
        spread(replicas, weights, **options)


@pytest.fixture
def at(monkeypatch):
    """Plans 20/20/60 at a given time, from each cluster's ready count or None."""
    spreader = Spreader(timeout=300, probe_after=600)

    def plan(time, *counts, replicas=10):
        monkeypatch.setattr("kcache.util.clock.now", lambda: time)
        ready = {name: n for name, n in zip(WEIGHTS, counts, strict=True) if n is not None}
        plan.last = spreader.plan(replicas, WEIGHTS, ready=ready)
        return list(plan.last.replicas.values())

    return plan


def test_a_cluster_that_falls_short_is_frozen_probed_and_thawed(at):
    assert at(0, 0, 0, 0) == [2, 2, 6]
    assert at(299, 2, 2, 2) == [2, 2, 6]
    assert at.last.recheck_after == 1
    assert at(300, 2, 2, 2) == [4, 4, 2]
    assert at(310, 4, 4, 2) == [4, 4, 2]
    assert (at.last.frozen, at.last.probing, at.last.recheck_after) == ({"wus": 2}, set(), 590)
    assert at(900, 4, 4, 2) == [4, 4, 6], "the others cover the gap during a probe"
    assert at.last.probing == {"wus"}
    assert at(910, 4, 4, 4) == [3, 3, 6]
    assert at(1200, 3, 3, 4) == [3, 3, 4]
    assert at(1800, 3, 3, 4) == [3, 3, 6]
    assert at(1810, 3, 3, 6) == [2, 2, 6]
    assert (at.last.frozen, at.last.recheck_after) == ({}, None)


def test_an_unhealthy_cluster_drops_to_zero_and_returns_without_a_dip(at):
    assert at(0, 2, 2, None) == [5, 5, 0]
    assert at.last.unhealthy == {"wus"}
    assert at(1000, 5, 5, 0) == [5, 5, 6]
    assert at(1010, 5, 5, 6) == [2, 2, 6]
    assert at(1020, None, None, None) == [0, 0, 0]
    assert at(1030, 2, 2, 6) == [2, 2, 6]


def test_rising_demand_freezes_a_stuck_cluster_but_not_one_that_follows(at):
    for step in range(1, 5):
        at(step * 100, step * 2 - 2, step * 2 - 2, 0, replicas=step * 10)
    assert at.last.frozen == {"wus": 0}


def test_falling_demand_can_satisfy_a_cluster(at):
    at(0, 2, 2, 3)
    at(100, 1, 1, 3, replicas=5)
    assert at(1000, 1, 1, 3, replicas=5) == [1, 1, 3]
    assert not at.last.frozen


def test_a_frozen_cluster_that_shrinks_is_frozen_lower(at):
    at(0, 2, 2, 4)
    assert at(300, 2, 2, 4) == [3, 3, 4]
    assert at(310, 3, 3, 0) == [3, 3, 4]
    assert at(610, 3, 3, 0) == [5, 5, 0]


def test_when_all_are_frozen_all_replicas_are_still_asked_for(at):
    at(0, 0, 0, 5)
    assert at(300, 0, 0, 5) == [1, 1, 8]


@given(
    st.lists(st.none() | st.integers(0, 12), min_size=3, max_size=3),
    st.lists(st.none() | st.integers(0, 12), min_size=3, max_size=3),
    st.integers(0, 1),
)
def test_whatever_came_before_the_workers_end_up_where_there_is_room(before, after, tolerate):
    spreader, asked, clock = Spreader(tolerate=tolerate), dict.fromkeys(WEIGHTS, 0), [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kcache.util.clock.now", lambda: clock[0])
        for capacities in [before] * 30 + [after] * 60:
            room = {
                n: most for n, most in zip(WEIGHTS, capacities, strict=True) if most is not None
            }
            ready = {name: min(asked[name], most) for name, most in room.items()}
            asked = spreader.plan(10, WEIGHTS, ready=ready).replicas
            assert sum(asked.values()) >= 10 or not room
            clock[0] += 100
    assert sum(ready.values()) >= min(10, sum(room.values()))
