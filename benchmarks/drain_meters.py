"""Measures any client from outside: requests, bytes on the wire, and bytes that etcd sends."""

import asyncio
import contextlib
import json
from collections import Counter
from datetime import datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

USER = "alice"
_ETCD_SENT = "etcd_network_client_grpc_sent_bytes_total "


class Cost(NamedTuple):
    requests: int
    client_bytes: int
    etcd_bytes: int

    def since(self, earlier):
        return Cost(*(now - then for now, then in zip(self, earlier, strict=True)))


class Audit:
    """The apiserver's own record of some users' requests, without those that it makes of itself."""

    def __init__(self, folder, users=(USER,)):
        self._log, policy = folder / "audit.log", folder / "audit-policy.json"
        rules = [{"level": "Metadata", "users": list(users)}]
        policy.write_text(
            json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
        )
        self.flags = [
            f"--audit-policy-file={policy}",
            f"--audit-log-path={self._log}",
            "--audit-log-maxsize=10000",
        ]
        self._offset = 0
        self._requests = Counter()
        self._evictions = []

    def requests(self, user=USER):
        self._read()
        return self._requests[user]

    def evictions(self):
        """When each accepted eviction was answered, in seconds since the epoch."""
        self._read()
        return self._evictions

    def _read(self):
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                if b'"stage":"RequestReceived"' in line:
                    self._requests[json.loads(line)["user"]["username"]] += 1
                if b'"subresource":"eviction"' in line and b'"code":201' in line:
                    answered = datetime.fromisoformat(json.loads(line)["stageTimestamp"])
                    self._evictions.append(answered.timestamp())


class Relay:
    """Passes TCP on to the apiserver, and counts what comes back: TLS and compression included."""

    def __init__(self, url):
        self._upstream = urlsplit(url)
        self._writers = set()
        self.bytes = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=4096)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        await self._server.wait_closed()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        replies, requests = await asyncio.open_connection("127.0.0.1", self._upstream.port)
        await asyncio.gather(self._copy(reader, requests, 0), self._copy(replies, writer, 1))
        self._writers.discard(writer)

    async def _copy(self, reader, writer, weight):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while chunk := await reader.read(1 << 16):
                self.bytes += weight * len(chunk)
                writer.write(chunk)
                await writer.drain()


async def etcd_page(plane, path):
    async with aiohttp.ClientSession() as http, http.get(plane.etcd_url + path) as reply:
        return await reply.text()


async def read_meters(plane, audit, relay):
    lines = (await etcd_page(plane, "/metrics")).splitlines()
    sent = next(line for line in lines if line.startswith(_ETCD_SENT)).removeprefix(_ETCD_SENT)
    return Cost(audit.requests(), relay.bytes, int(float(sent)))
