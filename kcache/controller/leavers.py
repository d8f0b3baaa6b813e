"""Follows objects that have left a controller's selectors, but still carry its finalizer.

The controller's own watch no longer shows them, so without this they could never be deleted. A
second watch, of metadata and without the selectors, runs while the controller uses finalizers.

A finalizer's name does not say whose it is: a controller learns its own only when it reconciles,
and shards of one operator share theirs. So the controller applies it as a field manager whose name
has a digest of the selectors. That mark, in `managedFields`, outlasts restarts and relabelling.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient, Informer, Resource, live
from kcache.controller.documents import APPLY_PATCH, Document, field, path_of, required, send
from kcache.controller.keys import Key
from kcache.controller.reads import select_document
from kcache.controller.watches import Scope
from kcache.objects.fields import FieldRequirement, FieldSelector
from kcache.objects.queries import Query

_MARK = "kcache-finalizer:"
# The server allows a field manager 128 characters, and the rest of a mark takes 30.
_LONGEST_NAME = 96

current_leavers: ContextVar[Leavers | None] = ContextVar("kcache.leavers", default=None)
"""Set for the reconciles of a controller whose selectors an object can leave."""


def can_be_left(scope: Scope) -> bool:
    query = _query(scope)
    return bool(query.labels) or not all(map(_is_for_life, query.fields.requirements))


class Leavers:
    """Those of one cluster. `finalizers` are the names that the controller is known to use."""

    def __init__(
        self,
        api: ApiClient,
        scope: Scope,
        selected: Informer[Any],
        finalizers: set[str],
        enqueue: Callable[[str, str | None], None],
    ) -> None:
        query = _query(scope)
        self._api = api
        self._scope = scope
        self._selected = selected
        self._resource = selected.resource
        self._finalizers = finalizers
        self._enqueue = enqueue
        self._fields = str(
            FieldSelector(frozenset(filter(_is_for_life, query.fields.requirements)))
        )
        self._digest = hashlib.sha256(f"{query.labels};{query.fields}".encode()).hexdigest()[:12]
        self._everything: Informer[Document] | None = None
        self._deleted: dict[tuple[str, str | None], Document] = {}

    async def start(self) -> None:
        """Look for marks from earlier runs. Without any, watch only once a finalizer is used."""
        everything = self._watch()
        await everything.wait_synced()
        if not self._finalizers and not any(map(self._marked, everything.by_key.values())):
            await self.close()

    async def close(self) -> None:
        everything, self._everything = self._everything, None
        if everything is not None:
            await everything.close()

    def follows(self, api: ApiClient, resource: Resource) -> bool:
        return api is self._api and str(resource) == str(self._resource)

    def note(self, finalizer: str) -> None:
        everything = self._watch()
        if finalizer not in self._finalizers:
            self._finalizers.add(finalizer)
            for summary in everything.by_key.values() if everything.synced else ():
                self._consider(summary)

    async def add_finalizer(self, item: Any, finalizer: str) -> bool:
        """With this controller's mark. False if the object is gone, or has been replaced."""
        self.note(finalizer)
        if finalizer in self._marked(item):
            return True
        try:
            await self._apply(item, finalizer, uid=required(item, "uid"), finalizers=[finalizer])
        except ApiException as error:
            if error.status not in (409, 422):
                raise
            with live():
                stored = await select_document(self._api, self._resource, *_address(item))
            if field(stored, "metadata", "uid") == required(item, "uid"):
                raise
            return False
        return True

    async def prepare(self, key: Key) -> None:
        """Before a reconcile: let go of what another shard has taken, or fetch what is deleted."""
        if (summary := self._summary(key.name, key.namespace)) is not None:
            for finalizer in self._taken_over(summary):
                # The version keeps two shards from both letting go, which would drop the finalizer.
                metadata = {name: required(summary, name) for name in ("uid", "resourceVersion")}
                try:
                    await self._apply(summary, finalizer, **metadata)
                except ApiException as error:
                    if error.status != 409:  # The change that it missed brings the key again.
                        raise
        await self.read(key)

    async def read(self, key: Key) -> Document | None:
        """The whole object, if it has left, is being deleted, and waits for this controller."""
        address = key.name, key.namespace
        self._deleted.pop(address, None)
        if self._awaits_cleanup(self._summary(*address)):
            found = await select_document(self._api, self._resource, *address, None, self._fields)
            if found is not None and self._awaits_cleanup(found):
                self._deleted[address] = found
        return self._deleted.get(address)

    def get(self, key: Key) -> Document | None:
        """What `read` last gave."""
        return self._deleted.get((key.name, key.namespace))

    def _watch(self) -> Informer[Document]:
        if self._everything is None:
            self._everything = self._api.informer(
                f"{self._resource.api_version}/{self._resource.kind}",
                raw=True,
                namespace=self._scope.get("namespace"),
                field_selector=self._fields,
                metadata_only=True,
                transform=_summarize,
            )
            self._everything.add_handler(
                on_add=self._consider, on_update=self._consider, on_delete=self._forget
            )
        return self._everything

    def _consider(self, summary: Document) -> None:
        is_due = self._awaits_cleanup(summary) or self._taken_over(summary)
        # If the controller's cache still has it, that cache's own event will bring the key.
        if is_due and self._summary(*_address(summary)) is not None:
            self._enqueue(*_address(summary))

    def _forget(self, summary: Document) -> None:
        self._deleted.pop(_address(summary), None)

    def _summary(self, name: str, namespace: str | None) -> Document | None:
        """None unless the object exists outside the selectors."""
        key = str(Key(name, namespace))
        if self._everything is None or not self._everything.synced or key in self._selected.by_key:
            return None
        return self._everything.by_key.get(key)

    def _awaits_cleanup(self, item: Document | None) -> bool:
        # One with no mark at all may have come with its manifest, or have had its marks reset.
        return bool(field(item, "metadata", "deletionTimestamp")) and any(
            digests == {self._digest} or (not digests and finalizer in self._finalizers)
            for finalizer, digests in _marks(item).items()
        )

    def _marked(self, item: Any) -> list[str]:
        return [finalizer for finalizer, digests in _marks(item).items() if self._digest in digests]

    def _taken_over(self, item: Document) -> list[str]:
        return [name for name, digests in _marks(item).items() if digests > {self._digest}]

    async def _apply(self, item: Any, finalizer: str, **metadata: Any) -> None:
        name, namespace = _address(item)
        body: Document = {"apiVersion": self._resource.api_version, "kind": self._resource.kind}
        body["metadata"] = {"name": name, **metadata}
        query = {"fieldManager": _manager(finalizer) + self._digest}
        path = path_of(self._resource, name, namespace)
        await send(self._api, "PATCH", path, body, query=query, content_type=APPLY_PATCH)


