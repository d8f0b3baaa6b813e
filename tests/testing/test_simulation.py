import pytest
from kubernetes_asyncio.client import ApiException

from tests.conformance.samples import (
    budget,
    claim,
    config_map,
    eviction,
    job,
    make,
    node,
    owned_by,
    pod,
    workload,
)


@pytest.fixture
def objects(fake_apiserver):
    fake_apiserver.simulate()
    fake_apiserver.objects.seed(node("n1"), node("n2"))
    return fake_apiserver.objects


def placement(objects):
    return sorted((p["spec"].get("nodeName", ""), p["status"]["phase"]) for p in objects.list("po"))


def cordon(objects, name, on=True):
    objects.patch("node", name, body={"spec": {"unschedulable": on}})


def evict(wire, name):
    return wire.post(f"pods/{name}/eviction", eviction(name)).status


def test_a_deployment_gets_running_pods_spread_over_nodes(objects):
    objects.create(workload(replicas=4))
    assert placement(objects) == [("n1", "Running")] * 2 + [("n2", "Running")] * 2
    assert objects.get("deploy", "a")["status"]["availableReplicas"] == 4
    objects.patch("deploy", "a", body={"spec": {"replicas": 1}})
    assert len(objects.list("pods")) == 1
    objects.delete("deploy", "a")
    assert objects.list("pods") == objects.list("rs") == []


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "DaemonSet"])
def test_a_new_template_replaces_the_pods(objects, kind):
    objects.create(workload(kind, **({} if kind == "DaemonSet" else {"replicas": 2})))
    change = {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "app:2"}
    objects.patch(kind, "a", body=[change])
    assert [each["spec"]["containers"][0]["image"] for each in objects.list("po")] == ["app:2"] * 2


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_seeded_workload_keeps_its_pods_when_it_gains_defaults(objects, kind):
    objects.seed(workload(kind, replicas=2))
    before = objects.list("pods")
    assert (
        objects.patch(kind, "a", body={"spec": {"minReadySeconds": 1}})["status"]["readyReplicas"]
        == 2
    )
    assert objects.list("pods") == before


def test_pods_wait_for_a_node_that_they_fit(objects):
    objects.patch("node", "n1", body={"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}})
    cordon(objects, "n2")
    objects.create(pod("plain"))
    objects.create(pod("picky", nodeSelector={"disk": "ssd"}))
    objects.create(pod("tolerant", tolerations=[{"key": "k", "operator": "Exists"}]))
    assert placement(objects) == [("", "Pending"), ("", "Pending"), ("n1", "Running")]
    cordon(objects, "n2", False)
    assert placement(objects) == [("", "Pending"), ("n1", "Running"), ("n2", "Running")]


def test_the_scheduler_and_the_kubelet_record_events(objects):
    objects.create(pod(nodeSelector={"disk": "fast"}))
    cordon(objects, "n2")
    objects.patch("node", "n1", body={"metadata": {"labels": {"disk": "fast"}}})
    objects.delete("pod", "a")
    events = objects.list("events", field_selector="involvedObject.name=a")
    events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
    assert [(each["reason"], each["count"], each["message"]) for each in events] == [
        ("FailedScheduling", 2, "0/2 nodes are available."),
        ("Scheduled", 1, "Successfully assigned default/a to n1"),
        ("Pulled", 1, 'Container image "app:1" already present on machine'),
        ("Created", 1, "Created container: main"),
        ("Started", 1, "Started container main"),
        ("Killing", 1, "Stopping container main"),
    ]


def test_a_dead_nodes_pods_stay_terminating_until_it_returns(objects):
    def set_ready(status):
        body = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
        objects.patch("node", "n1", body=body, subresource="status")

    objects.create(pod(nodeName="n1"))
    set_ready("Unknown")
    objects.delete("pod", "a")
    assert objects.get("pod", "a")["metadata"]["deletionTimestamp"]
    set_ready("True")
    assert objects.get("pod", "a") is None


def test_a_budget_holds_until_the_replacement_runs(objects, wire):
    objects.create(workload(replicas=2))
    objects.create(budget(maxUnavailable=1))
    first, second = (each["metadata"]["name"] for each in objects.list("pods"))
    cordon(objects, "n1"), cordon(objects, "n2")
    assert (evict(wire, first), evict(wire, second)) == (201, 429)
    cordon(objects, "n2", False)
    assert evict(wire, second) == 201
    assert placement(objects) == [("n2", "Running")] * 2


def test_a_budget_follows_its_pods_labels_and_their_owners_scale(objects):
    def counts():
        status = objects.get("pdb", "a")["status"]
        return status["currentHealthy"], status["expectedPods"]

    objects.create(budget(maxUnavailable="50%"))
    objects.create(workload(replicas=2))
    assert counts() == (2, 2)
    objects.patch("deploy", "a", body={"spec": {"replicas": 3}})
    assert counts() == (3, 3)
    name = objects.list("pods")[0]["metadata"]["name"]
    objects.patch("pod", name, body={"metadata": {"labels": None}})
    assert counts() == (2, 3)


@pytest.mark.parametrize(("options", "code"), [({}, 201), ({"preconditions": {"uid": "x"}}, 409)])
async def test_a_lagging_budget_recovers_from_an_eviction(
    fake_apiserver, objects, wire, options, code
):
    objects.create(workload("StatefulSet"))
    objects.create(budget(maxUnavailable=1))
    fake_apiserver.simulate(delays={"budget": 0.01, "disruption": 0.02 if options else 3600})
    assert wire.post("pods/a-0/eviction", eviction("a-0", **options)).status == code
    await objects.wait_for("pdb", "a", until=lambda it: it["status"]["disruptionsAllowed"])


async def test_delays_leave_steps_pending_and_then_complete_them(fake_apiserver, objects):
    fake_apiserver.simulate(delays={"start": 3600, "budget": 3600})
    objects.create(pod(meta={"labels": {"app": "a"}}))
    objects.create(budget())
    assert placement(objects) == [("n1", "Pending")]
    assert "observedGeneration" not in objects.get("pdb", "a")["status"]
    fake_apiserver.simulate(delays={"start": 0.01, "stop": 0.01, "budget": 0.01})
    await objects.wait_for("pdb", "a", until=lambda b: b["status"]["currentHealthy"] == 1)
    objects.delete("pod", "a")
    await objects.wait_gone("pod", "a")


async def test_a_volume_detaches_before_it_follows_its_pod(fake_apiserver, objects, wire):
    objects.create(make("storage.k8s.io/v1", "StorageClass", "fast", provisioner="csi.example.com"))
    objects.create(workload("StatefulSet", volumeClaimTemplates=[claim(storageClassName="fast")]))
    assert len(objects.get("node", "n1")["status"]["volumesAttached"]) == 1
    fake_apiserver.simulate(delays={"detach": 0.02, "attach": 0.02})
    cordon(objects, "n1")
    with wire.watch("/apis/storage.k8s.io/v1/volumeattachments") as events:
        events.take(1)
        assert evict(wire, "a-0") == 201
        seen = [(kind, each["spec"]["nodeName"]) for kind, each in events.take(3)]
    assert seen == [("DELETED", "n1"), ("ADDED", "n2"), ("MODIFIED", "n2")]
    await objects.wait_for("pod", "a-0", until=lambda p: p["status"]["phase"] == "Running")
    assert "volumesAttached" not in objects.get("node", "n1")["status"]
    fake_apiserver.simulate()
    objects.delete("pvc", "a-a-0")
    assert objects.get("pvc", "a-a-0"), "a claim in use is protected"
    objects.delete("sts", "a")
    assert objects.list("pvc") == objects.list("pv") == objects.list("volumeattachments") == []


def test_a_volume_that_never_attaches_holds_up_no_pod(objects):
    objects.seed(make("v1", "PersistentVolume", "nfs", spec={"nfs": {"server": "s", "path": "/"}}))
    objects.create(claim(volumeName="nfs"))
    objects.create(pod(volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "a"}}]))
    assert placement(objects) == [("n1", "Running")]
    assert objects.list("volumeattachments") == []


