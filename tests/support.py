"""What the tests of informers and of the client share."""

import asyncio
import contextlib
import json
import time
import uuid

import pytest
from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException

import kcache
from kcache.util.backoff import Backoff
from tests.population import send
from tests.proxy import Proxy

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
MERGE = "application/merge-patch+json"


async def until(condition, timeout=60):
    """Wait for a plain or async condition."""
    deadline = time.monotonic() + timeout
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


def config_map(name, labels=None, *, finalizers=None, **data):
    metadata = {"name": name, "labels": labels, "finalizers": finalizers}
    return {"metadata": {key: value for key, value in metadata.items() if value}, "data": data}


def pod(name, labels=None, **spec):
    containers = [{"name": "main", "image": "registry.example/main"}]
    return {
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"containers": containers, **spec},
    }


def names(objects):
    objects = getattr(objects, "items", objects)
    return [o["metadata"]["name"] if isinstance(o, dict) else o.metadata.name for o in objects]


def status(code, reason, message="from the test"):
    return {"kind": "Status", "status": "Failure", "code": code} | {
        "reason": reason,
        "message": message,
    }


def is_watch(request):
    return request.verb == "watch"


def event(kind, item):
    return json.dumps({"type": kind, "object": item}).encode() + b"\n"


def is_resuming(request):
    return is_watch(request) and "resourceVersion" in request.query


def is_streaming_list(request):
    return "sendInitialEvents" in request.query


def is_list(plural):
    return lambda request: request.verb == "list" and request.path.endswith(f"/{plural}")


def new_group():
    return f"g{uuid.uuid4().hex[:8]}.example.com"


async def create_crd(api, group, *, scope="Namespaced", list_kind=None, selectable=()):
    """Make `widgets.GROUP`, and wait until it is served and discoverable."""
    text = {"type": "string"}
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"type": "object", "properties": {"spec": spec | {"properties": {"color": text}}}}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    if selectable:
        version["selectableFields"] = [{"jsonPath": path} for path in selectable]
    kinds = {"plural": "widgets", "kind": "Widget", "listKind": list_kind or "WidgetList"}
    definition = {"group": group, "scope": scope, "names": kinds, "versions": [version]}
    await send(api, "POST", CRDS, {"metadata": {"name": f"widgets.{group}"}, "spec": definition})

    async def is_served():
        with contextlib.suppress(ApiException):
            await send(api, "GET", f"/apis/{group}/v1/widgets")
            async with kcache.ApiClient(api.configuration, discovery_cache=None) as other:
                return await other.discovery.resolve(f"widgets.{group}")

    await until(is_served)


def widget(group, name, labels=None, **spec):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": f"{group}/v1", "kind": "Widget", "metadata": metadata, "spec": spec}


class Replay:
    """Rebuilds a store from a subscription's events, and checks that each makes sense."""

    def __init__(self, informer, **options):
        self.objects = {}
        self.events = []
        self.errors = []
        self.faults = []
        self.subscription = informer.add_handler(
            on_add=lambda each: self._take("ADDED", each),
            on_update=lambda each: self._take("MODIFIED", each),
            on_delete=lambda each: self._take("DELETED", each),
            on_error=self.errors.append,
            **options,
        )

    def _take(self, change, item):
        if not isinstance(item, dict):
            item = {"metadata": item.metadata.to_dict(serialize=True)}
        metadata = item["metadata"]
        name, before = metadata["name"], self.objects.get(metadata["name"])
        if (before is None) != (change == "ADDED") or (before and before[0] != metadata["uid"]):
            self.faults.append((change, name, before))
        self.events.append((change, name))
        self.objects[name] = metadata["uid"], metadata["resourceVersion"]
        if change == "DELETED":
            del self.objects[name]


def identities(objects):
    """Models or dicts, in the form of `Replay.objects`."""
    found = [
        each["metadata"] if isinstance(each, dict) else each.metadata.to_dict(serialize=True)
        for each in objects
    ]
    return {each["name"]: (each["uid"], each["resourceVersion"]) for each in found}


@pytest.fixture
async def proxy(cluster):
    async with Proxy(cluster.configuration_for("admin")) as running:
        yield running


@pytest.fixture
async def stock(cluster):
    """The stock client, straight to the server: another process, as far as kcache can tell."""
    async with client.ApiClient(cluster.configuration_for("admin")) as api:
        yield api


@pytest.fixture
def other(stock):
    return client.CoreV1Api(stock)


@pytest.fixture
async def connect(proxy):
    """Makes kcache clients that go through the proxy, and closes them after the test."""
    async with contextlib.AsyncExitStack() as stack:

        def make(configuration=None, *, kind=kcache.ApiClient, **options):
            routed = proxy.route(configuration or proxy.upstream)
            api = kind(routed, **{"discovery_cache": None} | options)
            stack.push_async_callback(api.close)
            return api

        yield make


@pytest.fixture
def quick(monkeypatch):
    """Shortens kcache's pauses, so that tests of recovery do not take their real time."""
    monkeypatch.setattr("kcache.informers.failures.RECONNECT", Backoff(0.01, 0.05))
    monkeypatch.setattr("kcache.informers.failures.REFUSAL_LIFE", 0.0)
    monkeypatch.setattr("kcache.informers.catch_up.WAIT_TIMEOUT", 0.02)


@pytest.fixture
def patient(monkeypatch):
    """Reads wait for the cache however slow the machine is, so that hits can be counted on."""
    monkeypatch.setattr("kcache.informers.catch_up.WAIT_TIMEOUT", 30)
