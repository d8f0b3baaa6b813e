"""Objects of production size, for benchmarks and for tests on a real apiserver."""

import asyncio
import base64
import json
import random

import kcache

PODS_PER_OWNER = 50
_TOKEN_MOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_CONDITIONS = (
    "PodReadyToStartContainers",
    "Initialized",
    "Ready",
    "ContainersReady",
    "PodScheduled",
)


def _hex(rng, count):
    return f"{rng.getrandbits(4 * count):0{count}x}"


def _container(name, app, volume, settings=5):
    rng = random.Random(f"{app}/{name}")
    probe = {"httpGet": {"path": "/healthz", "port": 8080}, "initialDelaySeconds": 5}
    return {
        "name": name,
        "image": f"registry.example/{app}/{name}:1.{rng.randrange(40)}.0",
        "args": ["--listen=:8080", f"--service={app}"],
        "ports": [{"name": name, "containerPort": 8080 + len(name)}],
        "env": [{"name": f"SETTING_{n}", "value": _hex(rng, 12)} for n in range(settings)],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
        "livenessProbe": probe,
        "readinessProbe": probe,
        "volumeMounts": [{"name": volume, "mountPath": _TOKEN_MOUNT, "readOnly": True}],
    }


def pod(number, nodes, namespaces):
    """Pod `number`, as (object without status, status). All have one shape: 9 kB when stored."""
    group = number // PODS_PER_OWNER
    rng, owner = random.Random(number), random.Random(-1 - group)
    app, revision = f"app-{group}", _hex(owner, 10)
    volume = f"kube-api-access-{_hex(rng, 5)}"
    sources = [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
    reference = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-{revision}"}
    body = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{app}-{revision}-{number:06d}",
            "namespace": f"team-{group % namespaces}",
            "labels": {
                "app": app,
                "tier": ("web", "api", "batch")[group % 3],
                "pod-template-hash": revision,
            },
            "annotations": {"prometheus.io/scrape": "true", "checksum/config": _hex(owner, 64)},
            "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
        },
        "spec": {
            "nodeName": f"node-{number % nodes}",
            "serviceAccountName": "default",
            "terminationGracePeriodSeconds": 0,
            "containers": [_container(name, app, volume) for name in ("main", "sidecar")],
            "volumes": [{"name": volume, "projected": {"sources": sources}}],
        },
    }
    return body, _status(body, number, rng)


def _status(body, number, rng):
    started = f"2026-03-{rng.randint(10, 28)}T{rng.randint(10, 23)}:{rng.randint(10, 59)}:00Z"
    address = f"192.0.2.{number % 250 + 1}"
    return {
        "phase": "Running",
        "podIP": address,
        "podIPs": [{"ip": address}],
        "startTime": started,
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": started} for kind in _CONDITIONS
        ],
        "containerStatuses": [
            {
                "name": each["name"],
                "image": each["image"],
                "ready": True,
                "started": True,
                "restartCount": 0,
                "imageID": f"{each['image']}@sha256:{_hex(random.Random(each['image']), 64)}",
                "containerID": f"containerd://{_hex(rng, 64)}",
                "state": {"running": {"startedAt": started}},
            }
            for each in body["spec"]["containers"]
        ],
    }


def _word(rng):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(4, 11)))


