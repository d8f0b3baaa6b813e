"""A whole client library for the engine, on http.client. Run with a server's URL and a token."""

import contextlib
import http.client
import json
import socket
import sys
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

from kcache.engine.engine import Engine
from kcache.engine.options import Options
from kcache.objects.paths import parse_path
from kcache.transport.backend import Backend
from kcache.transport.messages import Request, Response, Stream
from kcache.util.thread_runtime import ThreadRuntime

runtime = ThreadRuntime()


class Body(Stream):
    def __init__(self, connection, reply):
        self.socket, self.reply = connection, reply

    async def read(self):
        return runtime.call_unlocked(lambda: self.reply.read1(65536), self.interrupt)

    def interrupt(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.reply.close()
        self.socket.close()


class Plain(Backend):
    host = sys.argv[1]

    async def credentials(self):
        return {"Authorization": sys.argv[2]}

    async def send(self, request, credentials):
        return runtime.call_unlocked(lambda: self.exchange(request, credentials))

    def exchange(self, request, credentials):
        url, body = urlsplit(request.url), request.body and json.dumps(request.body)
        connection = http.client.HTTPConnection(url.netloc)
        headers = request.headers | credentials | {"Connection": "close"}
        connection.request(request.method, f"{url.path}?{urlencode(request.query)}", body, headers)
        connected, reply = connection.sock.dup(), connection.getresponse()
        return Response(reply.status, reply.headers, stream=Body(connected, reply))


def call(method, path, body=None):
    headers = {"Content-Type": "application/merge-patch+json"}
    request = Request(
        method=method, url=Plain.host + path, target=parse_path(path), body=body, headers=headers
    )
    return json.loads(runtime.run(engine.handle(request)).body)


dicts_only = SimpleNamespace(model_for=lambda group, version, kind: None)
engine = Engine(Plain(), dicts_only, runtime, Options(cache=["configmaps"], discovery_cache=None))
with contextlib.ExitStack() as stack:
    stack.callback(lambda: runtime.run(engine.close()))
    runtime.run(engine.wait_synced())
    path = "/api/v1/namespaces/default/configmaps/settings"
    before = call("GET", path)["data"]
    call("PATCH", path, {"data": {"v": "2"}})
    after = call("GET", path)["data"]
    packages = sorted({name.partition(".")[0] for name in sys.modules})
    print(json.dumps([before, after, engine.statistics().hits, packages]))
