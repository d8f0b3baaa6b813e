import json

import pytest
from kubernetes_asyncio import client

from kcache.testing import ManifestError, load_manifests
from tests.conformance.samples import READY, claim, config_map, definition, make, node, pod, storage

TEXT = """\
apiVersion: v1
kind: ConfigMap
metadata:
  name: a
data:
  day: 2026-01-01
  80: é
  time: 22:30
  script: |
    one
    two
"""
PARSED = config_map(data={"day": "2026-01-01", "80": "é", "time": "22:30", "script": "one\ntwo\n"})


@pytest.fixture
def objects(fake_apiserver):
    return fake_apiserver.objects


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"# header\n---\n---\n# nothing\n--- \n{TEXT}---\n".encode(),
        f"---\n{{}}\n---\n\ufeff{TEXT}...\n".encode(),
        json.dumps(PARSED, indent="\t").encode(),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [None, PARSED]}).encode(),
        json.dumps(
            {"apiVersion": "v1", "kind": "ConfigMapList"}
            | {"items": [{key: PARSED[key] for key in ("metadata", "data")}]}
        ).encode(),
    ],
    ids=["plain", "windows", "utf-16", "empty", "joined", "json", "List", "ConfigMapList"],
)
def test_manifests_as_people_save_them(tmp_path, data):
    (tmp_path / "a.yaml").write_bytes(data)
    (tmp_path / "notes.txt").write_text("not a manifest")
    assert load_manifests(str(tmp_path / "a.yaml")) == load_manifests(tmp_path) == [PARSED]


def test_an_indented_text_and_a_json_stream():
    assert load_manifests("\n" + "".join(f"    {line}\n" for line in TEXT.splitlines())) == [PARSED]
    assert load_manifests(json.dumps(PARSED) * 2) == [PARSED] * 2


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[0o644, 0644, 0x1F, -0b11, 1_000, 089]", [420, 420, 31, -3, 1000, 89]),
        ("[1e3, 12e03, 1.10, .5, 1.0, 1e400, 1e]", [1000, 12000, 1.1, 0.5, 1, "1e400", "1e"]),
        (
            "[y, N, on, Off, yEs, ~, 'y', !!str 1]",
            [True, False, True, False, "yEs", None, "y", "1"],
        ),
        ("[!!int '1', !!binary aGk=, !other 1, =]", [1, "hi", "1", "="]),
        ("{y: 1, 0x10: 2, a: 3, a: 4}", {"true": 1, "16": 2, "a": 4}),
        ("[&v 1, &v 2, *v]", [1, 2, 2]),
        ("{a: 1, <<: [{a: 2, b: 2}, {a: 3, c: 3}], b: 4}", {"a": 2, "b": 4, "c": 3}),
        ("|\n  no line end", "no line end\n"),
        ('{\n\t"a": 1\n}', {"a": 1}),
    ],
)
def test_values_are_those_that_kubectl_reads(text, value):
    (read,) = load_manifests(f"---\napiVersion: v1\nkind: A\nmetadata: {{name: a}}\nspec: {text}")
    assert json.dumps(read["spec"], sort_keys=True) == json.dumps(value, sort_keys=True)


BOMB = "a: &a [1, 1]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 40}]\n" for a, b in ["ab", "bc", "cd", "de"]
)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{TEXT}---\nkind: Pod\n", "document 2 has no apiVersion"),
        (
            "{apiVersion: v1, kind: List, items: [{apiVersion: v1, kind: Pod}]}",
            "item 1, a Pod, needs",
        ),
        ("just words\n", "is a str, not a Kubernetes object"),
        ("a:\n\tb: 1\n", "line 2"),
        (TEXT + TEXT, "line 12.* missing `---`"),
        ("!!python/object/apply:os.getcwd []\n", "holds no objects"),
        ("a: &a [*a]\n", "not valid YAML"),
        (BOMB, "more than 1,000,000 values"),
        ("---\n# nothing\n", "holds no objects"),
        ("absent.yaml", "cannot read absent.yaml"),
        ("a: .inf\n", "line 1 has .inf"),
        (f"a: {'[' * 201}{']' * 201}\n", "nested more than 200"),
    ],
    ids=range(12),
)
def test_bad_manifests_name_the_cause(text, problem):
    with pytest.raises(ManifestError, match=f"(?s){problem}"):
        load_manifests(text)


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    (tmp_path / "a.yaml").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(ManifestError, match="line 7: not UTF-8"):
        load_manifests(tmp_path)


