import re

import pytest

from tests.conformance.samples import (
    CONTAINERS,
    READY,
    budget,
    claim,
    config_map,
    job,
    make,
    node,
    owned_by,
    pod,
    secret,
    storage,
    workload,
)
from tests.conformance.wire import eventually

SERVICE = make("v1", "Service", "a", spec={"ports": [{"port": 80}]})
GREEDY = CONTAINERS[0] | {"resources": {"requests": {"cpu": "1.5"}, "limits": {"cpu": "900m"}}}
TAINT = {"key": "k", "effect": "NoSchedule"}
LEASE = make("coordination.k8s.io/v1", "Lease", "a", spec={"holderIdentity": "me"})


def test_create_fills_in_metadata(api):
    reply = api.post("configmaps", {"metadata": {"name": "a", "uid": "mine"}})
    metadata = reply["metadata"]
    assert (reply.status, reply["kind"], metadata["namespace"]) == (201, "ConfigMap", api.namespace)
    assert re.fullmatch(r"[-0-9a-f]{36}", metadata["uid"]) and int(metadata["resourceVersion"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", metadata["creationTimestamp"])
    assert "generation" not in metadata


def test_generate_name(api):
    names = {
        api.post("configmaps", {"metadata": {"generateName": "a-"}})["metadata"]["name"]
        for _ in "12"
    }
    assert len(names) == 2 and all(re.fullmatch(r"a-\w{5}", name) for name in names)


def test_a_duplicate_already_exists(api):
    assert api.post("configmaps", config_map()).ok
    reply = api.post("configmaps", config_map())
    assert reply.refusal == (409, "AlreadyExists")
    assert reply["message"] == 'configmaps "a" already exists'


def test_create_needs_its_namespace(api):
    reply = api.post("/api/v1/namespaces/absent/configmaps", config_map())
    assert (reply.status, reply["message"]) == (404, 'namespaces "absent" not found')


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("configmaps", b"{not json", 400),
        ("configmaps", [], 400),
        ("configmaps", config_map(namespace="other"), 400),
        ("configmaps", config_map(data={"k": 1}), 400),
        ("configmaps", config_map(labels={"k": True}), 400),
        ("configmaps", config_map(resourceVersion="5"), 500),
        ("configmaps", config_map(data={"k": "x" * 4_000_000}), 413),
        ("configmaps", pod(), 400),
        ("configmaps/a", config_map(), 405),
        ("/api/v1/configmaps", config_map(namespace="default"), 405),
        ("secrets", make("v1", "Secret", "a", data={"k": "not base64!"}), 400),
        ("deployments", workload(replicas="3"), 400),
        ("deployments", workload() | {"apiVersion": "apps/v1beta1"}, 400),
        ("leases", LEASE | {"spec": {"renewTime": "2026-01-01T00:00:00Z"}}, 400),
        ("pods", pod(priority=5), 403),
        ("pods", pod(priorityClassName="absent"), 403),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_refused_creates(api, path, body, status):
    assert api.post(path, body).status == status


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("configmaps", {"metadata": {}}, "metadata.name"),
        ("configmaps", config_map("Upper_case"), "metadata.name"),
        ("configmaps", config_map(labels={"a": "x" * 64}), "metadata.labels"),
        ("configmaps", config_map(labels={"a/b/c": "x"}), "metadata.labels"),
        ("configmaps", config_map(annotations={"a": "x" * 300_000}), "metadata.annotations"),
        ("configmaps", config_map(finalizers=["plain"]), "metadata.finalizers[0]"),
        ("configmaps", config_map(data={"a/b": ""}), "data[a/b]"),
        ("configmaps", config_map(data={"k": "x" * 1_100_000}), "[]"),
        (
            "configmaps",
            config_map(ownerReferences=[{"apiVersion": "v1", "kind": "Pod", "name": "p"}]),
            "metadata.ownerReferences.uid",
        ),
        ("/api/v1/namespaces", make("v1", "Namespace", "a.b"), "metadata.name"),
        ("pods", pod(containers=[]), "spec.containers"),
        ("pods", pod(containers=[{"name": "c"}]), "spec.containers[0].image"),
        ("pods", pod(containers=[{"image": "i"}]), "spec.containers[0].name"),
        ("pods", pod(containers=CONTAINERS * 2), "spec.containers[1].name"),
        (
            "pods",
            pod(containers=[CONTAINERS[0] | {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}]),
            "spec.containers[0].volumeMounts[0].name",
        ),
        ("pods", pod(containers=[GREEDY]), "spec.containers[0].resources.requests"),
        (
            "/api/v1/nodes",
            node("a", taints=[TAINT | {"effect": "No"}]),
            "metadata.taints[0].effect",
        ),
        ("/api/v1/nodes", node("a", taints=[TAINT, TAINT | {"value": "v"}]), "metadata.taints[1]"),
        ("secrets", secret("tls", {"tls.crt": "c"}), "data[tls.key]"),
        ("secrets", secret("ssh-auth", {}), "data[ssh-privatekey]"),
        ("secrets", secret("dockerconfigjson", {}), "data[.dockerconfigjson]"),
        ("deployments", workload(replicas=-1), "spec.replicas"),
        (
            "deployments",
            workload(selector={"matchLabels": {"app": "b"}}),
            "spec.template.metadata.labels",
        ),
        ("jobs", job(template={"spec": pod()["spec"]}), "spec.template.spec.restartPolicy"),
        ("services", SERVICE | {"spec": {}}, "spec.ports"),
        ("poddisruptionbudgets", budget(minAvailable=1, maxUnavailable=1), "spec"),
        ("persistentvolumeclaims", claim(accessModes=[]), "spec.accessModes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_objects(api, path, body, field):
    assert api.post(path, body).fields == {field}


def test_unknown_fields_are_dropped_with_a_warning_or_refused(api):
    body = pod(nodename="typo")
    strict = api.post("pods", body, fieldValidation="Strict")
    assert strict.status == 400 and 'unknown field "spec.nodename"' in strict["message"]
    reply = api.post("pods", body)
    assert "nodename" not in reply.ok["spec"]
    assert reply.headers["Warning"] == r'299 - "unknown field \"spec.nodename\""'


def test_an_unknown_media_type_is_refused(api):
    reply = api.post("configmaps", config_map(), headers={"Content-Type": "text/plain"})
    assert reply.refusal == (415, "UnsupportedMediaType")


def test_yaml_bodies(api):
    headers = {"Content-Type": "application/yaml"}
    reply = api.post(
        "configmaps", b"metadata: {name: a}\ndata:\n  day: 2026-01-01\n", headers=headers
    )
    assert reply.ok["data"] == {"day": "2026-01-01"}


def test_pod_defaults(api):
    resources = {"limits": {"cpu": 0.5, "memory": "1024Mi"}}
    container = {
        "name": "c",
        "image": "app",
        "resources": resources,
        "ports": [{"containerPort": 1}],
    }
    created = api.post("pods", pod(containers=[container], hostNetwork=False) | {"status": READY})
    amounts = {"cpu": "500m", "memory": "1Gi"}
    waiting = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    assert created["status"] == {"phase": "Pending", "qosClass": "Guaranteed"}
    assert created["spec"] == {
        "containers": [
            container
            | {
                "resources": {"limits": amounts, "requests": amounts},
                "ports": [{"containerPort": 1, "protocol": "TCP"}],
                "imagePullPolicy": "Always",
                "terminationMessagePath": "/dev/termination-log",
                "terminationMessagePolicy": "File",
            }
        ],
        "dnsPolicy": "ClusterFirst",
        "enableServiceLinks": True,
        "preemptionPolicy": "PreemptLowerPriority",
        "priority": 0,
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "securityContext": {},
        "terminationGracePeriodSeconds": 30,
        "tolerations": [
            waiting | {"key": "node.kubernetes.io/not-ready"},
            waiting | {"key": "node.kubernetes.io/unreachable"},
        ],
    }


def test_string_data_becomes_data(api):
    secret = api.post("secrets", make("v1", "Secret", "a", stringData={"k": "é"})).ok
    assert (secret["data"], secret["type"], "stringData" in secret) == (
        {"k": "w6k="},
        "Opaque",
        False,
    )


def test_a_service_keeps_its_address(api):
    address = api.post("services", SERVICE)["spec"]["clusterIP"]
    assert api.put("services/a", SERVICE)["spec"]["clusterIP"] == address
    assert api.patch("services/a", {"spec": {"clusterIP": "10.96.200.200"}}).status == 422


def test_replace_checks_the_version(api):
    created = api.post("configmaps", config_map()).ok
    replaced = api.put("configmaps/a", created | {"data": {"k": "w"}})
    assert int(replaced.version) > int(created["metadata"]["resourceVersion"])
    stale = api.put("configmaps/a", created)
    assert stale.refusal == (409, "Conflict")
    assert stale["message"] == (
        'Operation cannot be fulfilled on configmaps "a": the object has been modified;'
        " please apply your changes to the latest version and try again"
    )
    assert api.put("configmaps/a", config_map())["metadata"]["uid"] == created["metadata"]["uid"]


def test_replace_checks_name_uid_and_existence(api):
    assert api.put("configmaps/a", config_map()).status == 404
    assert api.post("configmaps", config_map()).ok
    assert api.put("configmaps/a", config_map("b")).status == 400
    assert api.put("configmaps/a", config_map(uid="other")).refusal == (409, "Conflict")


def test_a_lease_is_created_by_put_but_never_overwritten_blindly(api):
    assert api.put("leases/a", LEASE).status == 201
    assert api.put("leases/a", LEASE).fields == {"metadata.resourceVersion"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("configmaps", config_map()),
        ("pods", pod()),
        ("deployments", workload()),
        ("statefulsets", workload("StatefulSet")),
        ("services", SERVICE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_writes_that_change_nothing_keep_the_version(api, path, body):
    created = api.post(path, body).ok
    assert api.put(f"{path}/a", created).ok == created
    assert api.patch(f"{path}/a", {"metadata": {"annotations": {}}}).ok == created


def test_dry_runs_store_nothing(api):
    dry = api.post("configmaps", config_map(), dryRun="All")
    assert dry.status == 201 and "resourceVersion" not in dry["metadata"]
    created = api.post("configmaps", config_map())
    patched = api.patch("configmaps/a", {"data": {"k": "w"}}, dryRun="All")
    assert (patched["data"], patched.version) == ({"k": "w"}, created.version)
    assert api.delete("configmaps/a", dryRun="All").ok
    assert api.delete("configmaps/a", {"dryRun": ["All"]}).ok
    assert api.get("configmaps/a").ok == created.ok
    assert api.post("configmaps", config_map("b"), dryRun="true").fields == {"dryRun"}


def test_generation_counts_changes_of_spec(api):
    def generation(patch, path="deployments/a"):
        return api.patch(path, patch).ok["metadata"]["generation"]

    assert api.post("deployments", workload())["metadata"]["generation"] == 1
    assert generation({"metadata": {"labels": {"a": "b"}, "generation": 7}}) == 1
    assert generation({"status": {"replicas": 1}}, "deployments/a/status") == 1
    assert generation({"spec": {"replicas": 2}}) == 2
    assert generation({"metadata": {"annotations": {"a": "b"}}}) == 3


def test_generation_is_never_the_clients_to_set(api):
    assert api.post("configmaps", config_map()).ok
    patched = api.patch("configmaps/a", {"metadata": {"generation": 7}})
    assert "generation" not in patched.ok["metadata"]


def test_what_a_status_write_may_change_in_metadata(api):
    owner = api.post("configmaps", config_map()).ok
    changes = {"labels": {"a": "b"}, "annotations": {"a": "b"}, **owned_by(owner)}
    for path, body, fixed in [
        ("pods", pod(), "ownerReferences"),
        ("deployments", workload(), "labels"),
    ]:
        before = api.post(path, body).ok["metadata"]
        after = api.patch(f"{path}/a/status", {"metadata": changes}).ok["metadata"]
        assert {key: after.get(key) for key in changes} == changes | {fixed: None}
        assert after["generation"] == before["generation"]


def test_repeated_owners_are_dropped(api):
    (owner,) = owned_by(api.post("configmaps", config_map()).ok)["ownerReferences"]
    created = api.post("configmaps", config_map("b", ownerReferences=[owner, owner]))
    assert created.ok["metadata"]["ownerReferences"] == [owner]


def test_a_pod_is_replaced_with_its_own_manifest(api):
    created = api.post("pods", pod()).ok
    assert api.put("pods/a", pod()).ok["spec"] == created["spec"]
    added = [*created["spec"]["tolerations"], TAINT]
    assert api.patch("pods/a", {"spec": {"tolerations": added}}).ok["spec"]["tolerations"] == added


def test_a_bound_claim_grows_if_its_class_allows(api, unique):
    classes, path = "/apis/storage.k8s.io/v1/storageclasses", "persistentvolumeclaims/a"
    assert api.post(classes, {"metadata": {"name": unique}, "provisioner": "example.com"}).ok
    assert api.post("persistentvolumeclaims", claim()).ok
    assert api.patch(path, {"spec": {"volumeName": "v", "storageClassName": unique}}).ok
    assert api.patch(f"{path}/status", {"status": {"phase": "Bound"}}).ok
    assert api.patch(path, {"spec": storage("2Gi")}).refusal == (403, "Forbidden")
    assert api.patch(f"{classes}/{unique}", {"allowVolumeExpansion": True}).ok
    eventually(lambda: api.patch(path, {"spec": storage("2Gi")}).status == 200)


def test_spec_and_status_have_separate_endpoints(api):
    assert api.post("deployments", workload() | {"status": {"replicas": 9}})["status"] == {}
    both = {"spec": {"replicas": 2}, "status": {"replicas": 3}}
    through_status = api.patch("deployments/a/status", both).ok
    assert (through_status["spec"]["replicas"], through_status["status"]) == (1, {"replicas": 3})
    direct = api.patch("deployments/a", both | {"status": {"replicas": 4}}).ok
    assert (direct["spec"]["replicas"], direct["status"]) == (2, {"replicas": 3})


@pytest.mark.parametrize(
    ("path", "body", "patch", "field"),
    [
        ("pods", pod(), {"spec": {"nodeName": "n"}}, "spec"),
        ("pods", pod(tolerations=[TAINT]), {"spec": {"tolerations": None}}, "spec.tolerations"),
        ("persistentvolumeclaims", claim(), {"spec": {"accessModes": ["ReadWriteMany"]}}, "spec"),
        ("persistentvolumeclaims", claim(volumeName="a"), {"spec": {"volumeName": "b"}}, "spec"),
        ("persistentvolumeclaims", claim(), {"spec": storage("2Gi")}, "spec"),
        (
            "deployments",
            workload(),
            {"spec": {"strategy": {"type": "Recreate"}}},
            "spec.strategy.rollingUpdate",
        ),
        ("statefulsets", workload("StatefulSet"), {"spec": {"serviceName": "s"}}, "spec"),
        ("secrets", make("v1", "Secret", "a"), {"type": "other"}, "type"),
        ("configmaps", config_map() | {"immutable": True}, {"data": {"k": "w"}}, "data"),
        ("configmaps", config_map(), {"metadata": {"uid": "other"}}, "metadata.uid"),
        (
            "deployments",
            workload(),
            {"spec": {"selector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]}}},
            "spec.selector",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_immutable_fields(api, path, body, patch, field):
    assert api.post(path, body).ok
    assert api.patch(f"{path}/a", patch).fields == {field}


def test_scale(api):
    created = api.post("deployments", workload(replicas=2))
    scale = api.get("deployments/a/scale").ok
    assert (scale["kind"], scale["apiVersion"]) == ("Scale", "autoscaling/v1")
    assert (scale["spec"], scale["status"]) == (
        {"replicas": 2},
        {"replicas": 0, "selector": "app=a"},
    )
    assert scale["metadata"]["resourceVersion"] == created.version
    zero = api.patch("deployments/a/scale", {"spec": {"replicas": 0}})
    parent = api.get("deployments/a")
    assert (zero["spec"], zero.version) == ({}, parent.version)
    assert (parent["spec"]["replicas"], parent["metadata"]["generation"]) == (0, 2)
    assert api.put("deployments/a/scale", scale).refusal == (409, "Conflict")
    assert api.patch("deployments/a/scale", {"spec": {"replicas": -1}}).fields == {"spec.replicas"}
