import concurrent.futures
import copy
import json
import pickle
import subprocess
import sys

import pytest

from tests import population
from tests.clients.models.libraries import pack

# Some stock setters check that a string is base64.
SAMPLES = {"str": "YQ==", "bytes": "YQ==", "int": 3, "float": 2, "bool": True}
SAMPLES["datetime"] = "2026-01-02T03:04:05.6Z"


def sample(models, type_name, inside=()):
    """JSON with every field of a type filled in."""
    if type_name.lower().startswith("list["):
        item = sample(models, type_name[5:-1], inside)
        return [] if item is None else [item]
    if type_name.lower().startswith("dict"):
        value = sample(models, type_name[10:-1], inside)
        return {} if value is None else {"key": value}
    if type_name.startswith("IoK8s"):  # Version 36 names a few models that it does not have.
        return None
    model = getattr(models, type_name, None)
    if not hasattr(model, "openapi_types"):
        return SAMPLES.get(type_name, {"any": [1, None]})
    if type_name in inside:
        return None
    document = {}
    for name, kind in model.openapi_types.items():
        accepted = str(getattr(model, "model_fields", {}).get(name))
        narrower = kind.endswith(("object", "object]")) and "Any" not in accepted
        value = sample(models, kind, (*inside, type_name))
        if narrower and accepted != "None":  # Such as a port, which is a number or a name.
            value = 3
        elif "Dict[str, Union[Dict" in accepted or "dict[str, dict" in accepted.lower():
            value = {"key": {"any": 1}}
        document[model.attribute_map[name]] = value
    return document


@pytest.fixture
def document():
    body, status = population.pod(0, 1, 1)
    body["metadata"]["ownerReferences"][0]["uid"] = "1"
    return body | {"status": status}


@pytest.fixture
def expected(library, document):
    return library.stock(document)


@pytest.fixture
def pydantic(library):
    if not library.is_pydantic:
        pytest.skip("these models are not pydantic's")
    return pytest.importorskip("pydantic")


@pytest.mark.slow
def test_every_model_decodes_as_the_stock_client_does(library):
    models = library.client.models
    kinds = [name for name in dir(models) if hasattr(getattr(models, name), "openapi_types")]
    assert len(kinds) > 500
    for name in kinds:
        document = sample(models, name)
        wanted, lazy = library.stock(document, name), library.decoded(document, name)
        assert isinstance(lazy, getattr(models, name))
        assert library.body(lazy) == library.body(wanted)
        assert_same_throughout(library.complete(document, name) or wanted, wanted)


def assert_same_throughout(found, wanted):
    """In type, in the order and values of `vars`, and in all that pydantic keeps beside them."""
    assert type(found) is type(wanted)
    if hasattr(wanted, "openapi_types"):
        assert list(vars(found)) == list(vars(wanted))
        assert getattr(found, "model_fields_set", None) == getattr(wanted, "model_fields_set", None)
        for name in vars(wanted).keys() - {"local_vars_configuration"}:
            assert_same_throughout(vars(found)[name], vars(wanted)[name])
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same_throughout(*pair)
    else:
        assert repr(found) == repr(wanted) or found == wanted


def test_a_complete_model_is_the_stock_one(library, document, expected):
    assert_same_throughout(library.complete(document), expected)


@pytest.mark.parametrize(
    "spec",
    [{}, {"containers": [None]}, {"containers": [], "priority": "3"}, {"containers": "a"}],
    ids=["required", "null item", "wrong type", "no list"],
)
def test_what_is_unusual_gets_the_stock_clients_treatment(library, spec):
    def outcome(decode):
        try:
            return decode({"spec": spec}) or library.stock({"spec": spec})
        except (ValueError, TypeError) as error:
            return type(error), str(error)

    assert outcome(library.complete) == outcome(library.stock)


def test_a_complete_model_may_contain_its_own_kind(library):
    inner = {"type": "array", "items": {"type": "string"}, "maxItems": 3, "minimum": 1.5}
    schema = {"properties": {"a": {"properties": {"b": inner}}}, "not": {"enum": [1, "x"]}}
    kind = "V1JSONSchemaProps"
    assert_same_throughout(library.complete(schema, kind), library.stock(schema, kind))


