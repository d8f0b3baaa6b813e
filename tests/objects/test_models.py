import concurrent.futures
import copy
import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client import models

import kcache
from kcache.objects.compression import Compressor
from kcache.objects.models import decode_model, unpack
from kcache.objects.packing import Packer
from kcache.objects.resources import Resource, model_for
from tests.benchmarks import population

PODS = Resource(
    group="", version="v1", plural="pods", kind="Pod", namespaced=True, verbs=frozenset()
)
# Some stock setters check that a string is base64.
SAMPLES = {"str": "YQ==", "int": 3, "float": 2, "bool": True, "datetime": "2026-01-02T03:04:05.6Z"}


def sample(type_name, inside=()):
    """JSON with every field of a type filled in."""
    if type_name.startswith("list["):
        return [sample(type_name[5:-1], inside)]
    if type_name.startswith("dict("):
        return {"key": sample(type_name[10:-1], inside)}
    model = getattr(models, type_name, None)
    if not hasattr(model, "openapi_types"):
        return SAMPLES.get(type_name, {"any": [1, None]})
    if type_name in inside:
        return None
    types, inside = model.openapi_types, (*inside, type_name)
    return {model.attribute_map[name]: sample(types[name], inside) for name in types}


def pack(document):
    packer, text = Packer(PODS, Compressor()), json.dumps(document).encode()
    return packer.pack(packer.header(text), text)


@pytest.fixture
async def stock():
    async with client.ApiClient(client.Configuration()) as api:
        yield api


@pytest.fixture
def document():
    body, status = population.pod(0, 1, 1)
    body["metadata"]["ownerReferences"][0]["uid"] = "1"
    return body | {"status": status}


@pytest.fixture
def expected(stock, document):
    return stock.deserialize(SimpleNamespace(data=json.dumps(document)), "V1Pod")


async def test_every_model_decodes_as_the_stock_client_does(stock):
    kinds = [name for name, model in vars(models).items() if hasattr(model, "openapi_types")]
    assert len(kinds) > 500
    for name in kinds:
        text = json.dumps(sample(name))
        wanted = stock.deserialize(SimpleNamespace(data=text), name)
        lazy = decode_model(name, text)
        assert isinstance(lazy, getattr(models, name))
        assert stock.sanitize_for_serialization(lazy) == stock.sanitize_for_serialization(wanted)


async def test_equal_both_ways_and_as_dicts(document, expected):
    lazy = unpack(client.V1Pod, pack(document), as_sent=True)
    assert lazy == expected
    assert expected == lazy
    assert lazy.to_dict(serialize=True) == expected.to_dict(serialize=True)
    assert client.V1PodList(items=[lazy]).to_dict() == client.V1PodList(items=[expected]).to_dict()
    assert type(lazy).__name__ == "V1Pod"


def test_the_most_read_fields_need_no_decompression(document, expected):
    packed = pack(document)
    packed.data = b"not zstd"
    lazy = unpack(client.V1Pod, packed, as_sent=True)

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
        {"spec": {"containers": [], "hostNetwork": True, "nodeName": "a"}},
        {"metadata": {"name": "a", "labels": {}}},
        {"metadata": {"name": "a", "labels": {"empty": ""}}},
    ],
)
async def test_fields_that_the_store_holds_are_as_the_stock_ones(stock, document, change):
    document |= change
    wanted = stock.deserialize(SimpleNamespace(data=json.dumps(document)), "V1Pod")
    assert unpack(client.V1Pod, pack(document), as_sent=True).to_dict() == wanted.to_dict()


async def test_edits_are_private_and_are_sent(stock, document):
    packed = pack(document)
    edited = unpack(client.V1Pod, packed, as_sent=True)
    edited.metadata.labels["new"] = "label"
    edited.spec.containers[0].image = "other"
    edited.spec.tolerations = [client.V1Toleration(key="k")]
    edited.status = None
    body = stock.sanitize_for_serialization(edited)
    assert body["metadata"]["labels"]["new"] == "label"
    assert body["spec"]["containers"][0]["image"] == "other"
    assert body["spec"]["tolerations"] == [{"key": "k"}]
    assert "status" not in body
    assert edited.to_dict()["spec"]["tolerations"][0]["key"] == "k"
    assert packed.document() == document
    with pytest.raises(ValueError, match="must not be `None`"):
        edited.spec.containers = None


