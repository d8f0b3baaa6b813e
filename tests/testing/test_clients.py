"""Other people's clients, against the fake."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from kubernetes import client, config, dynamic, watch

from kcache.testing.programs import find_programs, install_root
from tests.conformance.samples import budget, config_map, definition, make, node, pod, workload
from tests.conformance.test_kinds import without_noise

KOPF_OPERATOR = """
import kopf

@kopf.on.create("widgets")
def created(spec, **_):
    return {"size": spec["size"]}

@kopf.on.update("widgets")
def updated(spec, **_):
    return {"size": spec["size"]}

@kopf.on.delete("widgets")
def deleted(**_):
    pass
"""


def test_the_official_client(fake_apiserver, tmp_path):
    with config.new_client_from_config(str(fake_apiserver.kubeconfig)) as api:
        apps = client.AppsV1Api(api)
        created = apps.create_namespaced_deployment("default", workload())
        created.spec.replicas = 2
        apps.replace_namespaced_deployment("a", "default", created)
        apps.patch_namespaced_deployment_scale("a", "default", {"spec": {"replicas": 3}})
        apps.delete_namespaced_deployment("a", "default")
        seen, version = [], created.metadata.resource_version
        watcher = watch.Watch()
        for event in watcher.stream(
            apps.list_namespaced_deployment, "default", resource_version=version
        ):
            seen.append((event["type"], event["object"].spec.replicas))
            if event["type"] == "DELETED":
                watcher.stop()
        assert seen == [("MODIFIED", 2), ("MODIFIED", 3), ("DELETED", 3)]
        generic = dynamic.DynamicClient(api, cache_file=tmp_path / "discovery.json")
        config_maps = generic.resources.get(api_version="v1", kind="ConfigMap")
        config_maps.server_side_apply(body=config_map(), namespace="default", field_manager="me")
        assert config_maps.get("a", "default").data.k == "v"


async def test_kopf(fake_apiserver, tmp_path):
    objects = fake_apiserver.objects
    objects.seed(definition())
    objects.create(make("example.com/v1", "Widget", "a", spec={"size": 1}))
    (tmp_path / "handlers.py").write_text(KOPF_OPERATOR)
    command = [sys.executable, "-m", "kopf", "run", "--all-namespaces", tmp_path / "handlers.py"]
    environment = os.environ | {"KUBECONFIG": str(fake_apiserver.kubeconfig)}
    with subprocess.Popen(command, env=environment) as kopf:  # noqa: ASYNC220
        try:
            await objects.wait_for(
                "widget", "a", until=lambda w: w["status"]["created"], timeout=120
            )
            objects.patch("widget", "a", body={"spec": {"size": 2}})
            found = await objects.wait_for(
                "widget", "a", until=lambda w: w["status"]["updated"], timeout=120
            )
            assert found["status"]["updated"] == {"size": 2} and found["metadata"]["finalizers"]
            objects.delete("widget", "a")
            await objects.wait_gone("widget", "a", timeout=120)
        finally:
            kopf.kill()


class Kubectl:
    def __init__(self, kubeconfig):
        self.command = ["env", f"KUBECONFIG={kubeconfig}", find_programs(None) / "kubectl"]

    def run(self, line, document=None):
        given = None if document is None else json.dumps(document)
        command = [*self.command, *line.split()]
        return subprocess.run(command, input=given, capture_output=True, text=True, check=False)

    def __call__(self, line, document=None):
        result = self.run(line, document)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout


@pytest.fixture
def kubeconfig(fake_apiserver):
    """The tests of `kcache run` put their own in its place, and take the same steps."""
    return fake_apiserver.kubeconfig


@pytest.fixture
def kubectl(kubeconfig):
    return Kubectl(kubeconfig)


# kubectl comes with the real control plane, hence the marks.
@pytest.mark.real
def test_kubectl_manages_a_deployment(kubectl):
    assert "created" in kubectl("apply -f -", workload())
    assert "unchanged" in kubectl("apply -f -", workload())
    assert "configured" in kubectl("apply -f -", workload(minReadySeconds=5))
    kubectl("label deploy a tier=web")
    kubectl('patch deploy a -p {"spec":{"revisionHistoryLimit":2}}')
    kubectl("scale deploy a --replicas=3")
    kubectl("scale deploy a --current-replicas=3 --replicas=4")
    kubectl("set image deploy/a main=app:2")
    fields = "{.spec.minReadySeconds},{.spec.revisionHistoryLimit},{..image}"
    assert kubectl(f"get deploy a -o jsonpath={fields}") == "5,2,app:2"
    assert kubectl("get all -l tier=web --no-headers").split()[:2] == ["deployment.apps/a", "0/4"]
    kubectl("apply --server-side --force-conflicts -f -", workload())
    assert "Name:" in kubectl("describe deploy a")
    assert "deleted" in kubectl("delete deploy a")
    assert "NotFound" in kubectl.run("get deploy a").stderr


@pytest.mark.real
def test_kubectl_creates_from_files_and_validates(kubectl):
    kubectl("create -f -", definition())
    kubectl("wait --for condition=Established crd/widgets.example.com")
    kubectl("create -f -", make("example.com/v1", "Widget", "a"))
    kubectl("apply -f -", make("example.com/v1", "Widget", "b"))
    assert kubectl("get widgets -o name").split() == [f"widget.example.com/{n}" for n in "ab"]
    assert 'unknown field "dat"' in kubectl.run("create -f -", config_map() | {"dat": {}}).stderr
    assert "Forbidden" in kubectl.run("--context alice get pods").stderr


@pytest.mark.real
@pytest.mark.parametrize(
    "line",
    [
        "namespace shop",
        "configmap a --from-literal=k=é --from-literal=empty=",
        "secret generic a --from-literal=k=v",
        "secret docker-registry a --docker-username=u --docker-password=p",
        "serviceaccount a",
        "service nodeport a --tcp=80:http --tcp=81:8081",
        "deployment a --image=app:1 --replicas=0 --port=80 -- sleep 1",
        "job a --image=app:1",
        "cronjob a --image=app:1 --schedule=@daily",
        "role a --verb=get --resource=pods --resource-name=a",
        "clusterrole a --aggregation-rule=a=b",
        "rolebinding a --clusterrole=view --user=alice --serviceaccount=default:a",
        "poddisruptionbudget a --selector=a=b --max-unavailable=0",
        "priorityclass a --value=-5",
        "quota a --hard=cpu=1500m",
        "ingress a --rule=example.com/a*=a:80,tls=a --class=a",
    ],
    ids=lambda line: line.split()[0],
)
def test_kubectl_create_sends_protobuf_that_means_what_its_json_does(fake_apiserver, kubectl, line):
    def outcome(arguments, document=None):
        result = kubectl.run(f"create --dry-run=server -o json {arguments}", document)
        assert result.returncode == 0, result.stderr
        return without_noise(json.loads(result.stdout))

    document = json.loads(kubectl(f"create --dry-run=client -o json {line}"))
    assert outcome(line) == outcome("-f -", document)
    sent = [
        each.headers["Content-Type"] for each in fake_apiserver.requests.matching(verb="create")
    ]
    assert sent == ["application/vnd.kubernetes.protobuf", "application/json"]


@pytest.mark.parametrize(
    ("path", "message", "status", "words"),
    [
        ("configmaps", b"\n\x03\n\x01a", 201, '"name":"a"'),
        ("configmaps", b"\n\x03\n\x01a\x48\x01", 415, "field 9 of ConfigMap"),
        ("configmaps", b"\n\x09\n\x01a", 400, "not a ConfigMap in protobuf"),
        ("configmaps", b"\x08\x01", 400, "not a ConfigMap in protobuf"),
        ("pods", b"\n\x03\n\x01a", 415, "does not read Pod"),
    ],
)
def test_protobuf_is_read_whole_or_refused(wire, path, message, status, words):
    body = b"k8s\0\x12" + bytes([len(message)]) + message
    reply = wire.post(path, body, headers={"Content-Type": "application/vnd.kubernetes.protobuf"})
    assert reply.status == status and words in reply.data.decode()


@pytest.mark.real
def test_kubectl_applies_a_list_reads_logs_and_asks_about_rights(fake_apiserver, kubectl):
    items = [config_map("a"), pod(), make("v1", "ServiceAccount", "a")]
    assert (
        kubectl("apply -f -", {"apiVersion": "v1", "kind": "List", "items": items}).count("created")
        == 3
    )
    fake_apiserver.write_log("a", "one\ntwo\n")
    assert kubectl("logs a --tail=1") == "two\n"
    assert kubectl("auth can-i get pods") == "yes\n"
    assert kubectl.run("--context alice auth can-i get pods").stdout == "no\n"
    assert "alice" in kubectl("--context alice auth whoami")
    assert kubectl("create token a")


@pytest.fixture
def helm(kubeconfig, tmp_path):
    return helm_for(kubeconfig, tmp_path)


def helm_for(kubeconfig, home):
    prefix = install_root() / "helm"
    if not (program := shutil.which("helm") or shutil.which("helm", path=prefix / "bin")):
        install = ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*install, "kubernetes-helm"], check=True)
        program = prefix / "bin/helm"

    def run(*words):
        environment = {"HOME": str(home), "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run([program, *words], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.real
def test_helm_installs_upgrades_and_uninstalls(fake_apiserver, helm, tmp_path):
    objects, chart = fake_apiserver.objects, tmp_path / "web"
    fake_apiserver.simulate()
    objects.seed(node("n"))
    helm("create", chart)
    (chart / "crds").mkdir()
    (chart / "crds/widgets.yaml").write_text(json.dumps(definition()))
    waiting = ["-n", "shop", "--wait", "--timeout=30s"]
    helm("install", "web", chart, "--create-namespace", *waiting)
    helm("upgrade", "web", chart, "--set=replicaCount=2,ingress.enabled=true", *waiting)
    assert [len(objects.list(each, "shop")) for each in ("pods", "ingresses", "widgets")] == [
        2,
        1,
        0,
    ]
    history = json.loads(helm("history", "web", "-n", "shop", "-o", "json"))
    assert [each["status"] for each in history] == ["superseded", "deployed"]
    helm("uninstall", "web", *waiting)
    assert [objects.list(each, "shop") for each in ("pods", "services", "secrets")] == [[]] * 3


@pytest.mark.real
def test_kubectl_watches(fake_apiserver, kubectl):
    fake_apiserver.objects.create(config_map("a"))
    command = [*kubectl.command, "get", "configmaps", "-w", "--no-headers"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().split()[0] == "a"
            fake_apiserver.objects.create(config_map("b"))
            assert process.stdout.readline().split()[0] == "b"
        finally:
            process.kill()


@pytest.mark.real
@pytest.mark.parametrize("flags", ["", "--disable-eviction"])
def test_kubectl_drains(fake_apiserver, kubectl, flags):
    objects = fake_apiserver.objects
    fake_apiserver.simulate()
    objects.seed(node("n1"), node("n2"))
    for each in (workload(replicas=4), workload("DaemonSet", "agent"), budget(maxUnavailable=2)):
        objects.create(each)
    result = kubectl.run(f"drain n1 --ignore-daemonsets --timeout=60s {flags}")
    assert "node/n1 drained" in result.stdout, result.stderr
    assert [p["spec"]["nodeName"] for p in objects.list("po", label_selector="app=a")] == ["n2"] * 4
    assert "SchedulingDisabled" in kubectl("get node n1")
