"""However a document is damaged, the fake refuses it or takes it, and never breaks."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcache.testing import FakeApiServer
from kcache.testing.apiserver.resources import BUILT_IN
from tests.conformance.samples import definition, eviction, make, node, pod
from tests.conformance.test_custom_resources import SCHEMA
from tests.conformance.test_kinds import SAMPLES
from tests.conformance.wire import APPLY, MERGE, STRATEGIC, Wire

DOCUMENTS = [*SAMPLES, pod(), definition(schema=SCHEMA), make("v1", "Namespace", "a")]
JUNK = [None, 0, -1, 1.5, True, "", "é /", [], {}, [None], [{}], [1], {"a": None}, {"$patch": 1}]


def paths(value, path=()):
    if path:
        yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


def damage(document, path, junk):
    damaged = holder = copy.deepcopy(document)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = junk
    return damaged


def try_every_write(wire, document, damaged):
    resource = next(each for each in BUILT_IN.values() if each.kind == document["kind"])
    path = resource.path("default")
    replies = [wire.post(path, damaged), wire.post(path, document), wire.put(f"{path}/a", damaged)]
    for content_type in (MERGE, STRATEGIC, APPLY):
        replies.append(wire.patch(f"{path}/a", damaged, content_type, fieldManager="m"))
    replies += [wire.patch(f"{path}/a/status", damaged), wire.get(path), wire.delete(f"{path}/a")]
    return [reply.data for reply in replies if b"fake apiserver failed" in reply.data]


@settings(max_examples=60)
@given(st.data())
def test_damaged_objects(data):
    document = data.draw(st.sampled_from(DOCUMENTS))
    path = data.draw(st.sampled_from(list(paths(document))))
    damaged = damage(document, path, data.draw(st.sampled_from(JUNK)))
    with FakeApiServer() as server:
        server.simulate()
        server.objects.seed(node("n"))
        assert try_every_write(Wire(server.configuration, "default"), document, damaged) == []


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("pods/a/eviction", eviction(preconditions={"uid": "u"}, gracePeriodSeconds=1)),
        ("bindings", make("v1", "Binding", "a", target={"name": "n"})),
        ("serviceaccounts/a/token", {"spec": {"expirationSeconds": 600}}),
        (
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            {"spec": {"user": "bob", "resourceAttributes": {"verb": "get", "resource": "pods"}}},
        ),
    ],
)
def test_damaged_requests_to_subresources(fake_apiserver, wire, path, document):
    fake_apiserver.objects.seed(pod(), make("v1", "ServiceAccount", "a"))
    for where in paths(document):
        for junk in JUNK:
            reply = wire.post(path, damage(document, where, junk), dryRun="All")
            assert b"fake apiserver failed" not in reply.data
