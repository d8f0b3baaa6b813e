"""What a filtered list's lack of an object means for the caches that it may have entered."""

import pytest

from kcache.consistency.expectations import Departed, Listed, present
from kcache.objects.queries import Query
from tests.consistency.support import HandFedCache, at, tick

RED, BLUE, DARK_RED = (
    Query.parse(None, each, "") for each in ("color=red", "color=blue", "color=red,dark")
)


def list_lacks_it(log, version):
    log.add_reply(Listed(namespace=None, query=RED, items=[], version=version, learned=tick()))


def departures(log):
    return [each for each in log.since(0, None)[0] if isinstance(each, Departed)]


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
