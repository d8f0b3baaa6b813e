"""The kubectl and helm steps that the fake must pass, here through the proxy."""

import re

import pytest

from kcache.testing import ControlPlane
from tests.conformance.samples import config_map, pod, workload
from tests.conformance.wire import eventually
from tests.run.running import running
from tests.testing import test_clients as steps
from tests.testing.test_clients import (  # noqa: F401
    helm,
    kubectl,
    test_helm_installs_upgrades_and_uninstalls,
    test_kubectl_applies_a_list_reads_logs_and_asks_about_rights,
    test_kubectl_create_sends_protobuf_that_means_what_its_json_does,
    test_kubectl_creates_from_files_and_validates,
    test_kubectl_drains,
    test_kubectl_manages_a_deployment,
    test_kubectl_watches,
)

# Named, since so few reads would earn no cache.
CACHED = "auto,configmaps,crds,deployments,namespaces,nodes,pods,replicasets,secrets,services"


@pytest.fixture
def kubeconfig(fake_apiserver):
    with running(fake_apiserver.kubeconfig, KCACHE=CACHED) as tree:
        eventually(lambda: tree.is_hit("/api/v1/pods"))
        yield tree.environment["KUBECONFIG"]


READS = [
    "get deploy,cm,pod -o json",
    "get deploy a -o yaml",
    "get configmaps --chunk-size=1 -o name",
    "get configmaps -l a=b -o json",
    "get pod absent",
    "get pod absent -o json",
    "get pods -o custom-columns=NAME:.metadata.name,VERSION:.metadata.resourceVersion",
    "describe configmap a",
    "wait --for=jsonpath={.data.k}=v configmap/a",
    "api-resources",
    "explain pod.spec.nodeName",
    "auth whoami",
    "--as=alice get pods",
    "get --raw /api/v1",
    "version",
]


@pytest.mark.real
def test_the_same_steps_and_output_on_the_real_server(tmp_path):
    with ControlPlane() as plane, running(plane.kubeconfig, KCACHE=CACHED) as tree:
        kubeconfigs = plane.kubeconfig, tree.environment["KUBECONFIG"]
        direct, proxied = map(steps.Kubectl, kubeconfigs)
        steps.test_kubectl_manages_a_deployment(proxied)
        steps.test_kubectl_creates_from_files_and_validates(proxied)
        for document in (workload(), config_map("a"), config_map("b"), pod()):
            proxied("create -f -", document)
        for line in READS:
            outcomes = [vars(each.run(line)) | {"args": line} for each in (direct, proxied)]
            assert outcomes[0] == outcomes[1]
        eventually(lambda: tree.is_hit("/apis/apps/v1/deployments"))

        def release(kubeconfig):
            run, chart = steps.helm_for(kubeconfig, tmp_path), tmp_path / "web"
            run("create", chart)
            said = [
                run("install", "web", chart),
                run("upgrade", "web", chart, "--set=replicaCount=2"),
            ]
            said += [run("rollback", "web", "1"), run("get", "manifest", "web")]
            said += [direct("get deploy,service,secret -o name"), run("uninstall", "web")]
            return re.sub("LAST DEPLOYED.*", "", "".join(said))

        assert release(kubeconfigs[0]) == release(kubeconfigs[1])
