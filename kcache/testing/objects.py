"""A test's own access to a server's objects: synchronous, unlogged, and untouched by faults."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from kcache import ApiError
from kcache.objects.documents import dig
from kcache.objects.plain import to_plain
from kcache.objects.resources import custom_name
from kcache.testing.apiserver.bodies import APPLY_PATCH, JSON_PATCH, MERGE_PATCH
from kcache.testing.apiserver.messages import JSON, Document, decode
from kcache.testing.apiserver.resources import DEFINITIONS, NAMESPACES, Resource
from kcache.testing.backend import Backend
from kcache.testing.manifests import load_manifests
from kcache.testing.request_log import poll

_SET_BY_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")


class Objects:
    """Reads and writes a test server's objects.

    Objects go in as dicts or models, and come out as camelCase dicts that are the caller's own.

    A resource is a model class or any of kubectl's spellings. A namespace defaults to `default`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def seed(self, *objects: Any) -> None:
        """Store objects exactly as given, of any size, over any of the same name.

        Nothing is defaulted or validated, and `status` is kept. Missing namespaces are created.
        """
        documents = [self._document(each) for each in objects]
        for document in documents:
            if not isinstance(dig(document, "metadata", "name"), str):
                raise ValueError(f"a {document['kind']} to seed has no metadata.name")
        if not self._backend.seed(documents):
            for document in documents:
                self._load(document, "default", "Ignore")

    def load(
        self, source: str | os.PathLike[str] | type, *, namespace: str = "default"
    ) -> builtins.list[Document]:
        """Apply the manifests in a file, a folder or a text, and return the stored objects.

        Unknown fields are errors. Namespaces and definitions go first, missing namespaces are
        created, and a `status` is written too. A `CustomResource` class stands for its definition.
        """
        given: Any = source
        documents = [given.crd()] if custom_name(given) else load_manifests(given)
        first = (NAMESPACES.kind, DEFINITIONS.kind)
        order = sorted(range(len(documents)), key=lambda n: documents[n]["kind"] not in first)
        stored = {}
        for n in order:
            kind, name = documents[n]["kind"], documents[n]["metadata"].get("name")
            try:
                stored[n] = self._load(documents[n], namespace)
            except ApiError as error:
                message = f"{kind} {name}: {error}"
                raise ApiError(message, status=error.status, body=error.body) from None
        return [stored[n] for n in range(len(documents))]

    def create(self, body: Any, *, namespace: str | None = None) -> Document:
        """Create an object as a client would, with defaults and validation, and return it."""
        document = self._document(body)
        namespace = namespace or dig(document, "metadata", "namespace")
        resource = self._backend.resource_of(document)
        stored = self._send("POST", _path(resource, namespace), document)
        if resource is DEFINITIONS:
            self._backend.await_definition(stored)
        return stored

    def get(self, resource: str | type, name: str, namespace: str | None = None) -> Document | None:
        """The object, or None if there is none."""
        try:
            return self._send("GET", _path(self._backend.resolve(resource), namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def list(
        self,
        resource: str | type,
        namespace: str | None = None,
        *,
        label_selector: str = "",
        field_selector: str = "",
    ) -> builtins.list[Document]:
        """The objects of one namespace, or by default of all."""
        found = self._backend.resolve(resource)
        query = {"labelSelector": label_selector, "fieldSelector": field_selector}
        items = self._send("GET", found.path(quote(namespace or "", safe="")), query=query)["items"]
        return [{"apiVersion": found.api_version, "kind": found.kind} | item for item in items]

    def patch(
        self,
        resource: str | type,
        name: str,
        namespace: str | None = None,
        *,
        body: Mapping[str, Any] | builtins.list[Any],
        subresource: str | None = None,
    ) -> Document:
        """Apply a merge patch or, given a list, a JSON patch."""
        names = [name, subresource] if subresource else [name]
        path = _path(self._backend.resolve(resource), namespace, *names)
        return self._send(
            "PATCH", path, body, JSON_PATCH if isinstance(body, list) else MERGE_PATCH
        )

    def delete(
        self,
        resource: str | type,
        name: str,
        namespace: str | None = None,
        *,
        grace_period: int | None = None,
    ) -> None:
        """Delete as kubectl does, with dependents in the background. Finalizers still hold."""
        options = {"gracePeriodSeconds": grace_period, "propagationPolicy": "Background"}
        self._send("DELETE", _path(self._backend.resolve(resource), namespace, name), options)

    async def wait_for(
        self,
        resource: str | type,
        name: str,
        namespace: str | None = None,
        *,
        until: Callable[[Document], object] = lambda _: True,
        timeout: float = 10,
    ) -> Document:
        """Wait for an object to exist and satisfy `until`, in which a missing key means not yet."""
        last: Document | None = None

        def look() -> Document | None:
            nonlocal last
            last = self.get(resource, name, namespace)
            try:
                return last if last is not None and until(last) else None
            except LookupError:
                return None

        def failure() -> str:
            if last is None:
                return f"{resource} {name!r} does not exist"
            # Only the status: the rest may be a Secret's data.
            return f"{resource} {name!r} is not as wanted; its status is {last.get('status')}"

        return await poll(look, timeout, failure)

    async def wait_gone(
        self, resource: str | type, name: str, namespace: str | None = None, *, timeout: float = 10
    ) -> None:
        """Wait until there is no such object."""

        def failure() -> str:
            finalizers = dig(self.get(resource, name, namespace), "metadata", "finalizers")
            return f"{resource} {name!r} still exists, with finalizers {finalizers or []}"

        await poll(lambda: self.get(resource, name, namespace) is None or None, timeout, failure)

    def _load(self, document: Document, namespace: str, validation: str = "Strict") -> Document:
        resource, metadata = self._backend.resource_of(document), document["metadata"]
        for key in _SET_BY_SERVER:
            metadata.pop(key, None)
        namespace = metadata.get("namespace") or namespace
        if resource.namespaced and self.get("namespaces", namespace) is None:
            self._send("POST", NAMESPACES.path(), {"metadata": {"name": namespace}})
        query = {"fieldValidation": validation, "fieldManager": "kcache-testing"}
        if metadata.get("name") and self.get(str(resource), metadata["name"], namespace):
            path = _path(resource, namespace, metadata["name"])
            stored = self._send("PATCH", path, document, APPLY_PATCH, query | {"force": "true"})
        else:
            stored = self._send("POST", _path(resource, namespace), document, query=query)
        if resource is DEFINITIONS:
            self._backend.await_definition(stored)
        elif document.get("status") and "status" in resource.subresources:
            path = _path(resource, namespace, stored["metadata"]["name"], "status")
            stored = self._send("PATCH", path, {"status": document["status"]}, MERGE_PATCH, query)
        return stored

    def _document(self, value: Any) -> Document:
        document = decode(msgspec.json.encode(to_plain(value)))
        if not isinstance(document, dict):
            raise TypeError(f"an object is a dict or a model, not a {type(value).__name__}")
        if hasattr(value, "openapi_types") and not document.get("kind"):
            resource = self._backend.resolve(type(value))
            document |= {"apiVersion": resource.api_version, "kind": resource.kind}
        if not (document.get("apiVersion") and document.get("kind")):
            raise ValueError("an object needs an apiVersion and a kind")
        return document

    def _send(
        self,
        method: str,
        path: str,
        body: Any = None,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
    ) -> Document:
        data = b"" if body is None else msgspec.json.encode(to_plain(body))
        reply = self._backend.send(method, path, query or {}, content_type, data)
        if reply.status >= 300:
            text = reply.body.decode()
            message = decode(reply.body)["message"] if text.startswith("{") else text.strip()
            raise ApiError(message, status=reply.status, body=text)
        document: Document = decode(reply.body)
        return document


def _path(resource: Resource, namespace: str | None, *names: str) -> str:
    if "" in names:
        raise ValueError("a name cannot be empty")
    return resource.path(*(quote(each, safe="") for each in (namespace or "default", *names)))