def varied_pod(number, nodes, namespaces):
    """As `pod`, but each ten have a shape of their own, and a third have a large annotation."""
    body, _ = pod(number, nodes, namespaces)
    shape = random.Random(f"shape {number // 10}")
    spec, volume = body["spec"], body["spec"]["volumes"][0]["name"]
    spec["containers"] = []
    for position in range(shape.randint(1, 4)):
        container = _container(f"c{position}-{_word(shape)}", _word(shape), volume, settings=0)
        container["env"] = [
            {"name": f"{_word(shape)}_{_word(shape)}".upper(), "value": _word(shape)}
            for _ in range(shape.randint(0, 20))
        ]
        container["args"] = [f"--{_word(shape)}={_word(shape)}" for _ in range(shape.randint(0, 8))]
        for optional in ("livenessProbe", "readinessProbe", "ports", "resources"):
            if shape.random() < 0.4:
                del container[optional]
        spec["containers"].append(container)
    spec["volumes"] += [
        {"name": f"v{position}", "configMap": {"name": _word(shape)}}
        for position in range(shape.randint(0, 5))
    ]
    body["metadata"]["labels"] |= {_word(shape): _word(shape) for _ in range(shape.randint(0, 6))}
    if shape.random() < 1 / 3:
        settings = {_word(shape): _hex(shape, 24) for _ in range(shape.randint(50, 400))}
        body["metadata"]["annotations"]["example.com/settings"] = json.dumps(settings)
    return body, _status(body, number, random.Random(number))


def secret(number, namespaces):
    """Random data, which nothing can compress."""
    rng = random.Random(number)
    data = base64.b64encode(rng.randbytes(rng.randint(500, 8000))).decode()
    metadata = {"name": f"secret-{number}", "namespace": f"team-{number % namespaces}"}
    return {"metadata": metadata, "data": {"key": data}}


def widget(number, namespaces):
    """A custom resource with one of 50 schemas' worth of fields."""
    shape, rng = random.Random(number % 50), random.Random(number)
    spec = {
        _word(shape): {_word(shape): _hex(rng, 8) for _ in range(shape.randint(1, 8))}
        for _ in range(shape.randint(3, 15))
    }
    metadata = {"name": f"widget-{number}", "namespace": f"team-{number % namespaces}"}
    return {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": spec}


def _replica_set(member, replicas):
    labels = {key: member["metadata"]["labels"][key] for key in ("app", "pod-template-hash")}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "main", "image": "none"}]},
    }
    return {
        "metadata": {"name": member["metadata"]["ownerReferences"][0]["name"]},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    }


async def send(api, method, path, body=None, media_type="application/json"):
    """One request, with dicts in and out."""
    return await api.call_api(
        path,
        method,
        header_params={"Content-Type": media_type, "Accept": "application/json"},
        body=body,
        response_types_map={200: "object", 201: "object"},
        auth_settings=["BearerToken"],
        _return_http_data_only=True,
    )


async def in_parallel(count, work):
    numbers = iter(range(count))

    async def worker():
        for number in numbers:
            await work(number)

    await asyncio.gather(*(worker() for _ in range(16)))


async def populate(configuration, *, nodes, pods, namespaces, make_pod=pod):
    """Fill an empty server with nodes `node-N`, namespaces `team-N`, ReplicaSets and their pods."""
    async with kcache.ApiClient(configuration, cache=None, discovery_cache=None) as api:
        for n in range(namespaces):
            await send(api, "POST", "/api/v1/namespaces", {"metadata": {"name": f"team-{n}"}})
        for n in range(nodes):
            await send(api, "POST", "/api/v1/nodes", {"metadata": {"name": f"node-{n}"}})
        owners = []
        for first in range(0, pods, PODS_PER_OWNER):
            member, _ = make_pod(first, nodes, namespaces)
            path = f"/apis/apps/v1/namespaces/{member['metadata']['namespace']}/replicasets"
            owner = _replica_set(member, min(PODS_PER_OWNER, pods - first))
            owners.append((await send(api, "POST", path, owner))["metadata"]["uid"])

        async def create(number):
            body, status = make_pod(number, nodes, namespaces)
            metadata = body["metadata"]
            metadata["ownerReferences"][0]["uid"] = owners[number // PODS_PER_OWNER]
            path = f"/api/v1/namespaces/{metadata['namespace']}/pods"
            await send(api, "POST", f"{path}?fieldManager=kube-controller-manager", body)
            path = f"{path}/{metadata['name']}/status?fieldManager=kubelet"
            await send(api, "PATCH", path, {"status": status}, "application/merge-patch+json")

        await in_parallel(pods, create)
