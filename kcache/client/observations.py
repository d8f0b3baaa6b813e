"""Turns what the server told the client into fences on the caches of that resource."""

from __future__ import annotations

from typing import Any

import msgspec

from kcache.client.reads import Read, wants_json
from kcache.informers.claims import Bound, Gone, Reached, Terminating, Unknown, outlives_deletion
from kcache.informers.fences import tick
from kcache.informers.gate import Gate
from kcache.informers.registry import Registry
from kcache.informers.source import decode_page
from kcache.objects.documents import dig, status_of
from kcache.objects.packing import key_of
from kcache.objects.paths import Target
from kcache.objects.versions import ordinal
from kcache.transport.messages import Reply, Request

# One collection under two names, with different fields.
_TWINS = {("", "events"): "events.k8s.io", ("events.k8s.io", "events"): ""}


class _Observation:
    """Made before its request is sent, since an event can arrive before the reply."""

    def __init__(self, registry: Registry, target: Target) -> None:
        self._registry = registry
        self.target = target
        self._asked = tick()
        self._positions = {gate: gate.cache.fences.position for gate in self._gates()}

    def _gates(self) -> list[Gate]:
        """Looked up again at the reply: a cache that has started since may have listed too soon."""
        target = self.target
        return self._registry.whole(target.group, target.plural, target.namespace)


class ReadObservation(_Observation):
    def __init__(self, registry: Registry, read: Read) -> None:
        super().__init__(registry, read.target)
        self._read = read

    def finish(self, request: Request, reply: Reply) -> None:
        gates = self._gates()
        if not gates or reply.body is None or not wants_json(request.headers):
            return
        try:
            if self.target.name is not None:
                self._got(gates, reply.status, reply.body, self.target.name)
            elif reply.status == 200:
                self._listed(gates, reply.body)
        except msgspec.DecodeError:
            return  # No object was shown, so there is none to stay ahead of.
        for gate in gates:
            gate.cache.signal.notify()

    def _got(self, gates: list[Gate], status: int, body: bytes, name: str) -> None:
        asked = self._asked if self._read.consistent else 0
        if status == 200:
            header = gates[0].cache.intake.packer.header(body)
            for gate in gates:
                gate.cache.fences.saw(header, asked)
        elif status == 404 and asked and _is_about(body, name):
            for gate in gates:
                gate.cache.fences.saw_absent(key_of(name, self.target.namespace), asked=asked)

    def _listed(self, gates: list[Gate], body: bytes) -> None:
        read, page = self._read, decode_page(body)
        version = ordinal(page.metadata.version)
        ahead = not version or any(gate.cache.fences.position < version for gate in gates)
        items = list(map(gates[0].cache.intake.packer.header, page.items or ())) if ahead else []
        # With a parameter that kcache does not know, an object's absence may mean anything.
        query = read.query if read.obstacle != "parameter" else None
        whole = not (page.metadata.token or read.continued)
        for gate in gates:
            fences = gate.cache.fences
            if read.consistent:
                gate.check_history(version, self._positions.get(gate, 0))
            if query is not None:
                asked = self._asked if read.consistent else 0
                fences.saw_list(query, items, version, asked, whole=whole)
            else:
                for header in items:
                    fences.saw(header)


