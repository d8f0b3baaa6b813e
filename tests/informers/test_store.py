"""The parts of an informer that do no I/O, against plain models of what they should do."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kcache.informers import backlog
from kcache.informers.backlog import Backlog
from kcache.informers.changes import Change, changes
from kcache.informers.router import Router
from kcache.informers.store import Store
from kcache.objects.compression import Compressor
from kcache.objects.key_ranges import KeyRange
from kcache.objects.packing import Packer
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.objects.terms import Attribute

PACKER = Packer(
    Resource(group="", version="v1", plural="pods", kind="Pod", namespaced=True, verbs=frozenset()),
    Compressor(),
)


def packed(name, namespace="n", labels=None, node="", uid="u"):
    metadata = {"name": name, "namespace": namespace, "labels": labels, "uid": uid}
    metadata["ownerReferences"] = [{"uid": f"owner-of-{node}"}]
    text = json.dumps({"metadata": metadata, "spec": {"nodeName": node}}).encode()
    return PACKER.pack(PACKER.header(text), text)


PODS = st.builds(
    packed,
    st.sampled_from("abc"),
    st.sampled_from(["n", "n-m"]),
    st.dictionaries(st.sampled_from("xy"), st.sampled_from(["1", "2", ""])),
    st.sampled_from(["", "n1", "n2"]),
    st.sampled_from("uv"),
)
STEPS = st.lists(st.tuples(st.booleans() | st.just(True), PODS), max_size=25)
QUERIES = st.builds(
    Query.parse,
    st.sampled_from([None, "n", "other"]),
    st.sampled_from(["", "x", "!x", "x=1", "x in (1,2),y!=1", "y>1", "x=", "z=1"]),
    st.sampled_from(
        [
            "",
            "spec.nodeName=n1",
            "spec.host=",
            "metadata.name=a",
            "spec.nodeName!=n1",
            "metadata.namespace=n-m,metadata.name=b",
        ]
    ),
)


def apply(store, keep, pod):
    if keep:
        return changes(store.put(pod), pod)
    old = store.pop(pod.key)
    return [Change("DELETED", old, old)] if old else []


def replay(view, change):
    assert (change.packed.key in view) == (change.type != "ADDED")
    if change.type == "MODIFIED":
        assert change.old is view[change.packed.key]
        assert change.old.uid == change.packed.uid
    view[change.packed.key] = change.packed
    if change.type == "DELETED":
        del view[change.packed.key]


@given(STEPS, QUERIES)
def test_indexes_give_what_a_scan_gives_and_empty_out(steps, query):
    store, node, owner = Store(), Attribute("field", "spec.nodeName"), Attribute("owner")
    store.set_user_indexes({"mine": lambda pod: tuple(set(pod.labels.values()))})
    for number, step in enumerate(steps):
        if number == len(steps) // 2:  # Indexes are built now, and kept current from here on.
            store.select(query), store.by_attribute(node, ""), store.by_attribute(owner, "")
        apply(store, *step)
    everything = [store.objects[key] for key in sorted(store.objects)]
    assert store.select(query) == [pod for pod in everything if query.matches(pod)]
    assert store.by_user_index("mine", "1") == [
        pod for pod in everything if "1" in pod.labels.values()
    ]
    on_node = [pod for pod in everything if pod.field("spec.nodeName") == "n1"]
    assert store.by_attribute(node, "n1") == store.by_attribute(owner, "owner-of-n1") == on_node
    labelled = [pod for pod in everything if pod.labels.get("x") == "1"]
    assert store.by_attribute(Attribute("label", "x"), "1") == labelled
    assert store.select(query, 2) == store.select(query)[:2]
    for pod in everything:
        store.pop(pod.key)
    mine = store._user_indexes["mine"]
    assert not (store.size or store._order or any(store._indexes.values()) or mine or mine._values)


KEYS = st.sampled_from(["", "n-m/b", "n/a", "n/b", "n/b\0", "n/c", "z"])


@given(STEPS, QUERIES, KEYS, KEYS)
def test_a_range_of_keys_gives_that_part_of_the_result(steps, query, first, last):
    store = Store()
    for step in steps:
        apply(store, *step)
    part = [pod for pod in store.select(query) if first <= pod.key <= last]
    assert store.select(query, keys=KeyRange(first, last)) == part


@pytest.mark.parametrize(
    "arguments",
    [
        ("n7", "", ""),
        (None, "x=7", ""),
        (None, "only7", ""),
        (None, "", "spec.nodeName=node7"),
        (None, "all=same", "metadata.name=p7"),
    ],
)
def test_a_query_looks_only_at_its_result(arguments, monkeypatch):
    store = Store()
    for n in range(200):
        store.put(
            packed(f"p{n}", f"n{n}", {"x": f"{n}", "all": "same", f"only{n}": ""}, f"node{n}")
        )
    looked_at = []
    monkeypatch.setattr(Query, "matches", lambda _, pod: looked_at.append(pod.name) or True)
    assert [pod.name for pod in store.select(Query.parse(*arguments))] == ["p7"]
    assert looked_at in ([], ["p7"])


@given(STEPS, QUERIES, st.integers(0, 3), st.integers(1, 9))
def test_a_filtered_and_coalesced_stream_replays_to_the_store(steps, query, limit, pace):
    store, router, waiting, view = Store(), Router(), Backlog(), {}
    router.add("subscriber", query)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backlog, "COALESCE_ABOVE", limit)
        for number, step in enumerate(steps):
            for change in apply(store, *step):
                for _, as_seen in router.route(change):
                    waiting.push(as_seen)
            assert len(waiting) <= limit + 2 * 6
            if number % pace == 0 and waiting:
                replay(view, waiting.pop())
    while waiting:
        replay(view, waiting.pop())
    assert view == {pod.key: pod for pod in store.select(query)}
    router.remove("subscriber")
    assert not (router.queries or router._filed or router._unfiled or router._places)


def test_a_change_is_checked_against_its_own_waiters_only(monkeypatch):
    router = Router()
    for n in range(1000):
        router.add(n, Query("n").named(f"p{n}"))
    asked = []
    monkeypatch.setattr(Query, "matches", lambda query, _: asked.append(query) or True)
    assert [who for who, _ in router.route(Change("ADDED", packed("p7")))] == [7]
    assert len(asked) <= 2


def test_waiters_that_share_a_field_are_told_apart_by_another(monkeypatch):
    router = Router()
    for n in range(1000):
        router.add(n, Query.parse("n", "app=web", f"spec.nodeName=node{n}"))
    asked = []
    monkeypatch.setattr(Query, "matches", lambda query, _: asked.append(query) or True)
    list(router.route(Change("ADDED", packed("p", labels={"app": "web"}, node="node7"))))
    assert len(asked) <= 3


@pytest.mark.parametrize("selector", ["", "all=same"])
def test_a_first_page_looks_at_little_more_than_itself(selector):
    store = Store()
    for n in range(500):
        store.put(packed(f"p{n:03}", labels={"all": "same"}))
    store.select(query := Query.parse("n", selector, ""), 1)  # Builds the index.
    store.objects = looked_at = Counting(store.objects)
    assert [each.name for each in store.select(query, 2)] == ["p000", "p001"]
    assert looked_at.lookups == 2


class Counting(dict):
    lookups = 0

    def __getitem__(self, key):
        self.lookups += 1
        return super().__getitem__(key)


@given(st.lists(STEPS, max_size=4), QUERIES)
def test_a_snapshot_keeps_giving_what_the_store_gave(rounds, query):
    store, taken = Store(), []
    for steps in rounds:
        taken.append((store.snapshot(), store.select(query)))
        for step in steps:
            apply(store, *step)
    assert [store.select_at(snapshot, query) for snapshot, _ in taken] == [
        then for _, then in taken
    ]


def test_a_snapshot_expires_before_it_holds_too_much(monkeypatch):
    monkeypatch.setattr("kcache.informers.snapshots.MOST_CHANGES", 3)
    store = Store()
    snapshot = store.snapshot()
    for name in "abc":
        store.put(packed(name))
    assert store.select_at(snapshot, Query()) == []
    store.put(packed("d"))
    assert store.select_at(snapshot, Query()) is None