async def test_copies_behave_as_the_stock_ones(document, expected):
    lazy = unpack(client.V1Pod, pack(document), as_sent=True)
    lazy.metadata.name = "edited"
    deep, shallow = copy.deepcopy(lazy), copy.copy(lazy)
    lazy.spec.node_name = "elsewhere"
    lazy.metadata.name = "again"
    assert (deep.metadata.name, deep.spec) == ("edited", expected.spec)
    assert shallow.spec is lazy.spec


def test_a_pickle_holds_no_credentials_and_loads_without_kcache(document, monkeypatch):
    default = client.Configuration(api_key={"BearerToken": "Bearer hush"})
    monkeypatch.setattr(client.Configuration, "_default", default)
    lazy = unpack(client.V1Pod, pack(document), as_sent=True)
    lazy.metadata.name = "edited"
    pickled = pickle.dumps(lazy)
    assert b"hush" not in pickled
    assert b"kcache" not in pickled
    script = (
        "import copy, pickle, sys; pod = copy.deepcopy(pickle.load(sys.stdin.buffer));"
        "pod.spec.containers[0].name = 'set'; print(pod.metadata.name, pod.status.phase)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled).split() == [
        b"edited",
        b"Running",
    ]


def test_what_stock_models_reject_is_returned(document):
    document["spec"]["containers"] = None
    document["status"] |= {"phase": "Levitating", "conditions": [{"type": None}, None], "new": 1}
    document["status"]["startTime"] = "yesterday"
    document["metadata"] |= {"labels": None, "ownerReferences": None}
    lazy = unpack(client.V1Pod, pack(document), as_sent=True)
    assert lazy.spec.containers is None
    assert lazy.status.phase == "Levitating"
    assert lazy.status.start_time == "yesterday"
    assert lazy.to_dict()["status"]["conditions"][0]["type"] is None
    assert pickle.loads(pickle.dumps(lazy)) == lazy


def test_models_can_be_read_from_many_threads(document):
    packed = pack(document)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        phases = pool.map(
            lambda _: unpack(client.V1Pod, packed, as_sent=True).status.phase, range(2000)
        )
    assert set(phases) == {"Running"}


def test_an_odd_first_object_does_not_spoil_compression():
    compressor = Compressor()
    documents = [b'{"tiny":1}', *(json.dumps(population.pod(n, 9, 9)).encode() for n in range(300))]
    stored = [compressor.compress(document) for document in documents]
    assert [dictionary.decompress(data) for data, dictionary in stored] == documents
    assert sum(len(data) for data, _ in stored) < sum(map(len, documents)) / 8


def test_kind_is_added_and_removed_whatever_the_layout():
    packer = Packer(PODS, Compressor())
    for item in (b'{"metadata":{"name":"a"}}', b'{ "spec": {}, "metadata": {"name": "a"} }'):
        typed = packer.typed(item)
        assert json.loads(typed) == json.loads(item) | {"kind": "Pod", "apiVersion": "v1"}
        assert json.loads(packer.untyped(typed)) == json.loads(item)


@pytest.mark.parametrize(
    ("group", "version", "kind", "model"),
    [
        ("", "v1", "Pod", client.V1Pod),
        ("", "v1", "Event", client.CoreV1Event),
        ("events.k8s.io", "v1", "Event", client.EventsV1Event),
        ("rbac.authorization.k8s.io", "v1", "Role", client.V1Role),
        ("autoscaling", "v2", "HorizontalPodAutoscaler", client.V2HorizontalPodAutoscaler),
        ("serving.knative.dev", "v1", "Service", None),
        ("gateway.networking.k8s.io", "v1", "Ingress", None),
    ],
)
def test_only_built_in_kinds_have_models(group, version, kind, model):
    assert model_for(group, version, kind) is model


def test_errors_survive_pickling():
    refusal = pickle.loads(pickle.dumps(kcache.ApiError("no", status=403)))
    assert (str(refusal), refusal.status, json.loads(refusal.body)["code"]) == ("no", 403, 403)
    assert pickle.loads(pickle.dumps(kcache.SelectorError("bad", "a b", 2))).position == 2
