"""What proves the age of a cache's data, and what does not."""

import pytest

from kcache.consistency import Checkpoint, Freshness, MaxStaleness


@pytest.fixture
def server():
    return ["a"]


@pytest.fixture
def freshness(server):
    freshness = Freshness(MaxStaleness(), lambda: server[0])
    assert freshness.seconds_left(0) < 0
    freshness.listed(0, "a")
    freshness.add_checkpoint(Checkpoint(sent=50, answered=51, version=20, objects=None, sequence=0))
    return freshness


def test_events_from_before_a_checkpoint_prove_nothing(freshness):
    assert not freshness.reached(19)
    assert freshness.seconds_left(100) == -10


def test_reaching_a_checkpoint_dates_the_data_to_when_it_was_asked_for(freshness):
    assert freshness.reached(20)
    assert freshness.seconds_left(100) == 40


def test_an_end_after_a_backlog_proves_nothing(freshness):
    assert freshness.pop_quiet_checkpoint(last_event=52) is None
    assert freshness.pop_quiet_checkpoint(last_event=49).sent == 50


def test_a_refusal_or_another_identity_ends_it_at_once(freshness, server):
    freshness.is_revoked = True
    assert freshness.seconds_left(1) < 0
    freshness.is_revoked, server[0] = False, "b"
    assert freshness.seconds_left(1) < 0