class WriteObservation(_Observation):
    @classmethod
    def of(cls, registry: Registry, request: Request, target: Target) -> WriteObservation | None:
        """None if the request cannot change a stored object."""
        if not request.may_store:
            return None
        if target.name is None and request.method == "POST":
            name = dig(request.body, "metadata", "name")
            target = target._replace(name=name if isinstance(name, str) and name else None)
            if (target.group, target.plural) == ("", "bindings"):
                target = target._replace(plural="pods", subresource="binding")
        return cls(registry, request, target)

    def __init__(self, registry: Registry, request: Request, target: Target) -> None:
        super().__init__(registry, target)
        self._request = request
        self._key = None if target.name is None else key_of(target.name, target.namespace)
        self._held = {
            gate: held.uid
            for gate in self._positions
            if (held := gate.cache.store.objects.get(self._key or "")) is not None
        }

    def finish(self, reply: Reply | None) -> None:
        """`reply` is None if it was lost, or its caller was cancelled."""
        target, gates, unsure = self.target, self._gates(), []
        if reply is not None and 400 <= reply.status < 500 and reply.status not in (404, 408, 409):
            return
        if (twin := _TWINS.get((target.group, target.plural))) is not None:
            unsure = self._registry.whole(twin, target.plural, target.namespace)
        if reply is not None and reply.ok and wants_json(self._request.headers):
            try:
                if gates or unsure:
                    self._accepted(gates, reply.status, reply.body or b"")
            except (msgspec.DecodeError, LookupError, TypeError):
                unsure += gates
        # A 404 or 409 changed nothing, but shows that the caller's picture is out of date, and a
        # loop that retries on conflict must not be handed that picture again.
        elif reply is None or reply.ok or reply.status not in (404, 409) or self._key:
            unsure += gates
        for gate in unsure:
            if self._key is None:
                gate.cache.fences.doubt_namespace(target.namespace)
            else:
                gate.cache.fences.add(self._key, Unknown())

    def _accepted(self, gates: list[Gate], status: int, body: bytes) -> None:
        method, subresource = self._request.method, self.target.subresource
        if subresource in ("eviction", "binding"):
            self._changed_without_version(gates, subresource)
        elif method == "DELETE" and self._key is None:
            self._deleted_collection(gates, msgspec.json.decode(body))
        elif method == "DELETE" and (gone := status_of(body)):
            for gate in gates:
                self._reach(gate, self._key, Gone, dig(gone, "details", "uid"))
        else:
            self._written(gates, status, body)

    def _written(self, gates: list[Gate], status: int, body: bytes) -> None:
        """The reply is the object itself, or its Scale."""
        document = msgspec.json.decode(body)
        metadata = document["metadata"]
        self._key = key_of(metadata["name"], metadata.get("namespace"))
        deleting = self._request.method == "DELETE" or metadata.get("deletionTimestamp")
        kept = metadata.get("deletionTimestamp") and outlives_deletion(document)
        for gate in gates:
            cache = gate.cache
            if deleting and not kept:
                # Its version is that of an event before the DELETED one, or of none.
                self._reach(gate, self._key, Gone, metadata.get("uid"))
            elif document.get("kind") == cache.source.resource.kind:
                header = cache.intake.packer.header(body)
                cache.fences.saw(header, self._asked)
                if status == 201:
                    gate.check_history(ordinal(header.version), self._positions.get(gate, 0))
            elif self.target.subresource == "scale" and not cache.source.scope.is_filtered:
                cache.fences.saw(cache.intake.packer.header(body), self._asked)
            else:
                cache.fences.add(self._key, Unknown(), ordinal(metadata.get("resourceVersion")))

    def _changed_without_version(self, gates: list[Gate], subresource: str) -> None:
        body = self._request.body
        for gate in gates:
            scope = gate.cache.source.scope
            if subresource == "eviction":
                uid = dig(body, "deleteOptions", "preconditions", "uid")
                grace = dig(body, "deleteOptions", "gracePeriodSeconds")
                self._reach(gate, self._key, Terminating, uid, grace=grace)
            elif scope.fields and gate not in self._held and self._key:
                gate.cache.fences.add(self._key, Unknown())  # It may be about to enter.
            else:
                self._reach(gate, self._key, Bound, dig(body, "metadata", "uid"))

    def _deleted_collection(self, gates: list[Gate], document: dict[str, Any]) -> None:
        """The reply lists the objects as they were before."""
        request = self._request
        options = dict(request.query) if request.body is None else request.body
        grace = dig(options, "gracePeriodSeconds")
        for item in document["items"] or ():
            metadata = item["metadata"]
            key = key_of(metadata["name"], metadata.get("namespace"))
            for gate in gates:
                self._reach(gate, key, Terminating, metadata.get("uid"), grace=grace)

    def _reach(
        self, gate: Gate, key: str | None, kind: type[Reached], uid: str | None, grace: Any = None
    ) -> None:
        assert key is not None
        cache = gate.cache
        now = cache.store.objects.get(key)
        held = self._held.get(gate) or (now.uid if now is not None and uid else None)
        # With no UID to go by, what the cache held may have been an earlier object of that name.
        seen = uid is not None and uid == held
        expected = kind is Bound and not cache.source.scope.is_filtered
        claim = kind(uid or held, expect_present=expected)
        if kind is Terminating:
            claim = Terminating(uid or held, grace=grace if isinstance(grace, int) else None)
        cache.fences.add(key, claim, asked=self._asked if kind is Gone else 0, seen=seen)


def _is_about(body: bytes, name: str) -> bool:
    """Whether a 404 is for this object, and not for its resource or from a proxy."""
    return bool(dig(status_of(body), "details", "name") == name)
