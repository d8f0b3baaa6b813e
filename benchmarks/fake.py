"""The fake apiserver beside a real one: how long each takes to start, and to answer.

python -m benchmarks.fake
"""

import http.client
import json
import ssl
import statistics
import subprocess
import sys
import time
from urllib.parse import urlsplit

from benchmarks.report import duration, goals, span, table, times
from kcache.testing import ControlPlane, FakeApiServer
from tests import population

PODS = 200
COLLECTION = "/api/v1/namespaces/default/pods"
START = """
import time
began = time.perf_counter()
from kcache.testing import FakeApiServer
with FakeApiServer() as server:
    server.objects.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}})
    print(time.perf_counter() - began)
"""


def requests():
    """Each as its title, method, path and body, in an order in which they can be sent."""
    label = {"metadata": {"labels": {"changed": "yes"}}}
    paths = [f"{COLLECTION}/pod-{number}" for number in range(PODS)]
    for number in range(PODS):
        body, status = population.varied_pod(number, 10, 1)
        body["metadata"] |= {"name": f"pod-{number}", "namespace": "default", "ownerReferences": []}
        yield "Create a pod", "POST", COLLECTION, body
        yield "Patch its status", "PATCH", f"{paths[number]}/status", {"status": status}
    for path in paths:
        yield "Get it", "GET", path, None
        yield "Patch a label", "PATCH", path, label
    for number in range(30):
        selector = f"fieldSelector=spec.nodeName=node-{number % 10}"
        yield "List 20 of 200", "GET", f"{COLLECTION}?{selector}", None
        yield "List all", "GET", COLLECTION, None
    for path in paths:
        yield "Delete it", "DELETE", path, None


def sender(server):
    """A function that times a request. The client is a bare one, so that it adds little."""
    configuration, url = server.configuration, urlsplit(server.url)
    connection = http.client.HTTPConnection(url.netloc)
    if url.scheme == "https":
        trust = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        connection = http.client.HTTPSConnection(url.netloc, context=trust)

    def send(method, path, body):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": configuration.api_key["BearerToken"], "Content-Type": kind}
        payload, began = body and json.dumps(body).encode(), time.perf_counter()
        connection.request(method, path, payload, headers)
        text = (reply := connection.getresponse()).read()
        assert reply.status < 300, text
        return time.perf_counter() - began

    return send


def main():
    command = [sys.executable, "-c", START]
    start = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
    began, seconds = time.perf_counter(), {}
    with ControlPlane() as real:
        real_start = time.perf_counter() - began
        with FakeApiServer() as fake:
            senders = sender(fake), sender(real)
            for title, *request in requests():
                seconds.setdefault(title, []).append([send(*request) for send in senders])
    medians = {
        title: [*map(statistics.median, zip(*pairs, strict=True))]
        for title, pairs in seconds.items()
    }
    rows = {"Start, with its imports": [start, real_start]} | medians
    table(
        ["", "Fake", "Real", "Times faster"],
        [[title, *map(duration, pair), times(pair[1] / pair[0])] for title, pair in rows.items()],
    )
    ratios = [real / fake for fake, real in medians.values()]
    goals(
        [
            (
                "The fake, for each request",
                "2x faster",
                span(ratios, times),
                min(ratios) >= 2,
            ),
            ("The fake, to start", "1 s", duration(start), start < 1),
        ]
    )


if __name__ == "__main__":
    main()
