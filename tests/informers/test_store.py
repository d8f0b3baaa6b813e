"""The parts of an informer that do no I/O, against plain models of what they should do."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kcache.informers.intake import changes

import kcache
from kcache.informers import backlog
from kcache.informers.backlog import Backlog, Change
from kcache.informers.router import Router
from kcache.informers.store import Store
from kcache.objects.compression import Compressor
from kcache.objects.packing import Packer
from kcache.objects.queries import Query
from kcache.objects.resources import Resource
from kcache.transport import streams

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
    store = Store({"mine": lambda pod: tuple(set(pod.labels.values()))})
    for step in steps:
        apply(store, *step)
    everything = [store.objects[key] for key in sorted(store.objects)]
    assert store.select(query) == [pod for pod in everything if query.matches(pod)]
    assert store.by_index("mine", "1") == [pod for pod in everything if "1" in pod.labels.values()]
    on_node = [pod for pod in everything if pod.field("spec.nodeName") == "n1"]
    assert (
        store.by_index("spec.nodeName", "n1") == store.by_index("owner", "owner-of-n1") == on_node
    )
    assert store.by_index("label", "x=1") == store.select(Query.parse(None, "x=1", None))
    for pod in everything:
        store.pop(pod.key)
    mine = store._user_indexes["mine"]
    assert not (store._labels or store._nodes or store._owners or store._namespaces)
    assert not (mine.keys or mine.values)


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
    store = Store({})
    for n in range(200):
        store.put(
            packed(f"p{n}", f"n{n}", {"x": f"{n}", "all": "same", f"only{n}": ""}, f"node{n}")
        )
    looked_at = []
    monkeypatch.setattr(Query, "matches", lambda _, pod: looked_at.append(pod.name) or True)
    store.select(Query.parse(*arguments))
    assert looked_at == ["p7"]


@given(STEPS, QUERIES, st.integers(0, 3), st.integers(1, 9))
def test_a_filtered_and_coalesced_stream_replays_to_the_store(steps, query, limit, pace):
    store, router, waiting, view = Store({}), Router(), Backlog(), {}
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
    assert not (router.queries or router._by_term or router._unanchored)


def test_a_change_is_checked_against_its_own_waiters_only(monkeypatch):
    router = Router()
    for n in range(1000):
        router.add(n, Query("n").named(f"p{n}"))
    asked = []
    monkeypatch.setattr(Query, "matches", lambda query, _: asked.append(query) or True)
    assert [who for who, _ in router.route(Change("ADDED", packed("p7")))] == [7]
    assert len(asked) == 1


@given(st.lists(st.text(st.characters(exclude_characters="\n", codec="utf-8"))), st.integers(1, 9))
def test_lines_survive_any_chunking(lines, size):
    text, splitter = (
        "".join(f"{line}\n" for line in lines).encode() + b"cut",
        streams.LineSplitter(""),
    )
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert [line.decode() for chunk in chunks for line in splitter.feed(chunk)] == lines
    assert splitter.pending == 3


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(streams, "MAX_EVENT_BYTES", 10)
    splitter = streams.LineSplitter("pods")
    assert splitter.feed(b"0123456789\n01234") == [b"0123456789"]
    with pytest.raises(kcache.EventTooLargeError, match="pods is larger than the limit of 10 "):
        splitter.feed(b"567890")
