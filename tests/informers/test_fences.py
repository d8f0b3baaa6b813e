"""A fence that stands in for others holds up the reads that they did, and falls no sooner."""

import json

import pytest
from kcache.informers.claims import Unknown
from kcache.informers.fences import Fences, tick

from kcache.informers.store import Store
from kcache.objects.queries import Query
from tests.informers.test_store import PACKER

EVERYTHING = Query()


def at(version, name="a"):
    metadata = {"name": name, "namespace": "n", "uid": "u", "resourceVersion": str(version)}
    text = json.dumps({"metadata": metadata}).encode()
    return PACKER.pack(PACKER.header(text), text)


def arrive(fences, packed):
    fences.store.put(packed)
    fences.position = int(packed.version)
    fences.changed(packed.key)


def blocked(fences, *began):
    return [key for key, _ in fences.blocking(EVERYTHING, *began)]


@pytest.fixture
def fences():
    fences = Fences(EVERYTHING, PACKER.fields, Store({}))
    fences.listed(Store({}), 10, tick(), ())
    return fences


def test_a_list_lifts_only_what_was_known_when_it_began(fences):
    fences.add("n/a", Unknown())
    list_began = tick()
    fences.saw(at(13), asked=tick())
    fences.listed(Store({}), 11, list_began, ())
    assert blocked(fences) == ["n/a"]
    arrive(fences, at(13))
    assert blocked(fences) == []


def test_a_late_reply_dates_only_what_was_known_when_it_was_asked_for(fences):
    arrive(fences, at(11))
    fences.add("n/a", Unknown())
    asked = tick()
    fences.saw_absent("n/a", asked=tick())
    fences.saw_list(EVERYTHING, [at(11)], 11, asked)
    assert blocked(fences) == ["n/a"]


def test_a_late_reply_replaces_only_what_was_known_when_it_was_asked_for(fences):
    arrive(fences, at(11))
    fences.add("n/a", Unknown())
    asked = tick()
    fences.saw_absent("n/a", asked=tick())
    fences.saw(at(11), asked)
    assert blocked(fences) == ["n/a"]


def test_a_read_waits_for_the_answer_to_a_doubt(fences):
    fences.add("n/a", Unknown())
    began = tick()
    fences.saw(at(13), asked=tick())
    assert blocked(fences, began) == ["n/a"]


def test_a_read_waits_for_a_write_that_was_merged_with_later_ones(fences):
    for version in range(11, 31):
        fences.saw(at(version))
    began = tick()
    fences.saw(at(31))
    arrive(fences, at(29))
    assert blocked(fences, began) == ["n/a"]


@pytest.mark.parametrize("later", [1, 40], ids=["repeated", "merged"])
def test_a_read_is_not_shown_what_an_earlier_list_lacked(fences, later):
    fences.saw_list(EVERYTHING, [], 20)
    began = tick()
    for n in range(later):
        fences.saw_list(Query.parse(None, f"k{n}" if n else "", ""), [], 21)
    arrive(fences, at(12))
    assert blocked(fences, began) == ["n/a"]


def test_a_read_waits_for_the_relist_that_replaces_too_many_fences(fences, monkeypatch):
    monkeypatch.setattr("kcache.informers.fences.MOST_KEYS", 2)
    fences.saw(at(11))
    began = tick()
    for version, name in enumerate("bc", start=12):
        fences.saw(at(version, name))
    fences.doubt_namespace(None)
    assert fences.blanket("n", began)
    fences.listed(Store({}), 13, tick(), ())
    assert not fences
