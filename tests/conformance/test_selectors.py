"""The fake evaluates selectors with kcache's own code, so only a real server can judge both."""

import random

import pytest

from kcache.objects.fields import selectable_fields
from kcache.testing.apiserver.resources import BUILT_IN
from tests.conformance.samples import config_map, make, pod

LABELS = [
    {},
    {"a": ""},
    {"a": "1"},
    {"a": "10", "b": "in"},
    {"a": "x", "x.io/b": "01"},
    {"in": "x"},
]
KEYS = ["a", "a", "b", "in", "x.io/b", "!a", "! b", "A", "-a", "x/y/z", ""]
OPERATORS = ["=", "==", "!=", " = ", ">", "<", " in ", " notin ", "in", "", ">=", "=!", " IN "]
VALUES = ["", "1", "2", "x", "in", "01", "-1", "1.5", "a b", "(x)", "(1,x)", "( 1 , )", "()", "(,)"]
VALUES += ["(x", "(,,)", "(x,,1)", "(1 x)", "9" * 20, "x" * 64]


def verdict(api, path, **query):
    reply = api.get(path, **query)
    return reply.names if reply.status == 200 else reply.status


def disagreements(both, path, parameter, selectors):
    verdicts = {
        text: [verdict(api, path, **{parameter: text}) for api in both] for text in selectors
    }
    assert sum(real != 400 for _, real in verdicts.values()) > len(verdicts) / 10
    return {text: (fake, real) for text, (fake, real) in verdicts.items() if fake != real}


def random_selectors(count, *parts):
    choose = random.Random(1).choice
    for _ in range(count):
        terms = ("".join(map(choose, parts)) for _ in range(choose([1, 1, 2])))
        yield choose([",", ",", " , ", ",,"]).join(terms)


def test_label_selectors(both):
    for api in both:
        for number, labels in enumerate(LABELS):
            assert api.post("configmaps", config_map(f"c{number}", labels=labels)).ok
    selectors = random_selectors(300, KEYS, OPERATORS, VALUES)
    assert disagreements(both, "configmaps", "labelSelector", selectors) == {}


def test_field_selectors(both):
    for api in both:
        assert api.post("pods", pod("a")).ok
        assert api.post("pods", pod("b", nodeName="n", hostNetwork=True, restartPolicy="Never")).ok
        assert api.patch("pods/b/status", {"status": {"phase": "Running", "podIP": "10.0.0.1"}}).ok
    keys = [*selectable_fields("", "pods"), "spec.hostname", " spec.nodeName", "metadata.uid", ""]
    values = ["", "a", "n", " n", "true", "false", "Never", "Running", "10.0.0.1", r"a\,b", "\\"]
    selectors = random_selectors(200, keys, ["=", "==", "!=", "=", "", "=!"], values)
    assert disagreements(both, "pods", "fieldSelector", selectors) == {}


def test_events_by_their_fields(both):
    for api in both:
        about = {"kind": "Pod", "name": "p", "namespace": api.namespace}
        for name, source in (("a", {"source": {"component": "x"}}), ("b", {})):
            event = make(
                "v1", "Event", name, involvedObject=about, reportingComponent="y", **source
            )
            assert api.post("events", event).ok
    selectors = random_selectors(100, [*selectable_fields("", "events")], ["=", "!="], "xyp")
    assert disagreements(both, "events", "fieldSelector", selectors) == {}


LISTED = {name: each for name, each in BUILT_IN.items() if "watch" in each.verbs}
# Every field that any resource has, and some that a real server may have beyond those.
FIELDS = {key for r in LISTED.values() for key in selectable_fields(r.group, r.plural)}
FIELDS |= {"spec.driver", "spec.pool.name", "status.replicas", "spec.volumeName"}


@pytest.mark.parametrize("resource", LISTED.values(), ids=LISTED)
def test_each_resource_is_selectable_by_the_same_fields(both, resource):
    fake, real = (
        {key for key in FIELDS if api.get(resource.path(), fieldSelector=f"{key}=x").status == 200}
        for api in both
    )
    assert fake == real
