"""The checker finds each of these bugs. Each replaces one function, and is given the original."""

import pytest

from kcache.consistency import Freshness, ObservationLog, ReadBarrier, Verdict
from kcache.consistency.expectations import Absent, Deleted, Listed, Transition
from kcache.consistency.replies import ReadRecorder
from kcache.consistency.writes import WriteRecorder
from kcache.engine.watches import ServedWatch
from kcache.informers import router, writer
from kcache.informers.change_log import ChangeLog
from kcache.informers.snapshots import Snapshots
from kcache.util import clock
from tests.history.faults import ever_slower_watches, expired_watches, held_watches, slow_watches
from tests.history.operations import Session
from tests.history.programs import Program, Setup
from tests.history.run import run

# Timing decides whether one run meets a bug. Most are found in the first.
MOST_RUNS = 20
BACKWARDS, WRONG_STREAM = "went backwards", "differs from the server's stream"
LAG, RELISTS = [slow_watches, held_watches] * 2, [expired_watches] * 2
BUGS = []


def plant(owner, name, verdict, *actions, faults=LAG, **setup):
    def register(bug):
        details = owner, name, bug, verdict, actions, faults, Setup(**setup)
        BUGS.append(pytest.param(*details, id=bug.__name__))

    return register


@plant(Freshness, "reached", "max_staleness", faults=[ever_slower_watches], max_staleness=1.5)
def any_event_proves_freshness(original, freshness, position):
    """As in 0.1.0."""
    freshness.confirm(clock.now())


@plant(Transition, "check", "bind to", Session.bind)
def a_binding_forgets_that_names_are_reused(original, expectation, cache):
    """As in 0.1.0: an earlier pod of the name, which had a node, is taken for the bound one."""
    held = cache.get(expectation.key)
    return Verdict.MET if held and held.field("spec.nodeName") else original(expectation, cache)


@plant(Deleted, "check", BACKWARDS, Session.delete_now)
def another_uid_is_taken_for_a_later_object(original, expectation, cache):
    held = cache.get(expectation.key)
    return Verdict.MET if held and held.uid != expectation.uid else original(expectation, cache)


@plant(WriteRecorder, "finish", "no reply", Session.relabel)
def a_write_without_a_reply_is_forgotten(original, recorder, response, now):
    return [] if response is None else original(recorder, response, now)


@plant(WriteRecorder, "finish", "-> 409", Session.replace)
def a_conflict_teaches_nothing(original, recorder, response, now):
    is_conflict = response is not None and response.status == 409
    return [] if is_conflict else original(recorder, response, now)


@plant(ReadRecorder, "got", "live get", Session.live_status)
def a_live_get_is_not_recorded(original, *arguments):
    pass


@plant(Listed, "about", "live list", Session.live_list)
def a_list_says_nothing_of_what_it_lacks(original, listed, key):
    return None if isinstance(said := original(listed, key), Absent) else said


@plant(ObservationLog, "is_shared", BACKWARDS, caches="overlapping")
def each_cache_ignores_what_the_others_have_shown(original, log, namespace):
    return False


@plant(ReadBarrier, "changed", BACKWARDS, Session.delete_now, Session.live_get)
def a_late_event_brings_back_what_was_seen_gone(original, barrier, key):
    pass


@plant(Snapshots, "note_change", "not the server's state")
def later_pages_show_later_changes(original, snapshots, key, old):
    pass


@plant(router, "as_seen_through", WRONG_STREAM)
def leaving_a_selector_sends_no_event(original, query, change):
    seen = original(query, change)
    return None if seen and seen.left_at else seen


@plant(ChangeLog, "since", WRONG_STREAM)
def a_resumed_watch_misses_its_first_change(original, log, version, query):
    return original(log, version, query)[1:]


@plant(ChangeLog, "detach_all", WRONG_STREAM, faults=RELISTS)
def a_served_watch_goes_on_across_a_relist(original, log):
    pass


@plant(ServedWatch, "detach", WRONG_STREAM, faults=RELISTS)
def a_watch_is_handed_to_the_server_at_too_old_a_version(original, watch, version):
    original(watch, version - 10)


@plant(writer, "difference", "handler", Session.delete_now, faults=RELISTS)
def a_relist_reports_no_deletions(original, old, new, **options):
    return (each for each in original(old, new, **options) if each and each.type != "DELETED")


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name", "bug", "verdict", "actions", "faults", "setup"), BUGS)
async def test_it_finds(fake, monkeypatch, owner, name, bug, verdict, actions, faults, setup):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *values, **options: bug(original, *values, **options))
    for seed in range(MOST_RUNS):
        async with Program(fake, setup) as program:
            result = await run(program, seed, faults, actions=actions)
        if found := [each for each in result.violations if verdict in each]:
            print(f"Run {seed + 1} found it {len(found)} times:\n{min(found, key=len)}")
            return
    pytest.fail(f"{MOST_RUNS} runs did not find it")