def test_load_orders_creates_namespaces_keeps_status_and_can_be_repeated(objects):
    documents = [make("example.com/v1", "Widget", "w"), definition(), pod() | {"status": READY}]
    text = "\n".join(map(json.dumps, documents))
    widget, _, running = objects.load(text, namespace="shop")
    assert (widget["metadata"]["namespace"], running["status"]["phase"]) == ("shop", "Running")
    assert objects.load(text, namespace="shop")[2]["metadata"]["uid"] == running["metadata"]["uid"]


def test_load_refuses_a_misspelt_field(objects):
    with pytest.raises(client.ApiException, match=r'Pod a: .* unknown field "spec\.nodename"'):
        objects.load(json.dumps(pod(nodename="n")))


def test_seed_keeps_what_it_is_given_and_later_writes_do_too(objects):
    given = make("v1", "Pod", "a", meta={"uid": "u", "namespace": "shop"}, spec={"future": 1})
    objects.seed(given | {"status": READY})
    stored = objects.get("po", "a", "shop")
    assert (stored["spec"], stored["status"], stored["metadata"]["uid"]) == (
        {"future": 1},
        READY,
        "u",
    )
    patched = objects.patch("po", "a", "shop", body={"metadata": {"labels": {"a": "b"}}})
    assert (patched["spec"]["future"], patched["metadata"]["generation"]) == (1, 1)
    assert "resourceVersion" not in given["metadata"]


def test_a_seeded_claim_with_an_unreadable_size_can_be_mended(objects):
    objects.seed(claim(volumeMode="Filesystem", **storage("lots")) | {"status": {"phase": "Bound"}})
    mended = objects.patch("pvc", "a", "default", body={"spec": storage("1Gi")})
    assert mended["spec"]["resources"] == storage("1Gi")["resources"]


def test_seeding_a_new_uid_is_a_delete_and_an_add(objects, wire):
    with wire.watch("configmaps") as events:
        objects.seed(config_map(uid="1"), config_map(), config_map(uid="2"))
        assert [kind for kind, _ in events.take(4)] == ["ADDED", "MODIFIED", "DELETED", "ADDED"]


def test_a_huge_object_can_be_seeded_watched_and_patched(objects, wire):
    objects.seed(config_map(data={"k": "x" * 10_000_000}))
    assert wire.patch("configmaps/a", {"metadata": {"labels": {"a": "b"}}}).ok
    with wire.watch("configmaps") as events:
        assert len(events.take(1)[0][1]["data"]["k"]) == 10_000_000


def test_models_go_in_and_private_dicts_come_out(objects):
    objects.create(client.V1Node(metadata=client.V1ObjectMeta(name="n", labels={"a": "b"})))
    objects.seed(node("other"))
    objects.get("no", "n")["metadata"]["labels"].clear()
    assert objects.list(client.V1Node, label_selector="a=b") == [objects.get("Node", "n")]
    assert objects.get("nodes", "n/status") is objects.get("nodes", "absent") is None


async def test_waits_say_what_they_saw(objects):
    objects.seed(pod(meta={"finalizers": ["example.com/hold"]}) | {"status": {"phase": "Pending"}})
    with pytest.raises(TimeoutError, match="Pending"):
        await objects.wait_for("pod", "a", until=lambda it: it["status"]["podIP"], timeout=0)
    with pytest.raises(TimeoutError, match=r"example\.com/hold"):
        await objects.wait_gone("pod", "a", timeout=0)
