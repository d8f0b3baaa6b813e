"""Small valid objects."""

CONTAINERS = [{"name": "main", "image": "app:1"}]
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def make(api_version, kind, name, *, meta=None, **fields):
    metadata = {"name": name, **(meta or {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def config_map(name="a", data=None, **meta):
    return make("v1", "ConfigMap", name, meta=meta, data=data or {"k": "v"})


def pod(name="a", *, meta=None, **spec):
    return make("v1", "Pod", name, meta=meta, spec={"containers": CONTAINERS, **spec})


def node(name, **spec):
    return make("v1", "Node", name, spec=spec)


def workload(kind="Deployment", name="a", *, pod_spec=None, **spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": pod(**pod_spec or {})["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template, **spec}
    return make("apps/v1", kind, name, spec=spec)


def job(name="a", **spec):
    template = {"spec": pod(restartPolicy="Never")["spec"]}
    return make("batch/v1", "Job", name, spec={"template": template, **spec})


def budget(name="a", *, app="a", **spec):
    spec = {"selector": {"matchLabels": {"app": app}}, **(spec or {"minAvailable": 1})}
    return make("policy/v1", "PodDisruptionBudget", name, spec=spec)


def eviction(name="a", **options):
    return make("policy/v1", "Eviction", name, deleteOptions=options)


def secret(kind, data):
    return make("v1", "Secret", "a", type=f"kubernetes.io/{kind}", stringData=data)


def storage(size):
    return {"resources": {"requests": {"storage": size}}}


def claim(name="a", **spec):
    spec = {"accessModes": ["ReadWriteOnce"], **storage("1Gi"), **spec}
    return make("v1", "PersistentVolumeClaim", name, spec=spec)


def definition(group="example.com", *, schema=None, scope="Namespaced", **version):
    schema = schema or {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"plural": "widgets", "kind": "Widget"}
    spec = {"group": group, "scope": scope, "names": names, "versions": [served | version]}
    name = f"widgets.{group}"
    return make("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec)


def owned_by(owner, **flags):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"ownerReferences": [reference | flags]}
