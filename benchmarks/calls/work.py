"""The objects on the server, and the calls that are timed on them."""

import json
from collections.abc import Callable
from typing import NamedTuple

from kubernetes_asyncio import client

from tests import population
from tests.support import create_crd

NODES, PODS, EVENTS, NAMESPACES = 10, 1000, 100, 2
# The first pod, and those that have its owner.
POD = population.varied_pod(0, NODES, NAMESPACES)[0]["metadata"]
ON_NODE = {"field_selector": "spec.nodeName=node-0"}
FEW_PODS = {"label_selector": f"app={POD['labels']['app']}", **ON_NODE}
WIDGETS = "example.com", "v1", "team-0", "widgets"


class Work(NamedTuple):
    """One kind of call. Each function takes `Apis`, and its result is then given to `read`."""

    call: Callable
    read: Callable
    lister: Callable | None = None
    """The same read from listers."""
    callers: int = 1
    is_crowded: bool = False
    """Whether another thread computes all the while."""
    is_live: bool = False


def _pod(pod):
    return pod.metadata.name, pod.status.phase, pod.spec.containers[0].image


def _items(listed):
    return listed if isinstance(listed, list) else listed.items


def _pods(listed):
    return [(pod.metadata.name, pod.status.phase) for pod in _items(listed)]


GET = Work(
    lambda apis: apis.core.read_namespaced_pod(POD["name"], "team-0"),
    _pod,
    lambda apis: apis.listers["pods"].get(POD["name"], "team-0"),
)
ONE_NODE = Work(
    lambda apis: apis.core.list_pod_for_all_namespaces(**ON_NODE),
    _pods,
    lambda apis: apis.listers["pods"].list(**ON_NODE),
)
GETS = {
    "Get a pod": GET,
    "Get, from 200 callers": GET._replace(callers=200, lister=None),
    "Get, beside a busy thread": GET._replace(is_crowded=True),
    "Get, from 200 beside it": GET._replace(callers=200, is_crowded=True, lister=None),
}
LIVE = {
    "Get a Secret, live": Work(
        lambda apis: apis.core.read_namespaced_secret("secret-0", "team-0"),
        lambda secret: secret.data,
        is_live=True,
    ),
    "Patch a Namespace": Work(
        lambda apis: apis.core.patch_namespace("default", {"metadata": {}}),
        lambda namespace: namespace.metadata.name,
        is_live=True,
    ),
}
WORK = {
    **GETS,
    "Get a resource of 200 kB": Work(
        lambda apis: apis.custom.get_namespaced_custom_object(*WIDGETS, "large"),
        lambda widget: len(widget["spec"]),
        lambda apis: apis.listers["widgets"].get("large", "team-0"),
    ),
    "List 5 pods": Work(
        lambda apis: apis.core.list_namespaced_pod("team-0", **FEW_PODS),
        _pods,
        lambda apis: apis.listers["pods"].list("team-0", **FEW_PODS),
    ),
    "List a node's 100 pods": ONE_NODE,
    "The same, reading images": ONE_NODE._replace(read=lambda pods: [*map(_pod, _items(pods))]),
    "A first page of 20": Work(
        lambda apis: apis.core.list_namespaced_pod("team-0", limit=20), _pods
    ),
    "List 100 Events": Work(
        lambda apis: apis.core.list_namespaced_event("team-0"),
        lambda events: [(each.reason, each.message) for each in _items(events)],
        lambda apis: apis.listers["events"].list("team-0"),
    ),
    "Watch those, to the last": Work(lambda apis: apis.watch_events(EVENTS), lambda names: names),
    **LIVE,
}


async def fill(configuration):
    sizes = {"nodes": NODES, "pods": PODS, "namespaces": NAMESPACES}
    await population.populate(configuration, **sizes, make_pod=population.varied_pod)
    parts = (population.widget(number, 1)["spec"] for number in range(250))
    large = population.widget(0, 1) | {"metadata": {"name": "large"}}
    large["spec"] = {f"part{number}": part for number, part in enumerate(parts)}
    assert len(json.dumps(large)) > 200_000
    async with client.ApiClient(configuration) as api:
        await create_crd(api, "example.com")
        await population.send(api, "POST", "/apis/example.com/v1/namespaces/team-0/widgets", large)
        where = "/api/v1/namespaces/team-0"
        await population.send(api, "POST", f"{where}/secrets", population.secret(0, 1))
        for number in range(EVENTS):
            await population.send(api, "POST", f"{where}/events", _event(number))


def _event(number):
    return {
        "metadata": {"name": f"event-{number:03}"},
        "involvedObject": {"kind": "Pod", "namespace": "team-0", "name": f"pod-{number}"},
        "reason": ("Scheduled", "Pulled", "Started")[number % 3],
        "message": f"Something happened to pod-{number}",
        "lastTimestamp": "2026-03-10T10:00:00Z",
    }
