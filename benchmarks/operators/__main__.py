"""One operator on kcache and on kopf: what it costs to bring custom resources to Ready.

    python -m benchmarks.operators [--objects 2000]

Each gets a new control plane that already holds the objects, and is measured from its start until
all are Ready and it has fallen idle. The apiserver's audit log counts its requests.
"""

import argparse
import asyncio
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kubernetes_asyncio import client

import kcache
from benchmarks.meters import memory
from benchmarks.operators.with_kcache import Page
from kcache.controller import apply, find_condition
from kcache.testing import ControlPlane

KOPF = ["-m", "kopf", "run", "--standalone", "--all-namespaces"]
OPERATORS = {
    "kcache": ["-m", "benchmarks.operators.with_kcache"],
    "kopf": [*KOPF, "-m", "benchmarks.operators.with_kopf"],
    "kopf-tuned": [*KOPF, "--quiet", "-m", "benchmarks.operators.with_kopf_tuned"],
}
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "users": ["alice"]}],
}
RBAC = "rbac.authorization.k8s.io"
BINDING = {
    "apiVersion": f"{RBAC}/v1",
    "kind": "ClusterRoleBinding",
    "metadata": {"name": "alice"},
    "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"},
    "subjects": [{"apiGroup": RBAC, "kind": "User", "name": "alice"}],
}
TIMEOUT = 900


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def prepare(api, count):
    for each in BINDING, Page.crd():
        await apply(api, each, field_manager="benchmark")
    while "pages.example.com" not in map(str, await api.discovery.resources()):
        await asyncio.sleep(0.2)
        await api.discovery.refresh()
    create = client.CustomObjectsApi(api).create_namespaced_custom_object
    pages = (Page(metadata={"name": f"p{n}"}, spec={"text": f"Page {n}"}) for n in range(count))
    await asyncio.gather(
        *(create("example.com", "v1", "default", "pages", page.to_dict()) for page in pages)
    )


async def until_ready(pages, count):
    ready = set()
    async with pages.events() as events:
        async for event in events:
            if find_condition(event.object, "Ready"):
                ready.add(event.name)
            if len(ready) == count:
                return


async def until_idle(pid):
    before = -1
    while (now := cpu_seconds(pid)) - before > 0.02:
        before = now
        await asyncio.sleep(2)


async def measure(arguments, count, folder):
    (policy := folder / "policy").write_text(json.dumps(AUDIT_POLICY))
    flags = [f"--audit-policy-file={policy}", f"--audit-log-path={folder / 'audit'}"]
    async with (
        ControlPlane(apiserver_flags=flags) as plane,
        kcache.ApiClient(plane.configuration, discovery_cache=None) as api,
        asyncio.timeout(TIMEOUT),
    ):
        await prepare(api, count)
        pages = await api.lister(Page)
        kubeconfig = json.loads(plane.kubeconfig.read_text()) | {"current-context": "alice"}
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        environment = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}
        began = time.monotonic()
        with (folder / "log").open("w") as log:
            operator = await asyncio.create_subprocess_exec(
                sys.executable, *arguments, env=environment, stdin=subprocess.DEVNULL, stderr=log
            )
        try:
            await until_ready(pages, count)
            seconds = time.monotonic() - began
            await until_idle(operator.pid)
            cost = cpu_seconds(operator.pid), memory("VmHWM", operator.pid)
        except BaseException as error:
            error.add_note((folder / "log").read_text()[-3000:])
            raise
        finally:
            operator.kill()
            await operator.wait()
        children = await api.lister("configmaps", namespace="default", raw=True)
        owners = {page.metadata.uid for page in pages.list()}
        assert all(len(children.by_index("owner", uid)) == 1 for uid in owners)
    entries = map(json.loads, (folder / "audit").read_text().splitlines())
    verbs = collections.Counter(e["verb"] for e in entries if e["stage"] == "RequestReceived")
    return seconds, *cost, verbs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=2000)
    parser.add_argument("--only", choices=OPERATORS)
    options = parser.parse_args()
    print("| Operator | Until Ready, s | CPU, s | Peak memory, MiB | Requests |")
    print("|---|---:|---:|---:|---|")
    for name in [options.only] if options.only else OPERATORS:
        with tempfile.TemporaryDirectory() as folder:
            run = measure(OPERATORS[name], options.objects, Path(folder))
            seconds, cpu, peak, verbs = asyncio.run(run)
        detail = ", ".join(f"{count:,} {verb}" for verb, count in verbs.most_common())
        print(f"| {name} | {seconds:.0f} | {cpu:.1f} | {peak:.0f} | {verbs.total():,}: {detail} |")


if __name__ == "__main__":
    main()