def _query(scope: Scope) -> Query:
    return Query.parse(None, scope.get("label_selector"), scope.get("field_selector"))


def _is_for_life(requirement: FieldRequirement) -> bool:
    """Whether an object that meets it always will. A pod never leaves its node."""
    is_bound = requirement.key == "spec.nodeName" and requirement.equal == bool(requirement.value)
    return is_bound or requirement.key in ("metadata.name", "metadata.namespace")


def _address(item: Any) -> tuple[str, str | None]:
    return required(item, "name"), field(item, "metadata", "namespace")


def _manager(finalizer: str) -> str:
    return f"{_MARK}{finalizer[-_LONGEST_NAME:]}:"


def _marks(item: Any) -> dict[str, set[str]]:
    """For each of an object's finalizers, the digests of the controllers that have marked it."""
    entries = field(item, "metadata", "managedFields") or ()
    managers = [(field(entry, "manager") or "").rpartition(":") for entry in entries]
    return {
        finalizer: {digest for name, _, digest in managers if f"{name}:" == _manager(finalizer)}
        for finalizer in field(item, "metadata", "finalizers") or ()
    }


def _summarize(document: Document) -> Document:
    """This watch has every object of the resource, so it keeps no more than it needs."""
    metadata = document["metadata"]
    names = "name", "namespace", "uid", "resourceVersion", "deletionTimestamp", "finalizers"
    kept = {name: metadata[name] for name in names if name in metadata}
    managers = [entry.get("manager", "") for entry in metadata.get("managedFields") or ()]
    kept["managedFields"] = [{"manager": each} for each in managers if each.startswith(_MARK)]
    return {"metadata": kept}
