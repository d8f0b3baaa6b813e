"""Keeps the catalog in step with CustomResourceDefinitions and APIServices."""

from __future__ import annotations

import uuid

from kcache.objects.documents import dig
from kcache.testing.apiserver.catalog import Catalog
from kcache.testing.apiserver.deletion import CLEANUP_FINALIZER, DeleteOptions, delete
from kcache.testing.apiserver.messages import Document, clone, timestamp
from kcache.testing.apiserver.pods import set_condition
from kcache.testing.apiserver.resources import (
    API_SERVICES,
    BUILT_IN,
    DEFINITIONS,
    Resource,
    defined_by,
)
from kcache.testing.apiserver.store import Change
from kcache.testing.apiserver.watches import Watches
from kcache.testing.apiserver.write_decoding import Write, with_defaults
from kcache.testing.apiserver.writes import Writer, is_finalized

_AUTOMANAGED = "kube-aggregator.kubernetes.io/automanaged"


class Extensions:
    """The controllers of CustomResourceDefinitions and APIServices."""

    def __init__(self, writer: Writer, catalog: Catalog, watches: Watches) -> None:
        self._writer = writer
        self._store = writer.store
        self._catalog = catalog
        self._watches = watches
        self._specs: dict[str, Document] = {}
        self._broken: set[str] = set()
        self._stale_definitions: set[str] = set()
        self._stale_services: set[str] = set()
        self._store.listeners.append(self._on_change)
        self._catalog_revision = -1

    def run_controllers(self) -> None:
        while self._stale_definitions:
            self._sync_definition(self._stale_definitions.pop())
        if self._catalog_revision != self._catalog.revision:
            self._register_local_services()
        while self._stale_services:
            self._sync_service(self._stale_services.pop())

    def reload(self) -> None:
        """Catch up with a store that changed without telling its listeners."""
        self._stale_definitions |= {*self._specs, *self._store.collection(DEFINITIONS).records}
        self._stale_services |= {*self._broken, *self._store.collection(API_SERVICES).records}
        self.run_controllers()

    def _on_change(self, change: Change) -> None:
        if change.resource is DEFINITIONS:
            self._stale_definitions.add(change.record.name)
        elif change.resource is API_SERVICES:
            self._stale_services.add(change.record.name)
        elif change.resource.custom and change.type == "DELETED":
            self._stale_definitions.add(str(change.resource))

    def _sync_definition(self, name: str) -> None:
        if name in BUILT_IN:
            return
        definition = self._store.get(DEFINITIONS, None, name)
        spec = dig(definition, "spec")
        if spec != self._specs.get(name):
            self._watches.end(name)
            self._catalog.define(name, defined_by(definition) if definition else [])
            self._specs.pop(name, None)
            self._reinterpret(name)
        if definition is None:
            return
        self._specs[name] = spec
        new = clone(definition)
        set_condition(
            new, "NamesAccepted", "True", reason="NoConflicts", message="no conflicts found"
        )
        message = "the initial names have been accepted"
        set_condition(new, "Established", "True", reason="InitialNamesAccepted", message=message)
        stored = [version["name"] for version in spec["versions"] if version.get("storage")]
        stored = list(dict.fromkeys([*(new["status"].get("storedVersions") or ()), *stored]))
        new["status"] |= {"acceptedNames": spec["names"], "storedVersions": stored}
        if CLEANUP_FINALIZER in new["metadata"].get("finalizers", ()) and self._empty(name):
            new["metadata"]["finalizers"].remove(CLEANUP_FINALIZER)
        if is_finalized(DEFINITIONS, new):
            self._store.remove(DEFINITIONS, None, name)
        elif new != definition:
            self._store.put(DEFINITIONS, new)

    def _reinterpret(self, name: str) -> None:
        """A real server prunes and defaults objects as it reads them, by the schema of the day."""
        for resource in self._catalog.versions(name):
            if dig(resource.definition, "storage"):
                for document in self._store.documents(resource):
                    self._store.rewrite(resource, with_defaults(resource, document))

    def _empty(self, name: str) -> bool:
        """Delete a definition's objects, and say whether all are gone."""
        for resource in self._catalog.versions(name)[:1]:
            for record in self._store.records(resource):
                delete(
                    self._writer, Write(resource, record.namespace, record.name), DeleteOptions()
                )
            return not self._store.records(resource)
        return True

    def _register_local_services(self) -> None:
        """Keep an APIService for each group version that the server itself serves."""
        self._catalog_revision = self._catalog.revision
        served = {f"{each.version}.{each.group}": each for each in self._catalog}
        for record in self._store.records(API_SERVICES):
            if _AUTOMANAGED in record.labels and record.name not in served:
                self._store.remove(API_SERVICES, None, record.name)
        for name, resource in served.items():
            if not self._store.record(API_SERVICES, None, name):
                self._store.put(API_SERVICES, _local_service(name, resource))

    def _sync_service(self, name: str) -> None:
        """No Service has endpoints here, so an API that is delegated to one is always down."""
        document = self._store.get(API_SERVICES, None, name)
        broken = bool(dig(document, "spec", "service"))
        if broken != (name in self._broken):
            self._broken ^= {name}
            version, _, group = name.partition(".")
            self._catalog.set_available(f"{group}/{version}", not broken)
        if document is not None:
            new = clone(document)
            status, reason = ("False", "ServiceNotFound") if broken else ("True", "Local")
            set_condition(new, "Available", status, reason=reason)
            if new != document:
                self._store.put(API_SERVICES, new)


def _local_service(name: str, resource: Resource) -> Document:
    labels = {_AUTOMANAGED: "true" if resource.custom else "onstart"}
    metadata = {"name": name, "uid": str(uuid.uuid4()), "creationTimestamp": timestamp()}
    spec = {"version": resource.version, "groupPriorityMinimum": 1000, "versionPriority": 100}
    spec |= {"group": resource.group} if resource.group else {}
    service = {"metadata": metadata | {"labels": labels}, "spec": spec}
    set_condition(service, "Available", "True", reason="Local")
    return service
