"""Certificates, a plugin and a server that reports who called, for the configuration tests."""

import asyncio
import base64
import contextlib
import json
import ssl
import subprocess
import time
import traceback
from datetime import UTC, datetime

from aiohttp import web
from kubernetes_asyncio import client

from kcache.clients.credentials import credentials_of

SECRET = "hunter-two-secret"
EXEC_V1 = "client.authentication.k8s.io/v1"
# Never dialled: for tests that only load.
SERVER = "https://127.0.0.1:1"


def kubeconfig(cluster=None, user=None, context=None, name="main"):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": SERVER, **(cluster or {})}}],
        "users": [{"name": name, "user": user or {}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **(context or {})}}],
    }


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    return path


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def whole_report(error):
    """All that a crash reporter could show of an error, suppressed causes included."""
    parts = []
    while error is not None:
        parts += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return "\n".join(parts)


async def credential_headers(configuration):
    token = await credentials_of(configuration).refresh()
    return {"authorization": token} if token else {}


def impersonation_headers(configuration):
    return credentials_of(configuration).extra_headers


async def whoami(api, **options):
    """What `Witness` saw of one request through any kind of client."""
    response = await api.call_api(
        "/whoami", "GET", auth_settings=["BearerToken"], _preload_content=False, **options
    )
    return {"status": response.status, **json.loads(await response.read())}


async def watcher(api):
    """Open a watch, and return its status."""
    options = {"auth_settings": ["BearerToken"], "_preload_content": False}
    response = await api.call_api("/api/v1/pods", "GET", query_params=[("watch", True)], **options)
    response.close()
    return response.status


async def execute(sockets):
    """What `Witness` saw of an exec."""
    exec_ = client.CoreV1Api(sockets).connect_get_namespaced_pod_exec
    async with await exec_("pod", "default", _preload_content=False) as socket:
        return json.loads((await socket.receive_bytes())[1:])


class Authority:
    def __init__(self, folder, name="authority", *signer):
        self.folder = folder
        self.certificate, self._key = self._make(name, "-addext", "keyUsage=keyCertSign", *signer)

    def intermediate(self, folder):
        """An authority that this one has signed."""
        return Authority(folder, "intermediate", "-CA", self.certificate, "-CAkey", self._key)

    def issue(self, name, *, groups=(), hosts=None):
        """The paths of a certificate and its key."""
        return self._make(
            name + "".join(f"/O={group}" for group in groups),
            *("-CA", self.certificate, "-CAkey", self._key),
            *("-addext", "basicConstraints=CA:FALSE"),
            *(("-addext", f"subjectAltName={hosts}") if hosts else ()),
        )

    def _make(self, subject, *arguments):
        stem = subject.split("/")[0]
        certificate, key = self.folder / f"{stem}.crt", self.folder / f"{stem}.key"
        if not certificate.exists():
            command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
            outputs = ["-subj", f"/CN={subject}", "-out", certificate, "-keyout", key]
            subprocess.run(
                [*command.split(), *outputs, *arguments], check=True, capture_output=True
            )
        return certificate, key


class Witness:
    """A TLS server that answers with the caller's credentials, or 401 to those in `rejected`."""

    def __init__(self, authority, name="server", hosts="IP:127.0.0.1"):
        self.authority = authority
        self.seen = []
        self.headers = []
        self.rejected = set()
        self.release = asyncio.Event()
        self._tls = ssl.create_default_context(
            ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate
        )
        self._tls.load_cert_chain(*authority.issue(name, hosts=hosts))
        self._tls.verify_mode = ssl.CERT_OPTIONAL

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._answer, access_log=None))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"https://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self.release.set()
        await self._runner.cleanup()

    def kubeconfig(self, user=None, **cluster):
        trust = {"certificate-authority-data": encoded(self.authority.certificate)}
        return kubeconfig({"server": self.url, **trust, **cluster}, user)

    async def _answer(self, request):
        peer = request.transport.get_extra_info("peercert") or {"subject": ()}
        seen = {
            "token": request.headers.get("Authorization", "").removeprefix("Bearer ") or None,
            "certificate": dict(part[0] for part in peer["subject"]).get("commonName"),
            "as": [[k, v] for k, v in request.headers.items() if k.startswith("Impersonate-")],
        }
        self.seen.append(seen)
        self.headers.append(request.headers)
        if self.rejected & {seen["token"], seen["certificate"], "everyone"}:
            return web.json_response(seen, status=401)
        if request.headers.get("Upgrade") == "websocket":
            socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
            await socket.prepare(request)
            await socket.send_bytes(b"\x01" + json.dumps(seen).encode())
            await socket.close()
            return socket
        if "watch" not in request.query:
            return web.json_response(seen)
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(json.dumps(seen).encode() + b"\n")
        await self.release.wait()
        with contextlib.suppress(ConnectionError):
            await stream.write(b"end\n")
        return stream


@contextlib.asynccontextmanager
async def tunnel_proxy(port, *, refuse=False):
    """A proxy that leads to one loopback port only. Yields its address, and the requests to it."""
    heads, handlers = [], []

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def serve(reader, writer):
        handlers.append(asyncio.current_task())
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if refuse:
            writer.write(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads
        await asyncio.gather(*handlers)


class ScriptedPlugin:
    """An exec plugin that counts its runs, and prints what the test last told it to."""

    def __init__(self, folder):
        self.folder = folder
        self.path = write(
            folder / "plugin",
            f'#!/bin/sh\ncd "{folder}"\necho $$ >> runs\n'
            'printf %s "$KUBERNETES_EXEC_INFO" > request\n'
            "n=0; while [ -e hold ] && [ $((n += 1)) -lt 6000 ]; do sleep 0.01; done\n. ./body\n",
        )
        self.path.chmod(0o755)
        write(folder / "runs", "")
        self.gives(token="first")

    @property
    def runs(self):
        return len((self.folder / "runs").read_text().split())

    @property
    def request(self):
        return json.loads((self.folder / "request").read_text())

    def user(self, **fields):
        defaults = {"apiVersion": EXEC_V1, "command": str(self.path), "interactiveMode": "Never"}
        return {"exec": defaults | fields}

    def does(self, script):
        write(self.folder / "body", script)

    def prints(self, output):
        write(self.folder / "output", output)
        self.does("cat output")

    def gives(self, *, pair=None, expires=None, **status):
        if pair:
            status["clientCertificateData"], status["clientKeyData"] = (p.read_text() for p in pair)
        if expires:
            status["expirationTimestamp"] = datetime.fromtimestamp(expires, UTC).isoformat()
        self.prints({"apiVersion": EXEC_V1, "kind": "ExecCredential", "status": status})

    def counts(self):
        """Give a new token on each run."""
        self.gives(token="run-N")
        self.does('sed "s/-N/-$(($(wc -l < runs)))/" output')

    @contextlib.contextmanager
    def held(self):
        hold = write(self.folder / "hold", "")
        try:
            yield
        finally:
            hold.unlink()


class Clock:
    """Stands in for the `time` module, and moves only when told to."""

    def __init__(self):
        self.now = float(int(time.time()))

    def time(self):
        return self.now

    monotonic = time
