"""The mistakes that manifests commonly have, and the oddities that are nevertheless valid."""

import pytest

from kcache.testing.apiserver.resources import BUILT_IN_VERSIONS
from tests.conformance.samples import claim, job, make, pod, workload

RBAC, NETWORKING = "rbac.authorization.k8s.io/v1", "networking.k8s.io/v1"
MOUNT = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
TARGET = {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "a"}}
ROLE_REF = {"kind": "ClusterRole", "name": "view"}


def container(**fields):
    return pod(containers=[{"name": "main", "image": "app:1", **fields}])


def service(*ports, **spec):
    return make("v1", "Service", "a", spec={"ports": list(ports or [{"port": 80}]), **spec})


def cron_job(schedule="*/5 * * * *", **pod_spec):
    template = {"spec": {"template": {"spec": pod(**pod_spec)["spec"]}}}
    return make("batch/v1", "CronJob", "a", spec={"schedule": schedule, "jobTemplate": template})


def stateful_set(template):
    mounting = {"containers": container(**MOUNT)["spec"]["containers"]}
    return workload("StatefulSet", pod_spec=mounting, volumeClaimTemplates=[template])


def ingress(host="*.example.com", **path):
    path = {
        "pathType": "Prefix",
        "backend": {"service": {"name": "s", "port": {"name": "h"}}},
    } | path
    rules = [{"host": host, "http": {"paths": [path]}}]
    return make(NETWORKING, "Ingress", "a", spec={"rules": rules})


def autoscaler(**spec):
    return make("autoscaling/v2", "HorizontalPodAutoscaler", "a", spec=TARGET | spec)