def test_equal_both_ways_and_as_dicts_and_text(library, document, expected):
    client = library.client
    assert library.stored(document) == expected
    assert expected == library.stored(document)
    assert library.stored(document).to_dict() == expected.to_dict()
    assert repr(library.stored(document)) == repr(expected)
    lazy = library.stored(document)
    assert client.V1PodList(items=[lazy]).to_dict() == client.V1PodList(items=[expected]).to_dict()
    assert repr(type(lazy)) == repr(lazy.__class__)
    assert lazy.__class__ is client.V1Pod
    assert type(type(lazy)(kind="Pod")) is client.V1Pod
    if expected.to_dict.__code__.co_argcount > 1:
        assert lazy.to_dict(serialize=True) == expected.to_dict(serialize=True)


def test_vars_shows_the_stock_attributes(library, document, expected):
    lazy = library.stored(document)
    assert lazy.status.phase == "Running"
    shown, wanted = dict(vars(lazy)), dict(vars(expected))
    assert shown.keys() == wanted.keys()
    for state in (shown, wanted):
        state.pop("local_vars_configuration", None)
    assert shown == wanted


@pytest.mark.parametrize(
    "dump",
    [
        lambda pod, pydantic: pod.model_dump(),
        lambda pod, pydantic: pod.model_dump(exclude_unset=True, by_alias=True),
        lambda pod, pydantic: pod.model_dump_json(),
        lambda pod, pydantic: pod.to_json(),
        lambda pod, pydantic: pod.model_fields_set,
        lambda pod, pydantic: pod.model_extra,
        lambda pod, pydantic: dict(pod),
        lambda pod, pydantic: str(pod),
        lambda pod, pydantic: pod.model_copy(update={"kind": "Other"}).to_json(),
        lambda pod, pydantic: pod.model_copy(update={"kind": "Other"}, deep=True).to_json(),
        lambda pod, pydantic: pod.__class__(metadata=pod.metadata).model_dump_json(),
        lambda pod, pydantic: pydantic.TypeAdapter(list[pod.__class__]).dump_json([pod]),
        lambda pod, pydantic: pydantic.TypeAdapter(object).dump_json({"pod": pod}),
    ],
)
def test_pydantic_sees_a_stock_model(library, pydantic, document, expected, dump):
    assert dump(library.stored(document), pydantic) == dump(expected, pydantic)


def test_pydantic_validates_edits(library, pydantic, document):
    with pytest.raises(pydantic.ValidationError):
        library.stored(document).metadata.name = 3


def test_base64_stays_text(library):
    secret = {"metadata": {"name": "a"}, "data": {"key": "YQ=="}}
    assert library.decoded(secret, "V1Secret").data == {"key": "YQ=="}
    assert library.body(library.decoded(secret, "V1Secret")) == secret


def test_a_list_has_its_continue_token(library):
    page = library.decoded({"metadata": {"continue": "more"}, "items": []}, "V1PodList")
    assert page.metadata._continue == "more"


def test_the_most_read_fields_need_no_decompression(library, document, expected):
    packed = pack(document)
    packed.data = b"not zstd"
    lazy = library.unpacked(packed)

    def read(pod):
        return pod.metadata.name, pod.metadata.labels, pod.spec.node_name, pod.status.phase

    assert read(lazy) == read(expected)
    lazy.metadata.labels.clear()
    assert packed.labels == expected.metadata.labels


@pytest.mark.parametrize(
    "change",
    [
        {"status": None},
        {"status": {}},
        {"status": {"phase": "", "podIP": None}},
        {"status": {"phase": 3, "podIP": "a"}},
        {"status": {"startTime": "2026-01-02T03:04:05+02:00"}},
        {"spec": {"containers": [], "hostNetwork": True, "nodeName": "a"}},
        {"metadata": {"name": "a", "labels": {}}},
        {"metadata": {"name": "a", "labels": {"empty": ""}}},
    ],
)
def test_fields_that_the_store_holds_are_as_the_stock_ones(library, document, change):
    if library.is_pydantic and change.get("status") == {"phase": 3, "podIP": "a"}:
        pytest.skip("the stock model rejects this")
    document |= change
    assert library.stored(document).to_dict() == library.stock(document).to_dict()


def test_edits_are_private_and_are_sent(library, document):
    packed = pack(document)
    edited = library.unpacked(packed)
    edited.metadata.labels["new"] = "label"
    edited.spec.containers[0].image = "other"
    edited.spec.tolerations = [library.client.V1Toleration(key="k")]
    edited.status = None
    body = library.body(edited)
    assert body["metadata"]["labels"]["new"] == "label"
    assert body["spec"]["containers"][0]["image"] == "other"
    assert body["spec"]["tolerations"] == [{"key": "k"}]
    assert "status" not in body
    assert edited.to_dict()["spec"]["tolerations"][0]["key"] == "k"
    assert packed.document() == document
    with pytest.raises(ValueError, match=r"must not be `None`|valid list"):
        edited.spec.containers = None


