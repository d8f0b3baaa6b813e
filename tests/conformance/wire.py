"""A bare HTTP client, so that tests see exactly what a server sends."""

import contextlib
import functools
import http.client
import json
import ssl
import time
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
APPLY = "application/apply-patch+yaml"

_GROUPS = {
    **dict.fromkeys(["deployments", "replicasets", "statefulsets", "daemonsets"], "apps/v1"),
    **dict.fromkeys(["jobs", "cronjobs"], "batch/v1"),
    **dict.fromkeys(["roles", "rolebindings"], "rbac.authorization.k8s.io/v1"),
    "poddisruptionbudgets": "policy/v1",
    "leases": "coordination.k8s.io/v1",
}
_trusting = functools.cache(lambda authority: ssl.create_default_context(cafile=authority))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @functools.cached_property
    def body(self):
        return json.loads(self.data)

    def __getitem__(self, key):
        return self.body[key]

    @property
    def ok(self):
        assert self.status < 300, self.data
        return self.body

    @property
    def refusal(self):
        return self.status, self.body.get("reason")

    @property
    def names(self):
        return [item["metadata"]["name"] for item in self.ok["items"]]

    @property
    def version(self):
        return self.ok["metadata"]["resourceVersion"]

    @property
    def fields(self):
        """The fields that a 422 complains of."""
        assert self.refusal == (422, "Invalid"), self.data
        return {cause["field"] for cause in self["details"]["causes"]}


class Events:
    def __init__(self, response):
        self.response = response

    def take(self, count):
        events = [json.loads(self.response.readline()) for _ in range(count)]
        return [(event["type"], event["object"]) for event in events]

    def rest(self):
        """All that comes before a clean end."""
        events = map(json.loads, self.response.read().splitlines())
        return [(event["type"], event["object"]) for event in events]


class Wire:
    """A path that does not begin with `/` is within the namespace: `pods/a/status`."""

    def __init__(self, configuration, namespace):
        self.configuration = configuration
        self.namespace = namespace

    def get(self, path, **query):
        return self.send("GET", path, **query)

    def post(self, path, body, **query):
        return self.send("POST", path, body, **query)

    def put(self, path, body, **query):
        return self.send("PUT", path, body, **query)

    def patch(self, path, body, content_type=MERGE, **query):
        return self.send("PATCH", path, body, headers={"Content-Type": content_type}, **query)

    def apply(self, path, body, manager="me", **query):
        return self.patch(path, body, APPLY, fieldManager=manager, **query)

    def delete(self, path, body=None, **query):
        return self.send("DELETE", path, body, **query)

    def terminate_namespace(self):
        assert self.delete(f"/api/v1/namespaces/{self.namespace}").ok
        probe = {"metadata": {"name": "probe"}}
        eventually(lambda: self.post("configmaps", probe, dryRun="All").status == 403)

    def send(self, method, path, body=None, **options):
        with self.open(method, path, body, **options) as response:
            return Reply(response.status, response.headers, response.read())

    @contextlib.contextmanager
    def watch(self, path, *, headers=None, **query):
        query.setdefault("resourceVersion", "0")
        with self.open("GET", path, headers=headers, watch="true", **query) as response:
            assert response.status == 200, response.read()
            yield Events(response)

    @contextlib.contextmanager
    def open(self, method, path, body=None, *, headers=None, **query):
        address = urlsplit(self.configuration.host)
        if address.scheme == "https":
            context = _trusting(self.configuration.ssl_ca_cert)
            connection = http.client.HTTPSConnection(address.netloc, context=context, timeout=60)
        else:
            connection = http.client.HTTPConnection(address.netloc, timeout=60)
        if not path.startswith("/"):
            group = _GROUPS.get(path.split("/")[0])
            path = f"{f'/apis/{group}' if group else '/api/v1'}/namespaces/{self.namespace}/{path}"
        token = self.configuration.api_key["BearerToken"]
        defaults = {
            "Authorization": token,
            "Content-Type": "application/json",
            "User-Agent": "wire",
        }
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(connection):
            connection.request(
                method, f"{path}?{urlencode(query)}", data, defaults | (headers or {})
            )
            with connection.getresponse() as response:
                yield response


def eventually(look, timeout=60):
    """What a real server does in the background."""
    deadline = time.monotonic() + timeout
    while not (found := look()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found
