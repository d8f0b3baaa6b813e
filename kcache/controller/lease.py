"""One candidate's dealings with a Lease, in the format and by the rules of client-go."""

from __future__ import annotations

import datetime
from typing import Any

from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException

from kcache import live
from kcache.util import clock

_Document = dict[str, Any]


class Lease:
    """Acquires, renews and releases a Lease for one candidate, and remembers who holds it."""

    def __init__(
        self, api: client.ApiClient, name: str, namespace: str, identity: str, duration: int
    ) -> None:
        self.holder: str | None = None
        self.free_at = 0.0
        """When, on this process's clock, the last holder seen must have stopped."""
        self.may_hold = False
        """Whether the Lease may name this candidate, so that it should be released."""
        # Dicts keep the fields that the models lack, and times exactly as they were written.
        self._api: Any = client.CustomObjectsApi(api)
        self._collection = "coordination.k8s.io", "v1", namespace, "leases"
        self._name = name
        self._identity = identity
        self._duration = duration
        self._stored: _Document | None = None
        self._acquire_time: str | None = None
        self._others_duration = 0

    async def acquire(self) -> bool:
        """Take the Lease if it is free, expired or still ours."""
        await self._read()
        if not self._is_ours() and clock.now() < self.free_at:
            return False
        try:
            await self._write_as_holder()
        except ApiException as error:
            if error.status != 409:
                raise
            return False
        return True

    async def renew(self) -> bool:
        """False if someone has taken or cleared it. Raises if that is not known."""
        if self._is_ours():
            try:
                await self._write_as_holder()  # Needs no read: it fails if the Lease has changed.
                return True
            except ApiException as error:
                if error.status not in (404, 409):
                    raise
        await self._read()
        if self._stored is not None and not self._is_ours():
            return False
        await self._write_as_holder()
        return True

    async def release(self) -> None:
        """Let the next candidate in at once."""
        while True:
            await self._read()
            if not self._is_ours():
                return
            try:
                now = _now()
                await self._write(
                    holderIdentity="", leaseDurationSeconds=1, acquireTime=now, renewTime=now
                )
                self.may_hold = False
                return
            except ApiException as error:
                if error.status != 409:  # A renewal that was cancelled may land late.
                    raise

    @property
    def _spec(self) -> _Document:
        return (self._stored or {}).get("spec") or {}

    def _is_ours(self) -> bool:
        # The acquire time must match too, or two processes with one identity would both lead.
        ours = self._acquire_time is not None and self.holder == self._identity
        return ours and self._spec.get("acquireTime") == self._acquire_time

    async def _read(self) -> None:
        try:
            with live():
                found = await self._api.get_namespaced_custom_object(*self._collection, self._name)
        except ApiException as error:
            if error.status != 404:
                raise
            found = None
        self._observe(found)
        self.may_hold = self._is_ours()

    def _observe(self, found: _Document | None) -> None:
        before, self._stored = self._spec, found
        self.holder = self._spec.get("holderIdentity") or None
        if self._spec == before:
            return
        # The holder of a Lease that was deleted does not know it yet, so its duration still counts.
        if found is not None:
            is_taken = self.holder is not None and not self._is_ours()
            duration = self._spec.get("leaseDurationSeconds") or self._duration
            self._others_duration = duration if is_taken else 0
        # Counted from when the change was seen, since other machines' clocks cannot be trusted.
        self.free_at = clock.now() + self._others_duration

    async def _write_as_holder(self) -> None:
        now, transitions = _now(), self._spec.get("leaseTransitions") or 0
        if not self._is_ours():
            self._acquire_time = now
            transitions += self._stored is not None
        self.may_hold = True  # Before the write, which may land though its reply is lost.
        await self._write(
            holderIdentity=self._identity,
            leaseDurationSeconds=self._duration,
            acquireTime=self._acquire_time,
            renewTime=now,
            leaseTransitions=transitions,
        )

    async def _write(self, **spec: Any) -> None:
        if self._stored is None:
            body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec}
            body["metadata"] = {"name": self._name}
            written = await self._api.create_namespaced_custom_object(*self._collection, body)
        else:
            body = self._stored | {"spec": self._spec | spec}
            written = await self._api.replace_namespaced_custom_object(
                *self._collection, self._name, body
            )
        self._observe(written)


def _now() -> str:
    # The server insists on exactly six decimals, which `isoformat` drops when they are zero.
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
