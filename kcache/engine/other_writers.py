"""Learns what the program's children and sibling processes write, and tells siblings in turn."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec.structs import replace

from kcache.consistency import Observations
from kcache.consistency.expectations import Changed, Deleted, Doubt, Expectation, Observation
from kcache.consistency.writes import subject_of
from kcache.objects.packing import key_of, split_key
from kcache.processes.children import usage_of_children
from kcache.processes.journal import Journal, Server, Write
from kcache.transport.backend import Backend
from kcache.transport.identity import Endpoint
from kcache.transport.messages import Request
from kcache.util import clock

# The server gives up on a request after 60 s, so by then a killed writer's is stored or lost.
LONGEST_WRITE = 65.0
# No valid name is longer, and the journal must stay bounded.
_LONGEST_NAME = 253


class OtherWriters:
    """Adds the writes of others to one server's observations. Engines may share it.

    Any other kcache client counts as a sibling, even one in this process.
    """

    def __init__(self) -> None:
        self.observations = Observations()
        self._journal = Journal()
        self._id = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._children = usage_of_children()
        self._unfinished: dict[tuple[str, int], tuple[Write, float]] = {}
        """Siblings' writes that were sent, each with the time at which it is given up."""

    @property
    def problem(self) -> str | None:
        """Why siblings' writes cannot be seen."""
        return self._journal.problem

    def look(self, backend: Backend) -> None:
        """Take in all that has happened up to now. Call at the start of each read."""
        children, writes = usage_of_children(), self._journal.read()
        now = clock.now()
        if children != self._children:
            self._children = children
            self.observations.suspect("child", now)
        if writes is None:
            self.observations.suspect("gap", now)
        elif others := [write for write in writes if write.writer != self._id]:
            here = _server_at(backend.endpoint)
            for write in others:
                self._take(write, here, now)
        while self._unfinished and (oldest := next(iter(self._unfinished.values())))[1] < now:
            self._end(replace(oldest[0], state="changed"), now, is_same_cluster=False)

    @contextlib.contextmanager
    def announcing(self, request: Request, endpoint: Endpoint) -> Iterator[list[Observation]]:
        """Around a write. The block leaves in the list what the write may have changed."""
        assert request.target is not None
        target = subject_of(request, request.target)
        name = target.name or ("" if request.method == "POST" else None)
        write = Write(
            writer=self._id,
            number=next(self._numbers),
            server=_server_at(endpoint),
            group=target.group[:_LONGEST_NAME],
            plural=target.plural[:_LONGEST_NAME],
            namespace=target.namespace and target.namespace[:_LONGEST_NAME],
            name=name and name[:_LONGEST_NAME],
        )
        # Before it is sent, or a writer that is killed before the reply would go unnoticed.
        self._journal.append(write)
        changes: list[Observation] = [Doubt(namespace=target.namespace, learned=clock.now())]
        try:
            yield changes
        finally:
            self._journal.append(_ended(write, changes))

    def _take(self, write: Write, here: Server, now: float) -> None:
        there = write.server
        # One cluster can have several addresses, and one address a cluster for each certificate.
        if there.address != here.address and not (there.authority == here.authority != ""):
            return
        key = write.writer, write.number
        if write.state != "sent":
            self._end(write, now, is_same_cluster=there.route == here.route)
        elif key not in self._unfinished:
            self._unfinished[key] = write, now + LONGEST_WRITE
            log = self.observations.of(write.group, write.plural)
            log.unfinished_writes[key] = write.namespace, write.name

    def _end(self, write: Write, now: float, *, is_same_cluster: bool) -> None:
        log, namespace = self.observations.of(write.group, write.plural), write.namespace
        self._unfinished.pop((write.writer, write.number), None)
        log.unfinished_writes.pop((write.writer, write.number), None)
        key = key_of(write.name or "", namespace)
        if write.state == "refused":
            return
        if not write.name:
            log.add(Doubt(namespace=namespace, learned=now))
        elif write.state == "deleted" and is_same_cluster:
            log.add(Deleted(key=key, namespace=namespace, learned=now, uid=write.uid))
        else:
            version = write.version if is_same_cluster else None
            log.add(Changed(key=key, namespace=namespace, learned=now, version=version))


def _ended(write: Write, changes: list[Observation]) -> Write:
    match changes:
        case []:
            return replace(write, state="refused")
        case [Deleted() as gone] if write.name:
            return replace(write, state="deleted", uid=gone.uid)
        case [Expectation() as change] if write.name is not None:
            name = split_key(change.key)[1][:_LONGEST_NAME]
            return replace(write, state="changed", name=name, version=change.version)
    return replace(write, state="changed")


@functools.lru_cache(maxsize=64)
def _server_at(endpoint: Endpoint) -> Server:
    tls, inline = endpoint.tls, endpoint.tls.inline_authority or b""
    authority = tls.authority + (inline.encode() if isinstance(inline, str) else inline)
    # A context that the program made may hold any certificate.
    certificate = tls.certificate if tls.context is None else os.urandom(8)
    url = urlsplit(endpoint.host)
    address = url.netloc.rpartition("@")[2].lower().removesuffix(":443").removesuffix(":80")
    route = repr((endpoint.host, endpoint.tls_server_name, endpoint.proxy)).encode() + certificate
    return Server(*map(_digest, (address.encode(), authority.strip(), route)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16] if content else ""
