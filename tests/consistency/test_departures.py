"""What a filtered list's lack of an object means for the caches that it may have entered."""

import pytest

from kcache.consistency import departures as module
from kcache.consistency.expectations import Departed, Listed, present
from kcache.objects.packing import header_reader
from kcache.objects.queries import Query
from tests.consistency.support import HandFedCache, at, tick

RED, BLUE, DARK_RED = (
    Query.parse(None, each, "") for each in ("color=red", "color=blue", "color=red,dark")
)


def list_lacks_it(log, version):
    log.add_reply(Listed(namespace=None, query=RED, items=[], version=version, learned=tick()))


def departures(log):
    return [each for each in log.since(0, None) if isinstance(each, Departed)]


@pytest.fixture
def blue():
    """A cache at version 10, in a program that has seen a red object at 11."""
    cache = HandFedCache(scope=BLUE)
    cache.log.add_reply(present(at(11, color="red"), tick()))
    return cache


def test_only_a_cache_that_it_may_have_entered_waits_for_it(blue):
    dark_red = HandFedCache(blue.log, DARK_RED)
    list_lacks_it(blue.log, 20)
    assert (blue.blocked(), dark_red.blocked()) == (["n/a"], [])
    blue.arrive(at(12, color="blue"))
    assert blue.blocked() == []


def test_a_list_from_before_it_was_seen_says_nothing(blue):
    list_lacks_it(blue.log, 10)
    assert departures(blue.log) == []


def test_each_departure_is_recorded_once(blue):
    HandFedCache(blue.log, RED).arrive(at(11, color="red"))
    for version in 20, 21:
        list_lacks_it(blue.log, version)
    blue.log.add_reply(present(at(22, color="red"), tick()))
    list_lacks_it(blue.log, 23)
    assert [(each.last_seen, each.version) for each in departures(blue.log)] == [(11, 20), (22, 23)]


def test_it_forgets_the_object_that_was_shown_longest_ago(blue, monkeypatch):
    monkeypatch.setattr(module, "MOST_REMEMBERED", 2)
    for version, name in (12, "b"), (13, "a"), (14, "c"):
        blue.log.add_reply(present(at(version, name, color="red"), tick()))
    list_lacks_it(blue.log, 20)
    assert [each.key for each in departures(blue.log)] == ["n/a", "n/c"]


def test_an_object_shown_without_the_selected_field_may_have_matched(blue):
    metadata_of = header_reader("", "pods", metadata_only=True)
    blue.log.add_reply(present(metadata_of(at(12, "b").json()), tick()))
    on_node = Query.parse(None, "", "spec.nodeName=node")
    blue.log.add_reply(Listed(namespace=None, query=on_node, items=[], version=20, learned=tick()))
    assert [each.key for each in departures(blue.log)] == ["n/b"]


class TestCost:
    """Among 200 red objects that are cached, and 200 that were shown live."""

    @pytest.fixture
    def looked_at(self, blue, monkeypatch):
        cached = [at(5, f"cached{n:03}", color="red", job=f"c{n}") for n in range(200)]
        HandFedCache(blue.log).relist(10, tick(), *cached)
        for n in range(200):
            blue.log.add_reply(present(at(5, f"shown{n:03}", color="red", job=f"s{n}"), tick()))
        names, matches = [], Query.matches
        monkeypatch.setattr(Query, "matches", lambda q, h: names.append(h.name) or matches(q, h))
        return names

    def add_list(self, log, labels, items=(), **page):
        query = Query.parse("n", labels, "")
        log.add_reply(
            Listed(namespace="n", query=query, items=items, version=20, learned=tick(), **page)
        )

    def test_a_list_looks_only_at_what_matches_it(self, blue, looked_at):
        self.add_list(blue.log, "job in (c7,s8)")
        assert sorted(looked_at) == ["cached007", "shown008"]
        assert {each.key for each in departures(blue.log)} == {"n/cached007", "n/shown008"}

    def test_a_page_looks_only_at_its_own_keys(self, blue, looked_at):
        page = {"is_first_page": False, "is_last_page": False, "after": "n/cached007"}
        self.add_list(blue.log, "color=red", [at(5, "cached009", color="red")], **page)
        assert looked_at == ["cached008", "cached009"]
        assert [each.key for each in departures(blue.log)] == ["n/cached008"]

    def test_a_list_does_not_look_at_what_has_left_it_before(self, blue, looked_at):
        for _ in range(3):
            self.add_list(blue.log, "job=s8")
        assert looked_at == ["shown008"]

    def test_a_list_does_not_look_at_caches_of_other_namespaces(self, blue, looked_at, monkeypatch):
        HandFedCache(blue.log, RED._replace(namespace="other"))
        asked = []
        monkeypatch.setattr(Query, "can_lose_to", lambda _, scope: asked.append(scope.namespace))
        self.add_list(blue.log, "job=s8")
        assert asked == [None, None]
