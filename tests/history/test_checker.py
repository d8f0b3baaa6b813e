"""The checker's verdicts on small histories that are written out by hand."""

import pytest

from tests.history.checker import violations
from tests.history.records import Call, ChangeLog, Event, History, Key, Query, State, Watch

KEY, RED, BLUE = Key("east", "a"), Query("east", "color=red"), Query("east", "color=blue")
# Version n is committed at the time n. The object turns blue at 3, and is deleted at 4.
V1, V2, V3 = State(KEY, 1), State(KEY, 2, tags=("2",)), State(KEY, 3, color="blue", tags=("3",))
MODIFIED, LEFT = Event("MODIFIED", 2, V2), Event("DELETED", 3, V2._replace(version=3))


def get(shown, start, end=None):
    fits = lambda _, state: state == shown  # noqa: E731
    times = {"start": start, "end": end or start}
    return Call(verb="get", subject=KEY, outcome=str(shown), fits=fits, keys=[KEY], **times)


def listed(items, version, time, query=RED, **details):
    fits = lambda _, state: query.view(state) == next(iter(items), None)  # noqa: E731
    details |= {"items": items, "version": version}
    return Call(verb="list", subject=query, start=time, end=time, fits=fits, **details)


def watch(version, *events, end=5):
    arrivals = [5] * len(events)
    return Watch(query=RED, version=version, start=4.5, end=end, events=events, arrivals=arrivals)


def verdicts(*records, handled=None, changes=(V2, V3, None)):
    log = ChangeLog(1, [V1])
    for version, state in enumerate(changes, start=2):
        log.append(version, KEY, state, seen=version)
    history = History(log=log, max_staleness=10, start=0, handled=handled or {})
    for each in records:
        (history.watches if isinstance(each, Watch) else history.calls).append(each)
    return violations(history)


@pytest.mark.parametrize(
    "records",
    [
        [get(V1, 5), get(V2, 6), get(None, 7)],
        [get(V2, 5, 7), get(V1, 6, 8)],  # Concurrent calls have no order.
        [listed([], 4, 5), get(V3, 6)],  # A blue object is as absent from that list as none.
        [get(V3, 5), listed([V1], 1, 6, not_older_than=0)],
        [watch(1, MODIFIED, Event("BOOKMARK", 2), LEFT)],
        [watch(None, Event("ADDED", 1, V1), MODIFIED)],
    ],
)
def test_it_accepts(records):
    assert verdicts(*records) == []


@pytest.mark.parametrize(
    ("records", "title"),
    [
        ([get(V2, 5), get(V1, 6)], "east/a went backwards"),
        ([get(None, 5), listed([V2], 2, 6)], "east/a went backwards"),
        ([listed([], 3, 3.2), get(V2, 3.4)], "east/a went backwards"),
        ([watch(1, MODIFIED), get(V1, 6)], "east/a went backwards"),
        ([get(V1, 12.5)], "east/a is older than max_staleness allows"),
        ([get(V3, 2.5)], "east/a never had a state that explains"),
        ([listed([V1], 2, 5)], "A list is not the server's state at its version, v2"),
        ([listed([V1], 1, 5, not_older_than=2)], "A list is older than v2"),
        ([watch(1, LEFT)], "A watch differs from the server's stream"),
        ([watch(1, MODIFIED, MODIFIED)], "A watch differs from the server's stream"),
        ([watch(1, MODIFIED, end=60)], "A watch differs from the server's stream"),
        ([watch(1, Event("BOOKMARK", 2))], "A watch differs from the server's stream"),
        ([get(V2, 4), watch(None, Event("ADDED", 1, V1))], "A watch began with an old east/a"),
    ],
)
def test_it_rejects(records, title):
    assert [each.splitlines()[0] for each in verdicts(*records)] == [title]


def test_an_object_may_be_missing_from_two_lists_only_if_it_was_never_seen():
    in_neither = listed([], 3, 4), listed([], 2, 5, BLUE)
    assert verdicts(*in_neither, changes=[V2, V3]) == []
    assert "went backwards" in verdicts(get(V2, 2.5), *in_neither, changes=[V2, V3])[0]


def test_a_handler_s_events_must_add_up():
    added = Event("ADDED", 1, V1)
    assert verdicts(handled={RED: [added, LEFT]}) == []
    assert "do not add up" in verdicts(handled={RED: [added, MODIFIED]})[0]
    assert "impossible" in verdicts(handled={RED: [MODIFIED, LEFT]})[0]


def test_a_counterexample_has_both_calls_and_the_server_s_changes():
    first, second = get(V2, 2.5), get(V1, 2.75)
    assert verdicts(first, second)[0].splitlines()[:6] == [
        "east/a went backwards",
        f"  2.500-2.500  get east/a -> {V2}",
        f"  2.750-2.750  get east/a -> {V1}",
        "  on the server:",
        f"    by 0.000  {V1}",
        f"    by 2.000  {V2}",
    ]
