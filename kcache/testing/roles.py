"""The Roles that a program needs, from the requests that it made, and a user who has only those."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml

from kcache import UnknownResourceError
from kcache.objects.documents import dig
from kcache.testing.apiserver.authorization import OPEN_TO_ALL
from kcache.testing.apiserver.bodies import APPLY_PATCH
from kcache.testing.apiserver.messages import READ_VERBS, WRITE_VERBS, Document, Request
from kcache.testing.errors import ManifestError
from kcache.testing.manifests import load_manifests
from kcache.testing.objects import Objects
from kcache.testing.request_log import Resolver
from kcache.util import clock

_RBAC = "rbac.authorization.k8s.io"
_VERBS = (*READ_VERBS, *WRITE_VERBS)
_LEASES = ("coordination.k8s.io", "leases")
_GRANT_TIMEOUT = 60


class Right(NamedTuple):
    """What one request needs. It is made of strings, so that xdist can pass it on."""

    group: str
    resource: str
    verb: str
    namespace: str
    """Empty for a cluster-scoped resource, and `*` for all namespaces."""
    name: str = ""
    """Empty for any."""


class Needs:
    """Collects the rights that a server's requests need. Clearing the log does not clear it."""

    def __init__(self, resolve: Resolver) -> None:
        self._resolve = resolve
        self._rights: set[Right] = set()
        self._owners: set[tuple[str, str]] = set()
        """Each kind that was named as a blocking owner, and the namespace in which it was."""

    def note(self, request: Request) -> None:
        """Runs on the server's thread, where names cannot be resolved."""
        if request.resource in OPEN_TO_ALL or request.verb not in _VERBS:
            return
        namespace, metadata = request.namespace or "", _metadata(request)
        for verb in {request.verb, *_implied_verbs(request, metadata)}:
            # Other names come from a test's data, but an election's is the program's own.
            is_named = (request.group, request.resource) == _LEASES and verb != "create"
            name = (request.name or "") if is_named else ""
            self._rights.add(Right(request.group, request.resource, verb, namespace, name))
        references = metadata.get("ownerReferences")
        for owner in references if isinstance(references, list) else ():
            if dig(owner, "blockOwnerDeletion"):
                group = str(owner.get("apiVersion")).rpartition("/")[0]
                self._owners.add((f"{owner.get('kind')}.{group}".removesuffix("."), namespace))

    def rights(self) -> set[Right]:
        rights = set()
        for right in self._rights.copy():
            with contextlib.suppress(UnknownResourceError):
                name = f"{right.resource.partition('/')[0]}.{right.group}".removesuffix(".")
                if not right.namespace and self._resolve(name).namespaced:
                    right = right._replace(namespace="*")
            rights.add(right)
        # The admission plugin OwnerReferencesPermissionEnforcement asks for these.
        for kind, namespace in self._owners.copy():
            with contextlib.suppress(UnknownResourceError):
                owner = self._resolve(kind)
                where = namespace if owner.namespaced else ""
                rights.add(Right(owner.group, f"{owner.plural}/finalizers", "update", where))
        return rights


def _metadata(request: Request) -> Document:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if request.body and isinstance(metadata := dig(request.json(), "metadata"), dict):
            return metadata
    return {}


def _implied_verbs(request: Request, metadata: Document) -> Iterator[str]:
    """What the same code does on a day that no test has shown."""
    if request.verb == "watch":  # A cache lists, and its reads go to the server while it is stale.
        yield from ("get", "list")
    is_apply = request.headers.get("Content-Type", "").startswith(APPLY_PATCH)
    if is_apply and "/" not in request.resource and "uid" not in metadata:
        yield "create"
    if (request.resource, request.verb) == ("events", "create"):  # A repeat raises its count.
        yield "patch"


def roles(name: str, rights: Collection[Right]) -> list[Document]:
    """A ClusterRole, and a Role for each namespace, as far as the rights call for them."""
    # A program that reads all namespaces also writes to all, though its tests used only some.
    is_everywhere = any(right.namespace == "*" for right in rights)

    def place(right: Right) -> str:
        is_local = not is_everywhere or (right.group, right.resource) == _LEASES
        return right.namespace if is_local and right.namespace != "*" else ""

    verbs = defaultdict[tuple[str, str, str, str], set[str]](set)
    for right in rights:
        verbs[place(right), right.group, right.resource, right.name].add(right.verb)
    rules = defaultdict[str, list[Document]](list)
    for (namespace, group, resource, only), allowed in sorted(verbs.items()):
        rule = {"apiGroups": [group], "resources": [resource]}
        rule |= {"resourceNames": [only]} if only else {}
        rules[namespace].append(rule | {"verbs": sorted(allowed, key=_VERBS.index)})
    return [
        {
            "apiVersion": f"{_RBAC}/v1",
            "kind": "Role" if namespace else "ClusterRole",
            "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
            "rules": each,
        }
        for namespace, each in rules.items()
    ]


def write_roles(path: Path, rights: Iterable[tuple[str, ...]]) -> None:
    documents = roles(path.stem, [Right(*each) for each in rights])
    text = yaml.safe_dump_all(documents, sort_keys=False, default_flow_style=None)
    path.write_text(f"# Written by pytest --kcache-write-role.\n{text}")


def grant(objects: Objects, source: str | os.PathLike[str], user: str) -> None:
    """Bind the Roles and ClusterRoles of a manifest to a user, and wait until they are in force."""
    found = [each for each in load_manifests(source) if each["kind"] in ("Role", "ClusterRole")]
    if not found:
        raise ManifestError("the manifest holds no Role or ClusterRole")
    for role in objects.load(msgspec.json.encode({"kind": "List", "items": found}).decode()):
        name, namespace = role["metadata"]["name"], role["metadata"].get("namespace")
        binding = {
            "apiVersion": f"{_RBAC}/v1",
            "kind": f"{role['kind']}Binding",
            "metadata": {"generateName": f"{user}-"},
            "roleRef": {"apiGroup": _RBAC, "kind": role["kind"], "name": name},
            "subjects": [{"apiGroup": _RBAC, "kind": "User", "name": user}],
        }
        objects.create(binding, namespace=namespace)
        if rule := next((each for each in role.get("rules") or () if "resources" in each), None):
            _wait_until_allowed(objects, user, namespace, rule)


def _wait_until_allowed(objects: Objects, user: str, namespace: str | None, rule: Document) -> None:
    """A real server authorizes from a cache of its own."""
    resource, _, subresource = rule["resources"][0].partition("/")
    action = {"group": rule["apiGroups"][0], "resource": resource, "subresource": subresource}
    action |= {"verb": rule["verbs"][0], "namespace": namespace or ""}
    action["name"] = next(iter(rule.get("resourceNames", ())), "")
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
    spec, deadline = {"user": user, "resourceAttributes": action}, clock.now() + _GRANT_TIMEOUT
    while not objects.create(review | {"spec": spec})["status"]["allowed"]:
        if clock.now() > deadline:
            raise TimeoutError(f"{user} still may not {action} after {_GRANT_TIMEOUT} s")
        time.sleep(0.02)