@pytest.mark.parametrize(("phase", "outcome"), [("Succeeded", "Complete"), ("Failed", "Failed")])
def test_a_job_ends_as_its_pod_does(objects, phase, outcome):
    objects.create(job(backoffLimit=0))
    (running,) = objects.list("pods")
    status = {"status": {"phase": phase}}
    objects.patch("pod", running["metadata"]["name"], body=status, subresource="status")
    assert [each["type"] for each in objects.get("job", "a")["status"]["conditions"]] == [outcome]


def test_a_dependent_lives_while_any_owner_does(objects):
    owners = [objects.create(config_map(name)) for name in "ab"]
    references = [owned_by(owner)["ownerReferences"][0] for owner in owners]
    objects.create(config_map("child", ownerReferences=references))
    objects.delete("cm", "a")
    assert objects.get("cm", "child")["metadata"]["ownerReferences"] == references[1:]
    objects.delete("cm", "b")
    assert objects.list("cm") == []


def test_an_owner_in_another_namespace_counts_as_gone(objects):
    objects.create(
        config_map("child", **owned_by(objects.create(config_map()))), namespace="kube-system"
    )
    assert objects.list("cm", "kube-system") == []


def test_orphaning_keeps_dependents(objects, wire):
    objects.create(config_map("child", **owned_by(objects.create(config_map()))))
    wire.delete("configmaps/a", propagationPolicy="Orphan")
    (child,) = objects.list("cm")
    assert "ownerReferences" not in child["metadata"]


@pytest.mark.parametrize("blocking", [True, False])
def test_foreground_deletion_waits_only_for_blocking_dependents(objects, wire, blocking):
    references = owned_by(objects.create(config_map()), blockOwnerDeletion=blocking)
    objects.create(config_map("child", finalizers=["example.com/hold"], **references))
    wire.delete("configmaps/a", propagationPolicy="Foreground")
    assert objects.get("cm", "child")["metadata"]["deletionTimestamp"]
    assert bool(objects.get("cm", "a")) == blocking
    objects.patch("cm", "child", body={"metadata": {"finalizers": None}})
    assert objects.list("cm") == []


def test_by_default_a_namespace_goes_once_its_content_has(fake_apiserver):
    objects = fake_apiserver.objects
    objects.seed(config_map("a", namespace="shop", finalizers=["example.com/hold"]))
    objects.seed(config_map("b", namespace="shop"))
    objects.delete("namespace", "shop")
    assert [each["metadata"]["name"] for each in objects.list("cm")] == ["a"]
    with pytest.raises(ApiException, match="being terminated"):
        objects.create(config_map("c", namespace="shop"))
    objects.patch("cm", "a", "shop", body={"metadata": {"finalizers": None}})
    assert objects.get("namespace", "shop") is None


def test_an_enormous_workload_is_reported_and_not_simulated(objects, caplog):
    objects.create(workload(replicas=10**9))
    assert objects.list("pods") == []
    assert "more than 5000 pods" in caplog.text


@pytest.mark.parametrize("options", [{"parts": ["kublet"]}, {"delays": {"stopp": 1}}])
def test_misspellings_are_refused(fake_apiserver, options):
    with pytest.raises(ValueError, match="there is no"):
        fake_apiserver.simulate(**options)
