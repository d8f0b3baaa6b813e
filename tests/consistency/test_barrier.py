"""An expectation that stands in for others holds the reads that they did, and is met no sooner."""

import itertools

import pytest

from kcache.consistency import Verdict
from kcache.consistency.expectations import Deleted, Doubt
from kcache.consistency.replies import record_cached_event
from kcache.objects.queries import Query
from tests.consistency.support import EVERYTHING, HandFedCache, at, tick
from tests.interruptions import is_interrupted


@pytest.fixture
def cache():
    return HandFedCache()


def test_a_list_lifts_only_what_was_known_when_it_began(cache):
    cache.lost_a_write()
    list_began = tick()
    cache.saw(at(13), sent=tick())
    cache.relist(11, list_began)
    assert cache.blocked() == ["n/a"]
    cache.arrive(at(13))
    assert cache.blocked() == []


def test_a_late_reply_dates_only_what_was_known_when_it_was_asked_for(cache):
    cache.arrive(at(11))
    cache.lost_a_write()
    sent = tick()
    cache.saw_absent(sent=tick())
    cache.saw_list(EVERYTHING, [at(11)], 11, sent)
    assert cache.blocked() == ["n/a"]


def test_a_late_reply_replaces_only_what_was_known_when_it_was_asked_for(cache):
    cache.arrive(at(11))
    cache.lost_a_write()
    sent = tick()
    cache.saw_absent(sent=tick())
    cache.saw(at(11), sent)
    assert cache.blocked() == ["n/a"]


def test_a_read_waits_for_the_answer_to_a_lost_write(cache):
    cache.lost_a_write()
    up_to = cache.log.sequence
    cache.saw(at(13), sent=tick())
    assert cache.blocked(up_to) == ["n/a"]


def test_a_read_waits_for_the_answer_to_a_doubt(cache):
    cache.log.add(Doubt(namespace="n", learned=tick()))
    up_to = cache.log.sequence
    assert not cache.barrier.is_open(EVERYTHING, up_to)
    cache.saw_list(EVERYTHING, [at(13)], 13, sent=tick())
    assert not cache.barrier.is_open(EVERYTHING, up_to)
    cache.arrive(at(13))
    assert cache.barrier.is_open(EVERYTHING, up_to)


@pytest.mark.parametrize("question", ["lost write", "doubt"])
@pytest.mark.parametrize("answer", ["list", "get"])
def test_a_read_waits_again_when_a_late_event_undoes_the_answer(cache, question, answer):
    if question == "doubt":
        cache.log.add(Doubt(namespace="n", learned=tick()))
    else:
        cache.lost_a_write()
    up_to = cache.log.sequence
    if answer == "list":
        cache.saw_list(EVERYTHING, [], 13, sent=tick())
    else:
        cache.saw_absent(sent=tick())
    assert cache.blocked(up_to) == []
    cache.arrive(at(12))
    assert not cache.barrier.is_open(EVERYTHING, up_to)


def test_a_read_waits_for_the_answer_to_a_doubt_across_an_older_relist(cache):
    list_began = tick()
    cache.log.add(Doubt(namespace="n", learned=tick()))
    up_to = cache.log.sequence
    cache.saw_list(EVERYTHING, [at(13)], 13, sent=tick())
    assert not cache.barrier.is_open(EVERYTHING, up_to)
    cache.relist(11, list_began)
    assert not cache.barrier.is_open(EVERYTHING, up_to)


def test_a_read_waits_for_what_has_replaced_a_delete_in_the_log(cache):
    cache.log.add(Deleted(key="n/a", namespace="n", uid="old", learned=tick()))
    up_to = cache.log.sequence
    assert cache.blocked(up_to) == []
    cache.saw(at(14, uid="new"), sent=tick())
    cache.arrive(at(12, uid="old"))
    assert cache.blocked(up_to) == ["n/a"]


def test_a_read_waits_for_the_writes_before_it_and_no_later_one(cache):
    for version in range(11, 31):
        cache.saw(at(version))
    up_to = cache.log.sequence
    cache.saw(at(31))
    cache.arrive(at(29))
    assert cache.blocked(up_to) == ["n/a"]
    cache.arrive(at(30))
    assert (cache.blocked(up_to), cache.blocked()) == ([], ["n/a"])


@pytest.mark.parametrize("later", [1, 40])
def test_a_read_is_not_shown_what_an_earlier_list_lacked(cache, later):
    cache.saw_list(EVERYTHING, [], 20)
    up_to = cache.log.sequence
    for n in range(later):
        cache.saw_list(Query.parse(None, f"k{n}" if n else "", ""), [], 21)
    assert cache.blocked(up_to) == []
    cache.arrive(at(12))
    assert cache.blocked(up_to) == ["n/a"]


def test_reads_wait_for_entries_that_the_log_had_no_room_for(cache, monkeypatch):
    monkeypatch.setattr("kcache.consistency.observations.MOST_ENTRIES", 2)
    for version, name in enumerate("abc", start=11):
        cache.saw(at(version, name))
    of_a = Query("n").named("a")
    assert not cache.barrier.is_open(of_a)
    cache.arrive(at(11))
    assert cache.barrier.is_open(of_a)


def test_the_delete_of_a_namesake_proves_nothing(cache):
    cache.arrive(at(11, uid="old"))
    cache.log.add(Deleted(key="n/a", namespace="n", uid="new", learned=tick()))
    cache.barrier.update()
    assert list(cache.barrier.blocking(EVERYTHING)) == [("n/a", Verdict.MUST_ASK)]


def test_an_object_that_left_one_cache_is_awaited_in_the_other():
    queued = HandFedCache(scope=Query.parse(None, "state=queued", ""))
    running = HandFedCache(queued.log, Query.parse(None, "state=running", ""))
    last_state = at(11, state="queued")
    record_cached_event(queued.log, queued.scope, last_state, tick(), is_deleted=True)
    assert running.blocked() == ["n/a"]
    running.arrive(at(11, state="running"))
    assert running.blocked() == []


def test_the_log_forgets_what_every_cache_has_passed(cache):
    slower = HandFedCache(cache.log)
    cache.saw(at(11))
    for each, left in ((cache, 1), (slower, 0)):
        each.freshness.confirm(tick())
        each.barrier.prune()
        assert len(cache.log.since(0, None)) == left


def test_the_log_forgets_the_namespaces_of_caches_that_have_stopped(cache):
    for number in range(3):
        cache.log.detach(HandFedCache(cache.log, Query(f"job-{number}")))
    assert list(cache.log._namespaces) == [None]


def test_an_interrupted_read_loses_no_expectation():
    for point in itertools.count():
        cache = HandFedCache()
        cache.saw(at(11, "a"))
        cache.saw_list(EVERYTHING, [at(11, "a"), at(12, "b")], 12)
        cache.saw(at(13, "c"))
        was_interrupted = is_interrupted(cache.barrier.update, point)
        assert sorted(cache.blocked()) == ["n/a", "n/b", "n/c"]
        if not was_interrupted:
            break
    assert point > 20