def webhook(**fields):
    hook = {"name": "a.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hook["clientConfig"] = {"service": {"namespace": "absent", "name": "absent"}}
    version = "admissionregistration.k8s.io/v1"
    return make(version, "ValidatingWebhookConfiguration", "a", webhooks=[hook | fields])


def try_out(api, body):
    kind = body["apiVersion"], body["kind"]
    resource = next(each for each in BUILT_IN_VERSIONS if (each.api_version, each.kind) == kind)
    return api.post(resource.path(api.namespace), body, dryRun="All", fieldValidation="Strict")


# Each with a word that both servers have in their refusal.
MISTAKES = [
    (container(imagePullPolicy="always"), "imagePullPolicy"),
    (container(ports=[{"containerPort": 80, "name": "prometheus-metrics"}]), "15 characters"),
    (container(ports=[{"containerPort": 80, "protocol": "HTTP"}]), "protocol"),
    (container(env=[{"name": "A", "value": "1", "valueFrom": {"fieldRef": {}}}]), "valueFrom"),
    (container(env=[{"name": "A", "valueFrom": {"secretKeyRef": {"key": "k"}}}]), "name"),
    (container(env=[{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "name"}}}]), "fieldPath"),
    (container(readinessProbe={"periodSeconds": 5}), "readinessProbe"),
    (container(livenessProbe={"tcpSocket": {"port": "8080"}}), "port"),
    (container(resources={"limits": {"gpu": 1}}), "gpu"),
    (container(resources={"limits": {"cpu": ""}}), "quantities must match"),
    (container(**MOUNT), "Not found"),
    (pod(volumes=[{"name": "a.b", "emptyDir": {}}]), "volumes[0].name"),
    (pod(volumes=[{"name": "a", "emptyDir": {}, "configMap": {"name": "a"}}]), "Forbidden"),
    (
        pod(volumes=[{"name": "a", "secret": {"secretName": "a", "defaultMode": 644}}]),
        "defaultMode",
    ),
    (pod(tolerations=[{"key": "a", "operator": "Exists", "value": "b"}]), "Exists"),
    (pod(runtimeClassName="absent"), "RuntimeClass"),
    (workload(strategy={"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 0}}), "may not be 0"),
    (workload(strategy={"rollingUpdate": {"maxSurge": "1"}}), "maxSurge"),
    (stateful_set(claim("other")), "Not found"),
    (stateful_set(claim("data", accessModes=[])), "accessModes"),
    (job(backoffLimit=-1), "backoffLimit"),
    (job(selector={"matchLabels": {"controller-uid": "old"}}), "not auto-generated"),
    (cron_job(), "restartPolicy"),
    (cron_job("0 0 * * * *", restartPolicy="Never"), "schedule"),
    (autoscaler(minReplicas=3, maxReplicas=2), "maxReplicas"),
    (service(type="Loadbalancer"), "spec.type"),
    (service({"port": 80, "nodePort": 30080}), "nodePort"),
    (service({"port": 80, "name": "a"}, {"port": 80, "name": "b"}), "Duplicate"),
    (ingress(path="api"), "absolute"),
    (ingress("https://example.com", path="/"), "host"),
    (make("v1", "Secret", "a", data={"password": "not base64"}), "base64"),
    (make(RBAC, "Role", "a", rules=[{"verbs": ["get"], "resources": ["pods"]}]), "apiGroups"),
    (
        make(RBAC, "ClusterRoleBinding", "a", roleRef=ROLE_REF)
        | {"subjects": [{"kind": "ServiceAccount", "name": "a"}]},
        "namespace",
    ),
    (webhook(name="hook"), "three segments"),
    (webhook(sideEffects="Unknown"), "sideEffects"),
]
METRIC = {"metric": {"name": "queue"}, "target": {"type": "Value", "value": 10}}
VALID = [
    container(env=[{"name": "a.b-c"}, {"name": "a.b-c", "value": ""}]),
    container(livenessProbe={"httpGet": {"port": 80, "httpHeaders": [{"name": "A", "value": ""}]}}),
    container(resources={"limits": {"cpu": 0.5, "example.com/gpu": 1}}),
    pod(tolerations=[{"operator": "Exists"}], volumes=[{"name": "a"}]),
    stateful_set(claim("data")),
    cron_job("0 9-17/2 1,15 JAN-jun mon", restartPolicy="Never"),
    autoscaler(maxReplicas=2, metrics=[{"type": "External", "external": METRIC}]),
    service({"port": 53, "name": "a"}, {"port": 53, "name": "b", "protocol": "UDP"}),
    service({"port": 80, "targetPort": ""}),
    ingress(path="/"),
    webhook(),
    make("v1", "Secret", "a", data={"wrapped": "YWJj\nZGVm\n", "empty": ""}),
    make("v1", "LimitRange", "a", spec={"limits": [{"type": "Container", "max": {"cpu": 2}}]}),
    make(RBAC, "ClusterRole", "a:b", rules=[{"verbs": ["get"], "nonResourceURLs": ["/metrics"]}]),
]


@pytest.mark.parametrize(("body", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_common_mistake_is_refused(api, body, words):
    reply = try_out(api, body)
    assert 400 <= reply.status < 500 and words in reply["message"]


@pytest.mark.parametrize("body", VALID, ids=lambda body: body["kind"])
def test_what_is_valid_is_accepted(api, body):
    assert try_out(api, body).ok


@pytest.mark.parametrize(
    ("version", "query", "status"), [("0", {}, 201), ("7", {}, 500), ("7", {"dryRun": "All"}, 201)]
)
def test_a_create_that_carries_a_version(api, version, query, status):
    assert api.post("pods", pod(meta={"resourceVersion": version}), **query).status == status


def test_autoscalers_are_the_same_objects_in_both_versions(api):
    v1, v2 = (
        f"/apis/autoscaling/{version}/namespaces/{api.namespace}/horizontalpodautoscalers"
        for version in ("v1", "v2")
    )
    external = {
        "type": "External",
        "external": METRIC | {"target": {"type": "Value", "value": "1"}},
    }
    assert api.post(v2, autoscaler(maxReplicas=2, metrics=[external])).ok
    changed = api.patch(f"{v1}/a", {"spec": {"targetCPUUtilizationPercentage": 70}}).ok
    assert changed["spec"]["targetCPUUtilizationPercentage"] == 70
    stored = api.get(f"{v2}/a").ok
    assert stored["spec"]["metrics"][0] == external and "annotations" not in stored["metadata"]
    assert stored["spec"]["metrics"][1]["resource"]["target"]["averageUtilization"] == 70


def test_subresources_change_their_own_part_of_a_pod(api):
    def sized(cpu):
        return container(resources={"requests": {"cpu": cpu}})["spec"]["containers"]

    assert api.post("pods", pod(containers=sized("1"))).ok
    change = {"containers": sized("2"), "ephemeralContainers": [{"name": "debug", "image": "a"}]}
    assert api.patch("pods/a", {"spec": change}).status == 422
    spec = api.patch("pods/a/ephemeralcontainers", {"spec": change})["spec"]
    assert spec["ephemeralContainers"][0]["name"] == "debug"
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "1"}
    spec = api.patch("pods/a/resize", {"spec": {"containers": sized("2")}})["spec"]
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "2"}


def test_the_log_of_a_pod_that_has_no_node(api):
    two = [{"name": name, "image": "app:1"} for name in "xy"]
    assert api.get("pods/a/log").refusal == (404, "NotFound")
    assert api.post("pods", pod(containers=two)).ok
    assert api.get("pods/a/log", container="x").status == 204
    assert "choose one of: [x y]" in api.get("pods/a/log")["message"]
    assert api.get("pods/a/log", container="z")["message"] == "container z is not valid for pod a"