def test_copies_behave_as_the_stock_ones(library, document, expected):
    lazy = library.stored(document)
    lazy.metadata.name = "edited"
    deep, shallow = copy.deepcopy(lazy), copy.copy(lazy)
    lazy.spec.node_name = "elsewhere"
    lazy.metadata.name = "again"
    assert (deep.metadata.name, deep.spec) == ("edited", expected.spec)
    assert shallow.spec is lazy.spec


def test_a_pickle_holds_no_credentials_and_loads_without_kcache(library, document, monkeypatch):
    default = library.client.Configuration(api_key={"BearerToken": "Bearer hush"})
    monkeypatch.setattr(library.client.Configuration, "_default", default)
    lazy = library.stored(document)
    lazy.metadata.name = "edited"
    pickled = pickle.dumps(lazy)
    assert b"hush" not in pickled
    assert b"kcache" not in pickled
    script = (
        "import copy, pickle, sys; pod = copy.deepcopy(pickle.load(sys.stdin.buffer));"
        "pod.spec.containers[0].name = 'set'; print(pod.metadata.name, pod.status.phase)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert printed.split() == [b"edited", b"Running"]


def test_what_stock_models_reject_is_returned(library, document):
    document["spec"]["containers"] = None
    document["status"] |= {"phase": "Levitating", "conditions": [{"type": None}, None], "new": 1}
    document["status"]["startTime"] = "yesterday"
    document["metadata"] |= {"labels": None, "ownerReferences": None}
    lazy = library.stored(document)
    assert lazy.spec.containers is None
    assert lazy.status.phase == "Levitating"
    assert lazy.status.start_time == "yesterday"
    assert lazy.to_dict()["status"]["conditions"][0]["type"] is None
    assert pickle.loads(pickle.dumps(lazy)) == lazy


def test_a_lone_surrogate_reads_as_in_the_stock_client(library):
    revision = {"metadata": {"name": "a"}, "revision": 1, "data": {"\ud83d": ["\ud83d"]}}
    wanted = library.stock(revision, "V1ControllerRevision")
    assert library.decoded(revision, "V1ControllerRevision") in (None, wanted)


@pytest.mark.parametrize(
    "text", [b"", b"[]", b"<html>", b'{"data":' + b"[" * 10**6 + b"]" * 10**6 + b"}"], ids=len
)
def test_what_is_no_readable_object_is_left_to_the_library(library, text):
    assert library.codec.decode("V1ControllerRevision", text) is None


@pytest.mark.parametrize("type_name", ["object", "str", "list[V1Pod]", "V1Unheard"])
def test_what_is_no_model_is_left_to_the_library(library, type_name):
    assert library.codec.decode(type_name, b"{}") is None


def test_threads_that_share_a_model_see_the_same_fields(library, document, expected):
    packed = pack(document)
    pods = [library.unpacked(packed) for _ in range(300)]

    def read(turn):
        return [(turn % 2 and vars(pod), pod.spec, pod.status.phase)[1:] for pod in pods]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for seen in pool.map(read, range(4)):
            assert all(spec is pod.spec for (spec, _), pod in zip(seen, pods, strict=True))
            assert {phase for _, phase in seen} == {"Running"}
    assert json.dumps(library.body(pods[0])) == json.dumps(library.body(expected))


@pytest.mark.parametrize(
    ("group", "version", "kind", "name"),
    [
        ("", "v1", "Pod", "V1Pod"),
        ("", "v1", "Event", "CoreV1Event"),
        ("events.k8s.io", "v1", "Event", "EventsV1Event"),
        ("rbac.authorization.k8s.io", "v1", "Role", "V1Role"),
        ("autoscaling", "v2", "HorizontalPodAutoscaler", "V2HorizontalPodAutoscaler"),
        ("serving.knative.dev", "v1", "Service", None),
        ("gateway.networking.k8s.io", "v1", "Ingress", None),
    ],
)
def test_only_built_in_kinds_have_models(library, group, version, kind, name):
    assert library.codec.model_for(group, version, kind) is (name and getattr(library.client, name))
