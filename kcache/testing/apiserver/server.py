"""The apiserver as a whole: takes a request, and gives a reply or a stream."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

from kcache.objects.documents import dig
from kcache.objects.paths import Target, parse_path
from kcache.testing.apiserver import bodies, patches
from kcache.testing.apiserver.authorization import AccessControl
from kcache.testing.apiserver.catalog import Catalog
from kcache.testing.apiserver.deletion import delete
from kcache.testing.apiserver.discovery import (
    UNMODELLED_SUBRESOURCES,
    Discovery,
    subresource_verbs,
    unavailable,
    unknown_path,
)
from kcache.testing.apiserver.extensions import Extensions
from kcache.testing.apiserver.lists import await_version, read_page, requested_version
from kcache.testing.apiserver.logs import Logs
from kcache.testing.apiserver.messages import (
    TEXT,
    Document,
    Reply,
    Request,
    Stream,
    clone,
    encode,
    flag,
    timestamp,
)
from kcache.testing.apiserver.pods import bind, evict
from kcache.testing.apiserver.resources import BUILT_IN, NAMESPACES, PODS, Resource
from kcache.testing.apiserver.reviews import review
from kcache.testing.apiserver.rules import unenforced_in_seed
from kcache.testing.apiserver.scale import scale_of, scaled
from kcache.testing.apiserver.schemas import model_schema, schema_of
from kcache.testing.apiserver.selection import Selection
from kcache.testing.apiserver.settings import Settings
from kcache.testing.apiserver.status import (
    StatusError,
    invalid_options,
    no_such_method,
    not_allowed,
    not_found,
    not_modelled,
    quote,
)
from kcache.testing.apiserver.store import Record, Snapshot, Store
from kcache.testing.apiserver.views import View
from kcache.testing.apiserver.watches import Watches
from kcache.testing.apiserver.write_decoding import Write
from kcache.testing.apiserver.writes import Writer

# The subresources that ask for something to be done, with the models of their bodies.
_ACTIONS = {
    "pods/eviction": "V1Eviction",
    "pods/binding": "V1Binding",
    "serviceaccounts/token": "AuthenticationV1TokenRequest",
}


class ApiServer:
    """Routes each request to the code that reads, writes or watches the store."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.catalog = Catalog(settings.minor)
        self.store = Store(settings.history)
        self.writer = Writer(self.store, settings)
        self._watches = Watches(self.store, settings)
        self.logs = Logs(self.store)
        self.access = AccessControl(self.store)
        self.extensions = Extensions(self.writer, self.catalog, self._watches)
        self.after_write: Callable[[], None] = lambda: None
        self._discovery = Discovery(self.catalog, settings)
        self._bootstrap()

    async def serve(self, request: Request) -> Reply | Stream:
        """Answer an authenticated request, or raise a StatusError."""
        if request.verb == "discovery":
            return self._discovery.answer(request)
        if request.path in ("/healthz", "/livez", "/readyz"):
            return Reply(200, b"ok", TEXT)
        target = parse_path(request.path)
        if target is None:
            raise StatusError(404, "404 page not found", text=True)
        self.access.authorize(request)
        resource = self._route(request, target)
        if target.subresource == "log":
            return self.logs.read(request)
        view = View(request, resource)
        if request.verb == "get":
            return Reply(200, await self._get(request, resource, target, view))
        if request.verb in ("list", "watch", "deletecollection"):
            selection = Selection(resource, request.namespace, request.query, self.settings.minor)
            if request.verb == "watch":
                return self._watches.open(request, selection, view)
            records, metadata = await read_page(self.store, self.settings, selection, request)
            if request.verb == "deletecollection":
                self._delete_all(request, resource, records)
            return Reply(200, view.many(records, metadata))
        write = bodies.read_write(request, resource, target.subresource or "")
        try:
            status, document = self._write(request, write)
            own = document["kind"] == resource.kind and "name" in document["metadata"]
            body = view.one(Record(resource, document)) if own else encode(document)
        finally:
            self.run_controllers()
        return Reply(
            status, body, headers=[("Warning", f"299 - {quote(w)}") for w in write.warnings]
        )

    def run_controllers(self) -> None:
        """Let the server's controllers act on what has just changed."""
        self.extensions.run_controllers()
        self.after_write()

    def schedule_bookmarks(self) -> None:
        self._watches.schedule_bookmarks()

    def send_bookmarks(self) -> None:
        self._watches.send_bookmarks()

    def set_available(self, api_version: str, available: bool) -> None:
        self.catalog.set_available(api_version, available)

    def compact(self) -> None:
        self.store.compact()

    def snapshot(self) -> Snapshot:
        return self.store.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self.store.restore(snapshot)
        self.extensions.reload()

    @property
    def version(self) -> int:
        return self.store.version

    def seed(self, resource: Resource, document: Document) -> None:
        """Store an object as it is, over any of its name, adding only what every object has."""
        metadata = document["metadata"]
        if not resource.namespaced:
            metadata.pop("namespace", None)
        elif not self.store.record(NAMESPACES, None, metadata.setdefault("namespace", "default")):
            self._seed_namespace(metadata["namespace"])
        old = self.store.get(resource, metadata.get("namespace"), metadata["name"])
        if old and metadata.get("uid", old["metadata"]["uid"]) != old["metadata"]["uid"]:
            self.store.remove(resource, metadata.get("namespace"), metadata["name"])
            old = None
        metadata.setdefault("uid", dig(old, "metadata", "uid") or str(uuid.uuid4()))
        created = dig(old, "metadata", "creationTimestamp") or timestamp()
        metadata.setdefault("creationTimestamp", created)
        if "generation" in resource.traits:
            changed = old is None or old.get("spec") != document.get("spec")
            metadata.setdefault("generation", (dig(old, "metadata", "generation") or 0) + changed)
        self.writer.unenforced.record(resource, document, unenforced_in_seed(resource, document))
        self.store.put(resource, document)
        self.extensions.run_controllers()

    def _route(self, request: Request, target: Target) -> Resource:
        if f"{target.group}/{target.version}" in self.catalog.unavailable:
            raise unavailable()
        if target.plural == "watch":
            raise not_modelled("the deprecated /watch/ paths", "Use ?watch=true.")
        resource = self.catalog.find(target.group, target.version, target.plural)
        if resource is None or (target.namespace and not resource.namespaced):
            raise unknown_path(target.group)
        verbs = resource.verbs
        if resource.namespaced and not target.namespace:
            if target.name:
                raise unknown_path(target.group)
            verbs = ("list", "watch")
        if subresource := target.subresource:
            if not resource.group and subresource.split("/")[0] in UNMODELLED_SUBRESOURCES:
                raise not_modelled(request.resource)
            if subresource not in resource.subresources:
                missing = not_found(resource, target.name or "")
                raise missing if resource.custom else unknown_path(target.group)
            verbs = subresource_verbs(subresource)
        elif request.verb in (("create",) if target.name else ("update", "patch")):
            raise no_such_method()
        if request.verb not in verbs:
            raise no_such_method()
        return resource

    async def _get(self, request: Request, resource: Resource, target: Target, view: View) -> bytes:
        await await_version(self.store, self.settings, resource, requested_version(request) or 0)
        record = self.store.record(resource, target.namespace, target.name or "")
        if record is None:
            raise not_found(resource, target.name or "")
        if target.subresource == "scale":
            return encode(scale_of(resource, record.read(resource)))
        return view.one(record)

    def _delete_all(self, request: Request, resource: Resource, records: list[Record]) -> None:
        write = bodies.read_write(request, resource, "")
        options = bodies.read_deletion(request, write)
        try:
            for record in records:
                delete(self.writer, dataclasses.replace(write, name=record.name), options)
        finally:
            self.run_controllers()

    def _write(self, request: Request, write: Write) -> tuple[int, Document]:
        if request.verb == "delete":
            return 200, delete(self.writer, write, bodies.read_deletion(request, write))
        if request.verb == "patch":
            return self._patch(request, write)
        if request.verb == "create":
            return 201, self._post(request, write)
        body = bodies.read_object(
            request,
            schema_of(write.resource) if write.subresource != "scale" else model_schema("V1Scale"),
        )
        missing = self.store.record(write.resource, write.namespace, write.name or "") is None
        if missing and "upsert" in write.resource.traits and not write.subresource:
            if isinstance(dig(body, "metadata"), dict):
                body["metadata"].pop("resourceVersion", None)
            return 201, self.writer.create(write, body)
        return 200, self._update(write, body, self.writer.existing(write))

    def _post(self, request: Request, write: Write) -> Document:
        resource = write.resource
        if resource.custom or not (write.subresource or resource.verbs == ("create",)):
            return self.writer.create(write, bodies.read_object(request, schema_of(resource)))
        model = _ACTIONS.get(request.resource, f"V1{resource.kind}")
        body = bodies.read_unstored(request, model_schema(model))
        match request.resource:
            case "pods/eviction":
                return evict(self.writer, write, body)
            case "pods/binding" | "bindings":
                name = write.name or dig(body, "metadata", "name")
                return bind(self.writer, dataclasses.replace(write, resource=PODS, name=name), body)
            case "serviceaccounts/token":
                return self.access.issue_token(self.writer.existing(write), body)
        return review(self.access, request, resource, body)

    def _update(self, write: Write, body: Any, old: Document) -> Document:
        if write.subresource != "scale":
            return self.writer.update(write, body, old)
        new = self.writer.update(write, scaled(write.resource, old, body), old)
        return scale_of(write.resource, new)

    def _patch(self, request: Request, write: Write) -> tuple[int, Document]:
        resource, kind = write.resource, bodies.media_type(request)
        accepted = [bodies.JSON_PATCH, bodies.MERGE_PATCH, bodies.APPLY_PATCH]
        patch = bodies.read_body(
            request, accepted + [bodies.STRATEGIC_PATCH] * (not resource.custom)
        )
        if kind == bodies.APPLY_PATCH:
            if write.subresource == "scale":
                raise not_modelled("apply on the scale subresource", "Use a merge patch.")
            document, created = self.writer.apply(write, patch, force=flag(request, "force"))
            return 201 if created else 200, document
        if "force" in request.query:
            cause = not_allowed("force", "may not be specified for non-apply patch")
            raise invalid_options("PatchOptions", cause)
        old = self.writer.existing(write)
        target = scale_of(resource, old) if write.subresource == "scale" else clone(old)
        if kind == bodies.JSON_PATCH:
            body = patches.json_patch(target, patch)
        elif not isinstance(patch, dict):
            raise StatusError(400, "error decoding patch: a merge patch is a JSON object")
        elif kind == bodies.MERGE_PATCH:
            body = patches.merge_patch(target, patch)
        else:
            body = patches.strategic_patch(target, patch, schema_of(resource))
        return 200, self._update(write, body, old)

    def _bootstrap(self) -> None:
        for name in ("default", "kube-node-lease", "kube-public", "kube-system"):
            self._seed_namespace(name)
        for name, value in (("system-cluster-critical", 0), ("system-node-critical", 1000)):
            priority = {"metadata": {"name": name}, "value": 2_000_000_000 + value}
            self.seed(BUILT_IN["priorityclasses.scheduling.k8s.io"], priority)
        everything = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}
        role = {"metadata": {"name": "cluster-admin"}, "rules": [everything]}
        self.seed(BUILT_IN["clusterroles.rbac.authorization.k8s.io"], role)

    def _seed_namespace(self, name: str) -> None:
        metadata = {"name": name, "labels": {"kubernetes.io/metadata.name": name}}
        spec, status = {"finalizers": ["kubernetes"]}, {"phase": "Active"}
        self.seed(NAMESPACES, {"metadata": metadata, "spec": spec, "status": status})
