"""Discovery endpoints for a simulated transport, in each format that servers have used."""

import asyncio
import contextlib
import json
import zlib
from urllib.parse import urlsplit

from kcache import Discovery, Throttle
from kcache.util.tasks import Tasks
from tests.transport.simulation import connected, now, request, response

FORMATS = ["v2", "v2beta1", "legacy"]


class Server:
    """Serves discovery. `sleep` is that of the tasks under test."""

    def __init__(self, format="v2", sleep=asyncio.sleep):
        self.sleep = sleep
        self.format = format
        self.apis = {}
        self.broken = set()
        self.hanging = set()
        self.version = {"major": "1", "minor": "34", "gitVersion": "v1.34.3"}
        self.fault = None
        self.seen = []
        self.in_flight = self.most_in_flight = 0
        self.add("v1", "Pod", short=["po"], categories=["all"])
        self.add("v1", "Node", namespaced=False)
        self.add("v1", "Event")
        self.add("apps/v1", "Deployment", short=["deploy"], categories=["all"])
        self.add("events.k8s.io/v1", "Event")
        self.add("autoscaling/v2", "HorizontalPodAutoscaler", short=["hpa"])
        self.add("autoscaling/v1", "HorizontalPodAutoscaler", short=["hpa"])
        self.add("networking.k8s.io/v1", "Ingress", plural="ingresses")
        self.add("networking.k8s.io/v1", "IPAddress", plural="ipaddresses", short=["ip"])
        self.add("coordination.k8s.io/v1", "Lease")
        self.add("apiextensions.k8s.io/v1", "CustomResourceDefinition", short=["crd"])
        self.add("metrics.k8s.io/v1beta1", "PodMetrics", plural="pods")
        self.add("example.com/v1", "Widget", short=["wd"])
        self.add("example.com/v1", "Deployment")
        self.add("example.com/v1", "Gadget")
        self.add("example.com/v1", "IP")
        self.add("example.com/v1beta1", "Widget")
        self.add("example.com/v1beta1", "Relic")
        self.add("other.io/v1", "Gadget")

    def add(self, api, kind, *, plural=None, short=None, categories=None, namespaced=True):
        self.apis.setdefault(api, []).append(
            {
                "name": plural or f"{kind.lower()}s",
                "kind": kind,
                "namespaced": namespaced,
                "verbs": ["get", "list"],
                "shortNames": short,
                "categories": categories,
            }
        )

    @property
    def paths(self):
        return [path for path, _ in self.seen]

    async def __call__(self, request):
        path = urlsplit(request.url).path
        # Made first, so that what changes while a reply travels is not in it.
        reply = self.fault(path) if self.fault else self._answer(path, request.headers)
        self.seen.append((path, reply.status))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await self.sleep(3600 if path in self.hanging else 0.002)
        finally:
            self.in_flight -= 1
        return reply

    def _answer(self, path, headers):
        if path == "/version":
            return response(200, self.version)
        if path in ("/api", "/apis"):
            return self._root(path, headers)
        api = path.split("/", 2)[2]
        if api in self.broken:
            return response(503, b"service unavailable")
        if api not in self.apis:
            return response(404, b"404 page not found")
        return response(200, {"groupVersion": api, "resources": self.apis[api]})

    def _root(self, path, headers):
        groups = {}
        for api in self.apis:
            group, _, version = api.rpartition("/")
            if bool(group) == (path == "/apis"):
                groups.setdefault(group, []).append(self._version(api, version))
        if f";v={self.format};" in headers["Accept"]:
            items = [{"metadata": {"name": g}, "versions": v} for g, v in groups.items()]
            body = json.dumps({"kind": "APIGroupDiscoveryList", "items": items}).encode()
            etag = f'"{zlib.crc32(body)}"'
            if headers.get("If-None-Match") == etag:
                return response(304, b"")
            return response(200, body, {"ETag": etag})
        if path == "/api":
            return response(200, {"kind": "APIVersions", "versions": ["v1"]})
        names = {g: [{"version": each["version"]} for each in v] for g, v in groups.items()}
        listed = [
            {"name": g, "versions": v[::-1], "preferredVersion": v[0]} for g, v in names.items()
        ]
        return response(200, {"kind": "APIGroupList", "groups": listed})

    def _version(self, api, version):
        if api in self.broken:
            return {"version": version, "freshness": "Stale"}
        resources = [
            {
                "resource": each["name"],
                "responseKind": {"kind": each["kind"]},
                "scope": "Namespaced" if each["namespaced"] else "Cluster",
            }
            | {key: each[key] for key in ("verbs", "shortNames", "categories")}
            for each in self.apis[api]
        ]
        return {"version": version, "resources": resources, "freshness": "Current"}


async def document(discovery, path, **fields):
    """What the cache answers a DynamicClient; None if it leaves that to the server."""
    reply = await discovery.answer(request("GET", path, **{"buffered": False} | fields))
    return reply and json.loads(reply.body)


@contextlib.asynccontextmanager
async def discovering(server, folder=None, **route):
    """A Discovery of this server. `server.backend` is what leads there."""
    tasks = Tasks()
    # A ceiling so low that any request held by it would show.
    async with connected(server, tasks, throttle=Throttle(qps=0.001)) as (transport, _):
        server.backend = transport.backend
        server.backend.settings.update(route)
        yield Discovery(transport, tasks, cache_folder=folder)


@contextlib.asynccontextmanager
async def budgeted(*budgets, server=None, serve=None, informer=None):
    """A transport with discovery, and the list of the other requests that it sends."""
    discovery, sent = server or Server(), []

    async def route(request):
        if request.target is None and request.is_read:
            return await discovery(request)
        sent.append((request, now()))
        return await serve(request) if serve else response()

    options = {"write_budgets": budgets, "throttle": Throttle(), "informer": informer}
    options["resolve"] = lambda name: names.resolve(name)
    tasks = Tasks()
    async with connected(route, tasks, **options) as (transport, _):
        names = Discovery(transport, tasks, cache_folder=None)
        yield transport, sent
