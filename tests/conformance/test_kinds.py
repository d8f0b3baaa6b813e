"""The fake's tables of kinds, against the real server's own description of itself."""

import pytest

from kcache.testing.apiserver.discovery import UNMODELLED_SUBRESOURCES
from kcache.testing.apiserver.resources import BUILT_IN, BUILT_IN_VERSIONS
from kcache.testing.apiserver.schemas import MERGE_KEY, schema_of
from tests.conformance.samples import budget, claim, job, make, node, workload

STORAGE, NETWORKING = "storage.k8s.io/v1", "networking.k8s.io/v1"
TEMPLATE = workload()["spec"]["template"]
BACKEND = {"service": {"name": "s", "port": {"number": 80}}}
SAMPLES = [
    node("a"),
    claim(),
    job(),
    budget(),
    *map(workload, ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"]),
    make("v1", "Endpoints", "a"),
    make("v1", "Secret", "a"),
    make("v1", "ServiceAccount", "a"),
    make("v1", "PodTemplate", "a", template=TEMPLATE),
    make("v1", "ReplicationController", "a", spec={"template": TEMPLATE}),
    make(
        "v1",
        "Service",
        "a",
        spec={"clusterIP": "None", "selector": {"a": "b"}, "ports": [{"port": 80}]},
    ),
    make("v1", "Event", "a", involvedObject={"kind": "Node", "name": "n"}),
    make(
        "v1",
        "PersistentVolume",
        "a",
        spec={"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}
        | {"csi": {"driver": "example.com", "volumeHandle": "h"}},
    ),
    make("apps/v1", "ControllerRevision", "a", revision=1, data={}),
    make(
        "batch/v1",
        "CronJob",
        "a",
        spec={"schedule": "@daily", "jobTemplate": {"spec": job()["spec"]}},
    ),
    make("coordination.k8s.io/v1", "Lease", "a"),
    make("scheduling.k8s.io/v1", "PriorityClass", "a", value=5),
    make(
        "rbac.authorization.k8s.io/v1",
        "Role",
        "a",
        rules=[{"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}],
    ),
    make(NETWORKING, "Ingress", "a", spec={"defaultBackend": BACKEND}),
    make(NETWORKING, "IngressClass", "a", spec={"controller": "example.com/ingress"}),
    make(NETWORKING, "NetworkPolicy", "a", spec={"podSelector": {}}),
    make(STORAGE, "StorageClass", "a", provisioner="example.com"),
    make(STORAGE, "CSIDriver", "a", spec={}),
    make(
        STORAGE,
        "VolumeAttachment",
        "a",
        spec={"attacher": "example.com", "nodeName": "n", "source": {"persistentVolumeName": "v"}},
    ),
    make(STORAGE, "CSIStorageCapacity", "a", storageClassName="disk", capacity=1024),
    make("node.k8s.io/v1", "RuntimeClass", "a", handler="runc"),
    make(NETWORKING, "ServiceCIDR", "a", spec={"cidrs": ["10.200.0.0/24"]}),
    make("resource.k8s.io/v1", "DeviceClass", "a", spec={}),
    make(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        "a",
        spec={"maxReplicas": 2, "scaleTargetRef": {"kind": "ReplicationController", "name": "a"}},
    ),
    make(
        "admissionregistration.k8s.io/v1",
        "ValidatingAdmissionPolicyBinding",
        "a",
        spec={"policyName": "a", "validationActions": ["Deny"], "matchResources": {}},
    ),
]


def without_noise(value):
    if not isinstance(value, dict):
        return value
    noisy = ("uid", "creationTimestamp", "managedFields", "lastPhaseTransitionTime")
    return {key: without_noise(each) for key, each in value.items() if not key.endswith(noisy)}


@pytest.mark.parametrize("body", SAMPLES, ids=lambda body: body["kind"])
def test_created_objects_are_equal(both, body):
    resource = next(each for each in BUILT_IN.values() if each.kind == body["kind"])
    fake, real = (api.post(resource.path("default"), body, dryRun="All").ok for api in both)
    assert without_noise(fake) == without_noise(real)


@pytest.mark.parametrize(
    "root", sorted({r.path().rpartition("/")[0] for r in BUILT_IN_VERSIONS if 34 in r.minors})
)
def test_discovery_entries_are_equal(both, root):
    fake, real = ({each["name"]: each for each in api.get(root)["resources"]} for api in both)
    for entry in (*fake.values(), *real.values()):
        entry.pop("storageVersionHash", None)
        entry["verbs"].sort()
    modelled = [name for name in real if name.partition("/")[2] not in UNMODELLED_SUBRESOURCES]
    assert fake == {name: real[name] for name in modelled}


def test_merge_keys_and_formats_are_the_servers(both):
    wrong = {}

    def compare(ours, theirs, models, path):
        declared = theirs.get("x-kubernetes-patch-strategy", "")
        key = theirs.get(MERGE_KEY, "") if "merge" in declared else None
        if ours.get("type") == "array" and ours.get(MERGE_KEY) != key:
            wrong[path] = key
        if reference := theirs.get("allOf", [theirs])[0].get("$ref"):
            theirs = models[reference.split("/")[-1]]
        if (ours.get("format") == "quantity") != str(reference).endswith(".Quantity"):
            wrong[path] = reference
        if (ours.get("format") == "byte") != (theirs.get("format") == "byte"):
            wrong[path] = theirs.get("format")
        for part in ours.keys() & {"items", "additionalProperties"}:
            compare(ours[part], theirs[part], models, path)
        for name in ours.get("properties", {}).keys() & theirs.get("properties", {}).keys():
            here = f"{ours.get('title')}.{name}"
            compare(ours["properties"][name], theirs["properties"][name], models, here)

    for resource in BUILT_IN.values():
        root = resource.path().rpartition("/")[0]
        models = both[1].get(f"/openapi/v3{root}")["components"]["schemas"]
        (model,) = (m for name, m in models.items() if name.endswith(f".{resource.kind}"))
        compare(schema_of(resource), model, models, resource.kind)
    assert wrong == {}
