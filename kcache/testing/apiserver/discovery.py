"""Discovery, /version, and as much OpenAPI as kubectl needs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

from kcache.testing.apiserver.catalog import Catalog, version_rank
from kcache.testing.apiserver.messages import JSON, Document, Reply, Request, encode
from kcache.testing.apiserver.resources import BUILT_IN_GROUPS, Resource
from kcache.testing.apiserver.settings import Settings
from kcache.testing.apiserver.status import (
    StatusError,
    no_such_method,
    no_such_path,
    not_modelled,
)
from kcache.testing.apiserver.views import not_acceptable, offers

_AGGREGATED_GROUP = "apidiscovery.k8s.io"
_OPENAPI_INFO = {"title": "Kubernetes", "version": ""}
_SWAGGER_PROTOBUF = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf"
# Only its first field, the version. kubectl reads it to validate a List, and then checks nothing.
_EMPTY_SWAGGER = b"\n\x032.0"
_READ_WRITE = ("get", "patch", "update")
# The group, version and kind of each subresource's body where it is not its parent's, and verbs.
SUBRESOURCES = {
    **dict.fromkeys(["status", "approval", "ephemeralcontainers", "resize"], (None, _READ_WRITE)),
    "log": (None, ("get",)),
    "finalize": (None, ("update",)),
    "scale": (("autoscaling", "v1", "Scale"), _READ_WRITE),
    "binding": (("", "", "Binding"), ("create",)),
    "eviction": (("policy", "v1", "Eviction"), ("create",)),
    "token": (("authentication.k8s.io", "v1", "TokenRequest"), ("create",)),
}
UNMODELLED_SUBRESOURCES = {"exec", "attach", "portforward", "proxy"}


def subresource_verbs(name: str) -> tuple[str, ...]:
    return SUBRESOURCES[name][1]


def unknown_path(group: str) -> StatusError:
    known = group in BUILT_IN_GROUPS
    return no_such_path() if known else StatusError(404, "404 page not found", text=True)


def unavailable() -> StatusError:
    return StatusError(503, "service unavailable", text=True)


class Discovery:
    """Answers the requests that ask what the server is and serves."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        self._revision = -1
        self._tree: dict[str, dict[str, list[Resource]]] = {}

    def answer(self, request: Request) -> Reply:
        if request.method != "GET":
            raise no_such_method()
        self._refresh()
        match request.path.strip("/").split("/"):
            case ["version"]:
                document = self._version()
            case ["api" | "apis" as root]:
                return self._root(request, core=root == "api")
            case ["apis", group]:
                if group not in self._tree:
                    raise unknown_path(group)
                document = {"kind": "APIGroup", "apiVersion": "v1"} | self._group(group)
            case ["api", version]:
                document = self._resource_list("", version)
            case ["apis", group, version]:
                document = self._resource_list(group, version)
            case ["openapi", "v2"]:
                if "protobuf" in request.headers.get("Accept", ""):
                    return Reply(200, _EMPTY_SWAGGER, _SWAGGER_PROTOBUF)
                document = {"swagger": "2.0", "info": _OPENAPI_INFO, "paths": {}}
            case ["openapi", "v3"]:
                paths = dict.fromkeys(r.path().rpartition("/")[0] for r in self._catalog)
                document = {
                    "paths": {p[1:]: {"serverRelativeURL": f"/openapi/v3{p}"} for p in paths}
                }
            case ["openapi", "v3", "api", version]:
                document = _openapi(self._resources("", version))
            case ["openapi", "v3", "apis", group, version]:
                document = _openapi(self._resources(group, version))
            case _:
                raise not_modelled(request.path)
        return Reply(200, encode(document))

    def _refresh(self) -> None:
        if self._revision == self._catalog.revision:
            return
        self._revision = self._catalog.revision
        tree: dict[str, dict[str, list[Resource]]] = {}
        for resource in self._catalog:
            tree.setdefault(resource.group, {}).setdefault(resource.version, []).append(resource)
        for api_version in self._catalog.unavailable:
            group, _, version = api_version.rpartition("/")
            tree.setdefault(group, {}).setdefault(version, [])
        groups = [group for group in tree if group in BUILT_IN_GROUPS]
        groups += sorted(tree.keys() - BUILT_IN_GROUPS)
        self._tree = {
            group: {
                version: sorted(tree[group][version], key=lambda resource: resource.plural)
                for version in sorted(tree[group], key=version_rank)
            }
            for group in groups
        }

    def _version(self) -> Document:
        return {
            "major": "1",
            "minor": str(self._settings.minor),
            "gitVersion": f"v{self._settings.release}",
            "gitCommit": "",
            "gitTreeState": "clean",
            "buildDate": "1970-01-01T00:00:00Z",
            "goVersion": "",
            "compiler": "kcache.testing",
            "platform": "linux/amd64",
        }

    def _root(self, request: Request, *, core: bool) -> Reply:
        groups = [group for group in self._tree if core == (group == "")]
        served = "v2" if self._settings.minor >= 30 else "v2beta1"
        wanted = (_AGGREGATED_GROUP, served, "APIGroupDiscoveryList")
        for offer in offers(request):
            if "as" not in offer:
                break
            offered = (offer.get("g"), offer.get("v"), offer["as"])
            if self._settings.aggregated_discovery and offered == wanted:
                return self._aggregated(request, groups, served)
        else:
            raise not_acceptable()
        if core:
            address = {"clientCIDR": "0.0.0.0/0", "serverAddress": request.headers.get("Host", "")}
            document: Document = {"kind": "APIVersions", "versions": ["v1"]}
            document["serverAddressByClientCIDRs"] = [address]
        else:
            document = {"kind": "APIGroupList", "apiVersion": "v1"}
            document["groups"] = [self._group(group) for group in groups]
        return Reply(200, encode(document))

    def _aggregated(self, request: Request, groups: list[str], served: str) -> Reply:
        items = [
            {
                "metadata": {"name": group} if group else {},
                "versions": [self._aggregated_version(group, each) for each in self._tree[group]],
            }
            for group in groups
        ]
        kind = "APIGroupDiscoveryList"
        head = {"kind": kind, "apiVersion": f"{_AGGREGATED_GROUP}/{served}", "metadata": {}}
        body = encode(head | {"items": items})
        tag = f'"{hashlib.sha256(body).hexdigest().upper()}"'
        headers = [("ETag", tag), ("Vary", "Accept"), ("Cache-Control", "public")]
        if request.headers.get("If-None-Match") == tag:
            return Reply(304, headers=headers)
        return Reply(200, body, f"{JSON};g={_AGGREGATED_GROUP};v={served};as={kind}", headers)

    def _aggregated_version(self, group: str, version: str) -> Document:
        if _api_version(group, version) in self._catalog.unavailable:
            return {"version": version, "freshness": "Stale"}
        resources = [_aggregated_entry(resource) for resource in self._tree[group][version]]
        return {"version": version, "freshness": "Current", "resources": resources}

    def _group(self, group: str) -> Document:
        versions = [{"groupVersion": f"{group}/{v}", "version": v} for v in self._tree[group]]
        return {"name": group, "versions": versions, "preferredVersion": versions[0]}

    def _resources(self, group: str, version: str) -> list[Resource]:
        if _api_version(group, version) in self._catalog.unavailable:
            raise unavailable()
        if version not in self._tree.get(group, ()):
            raise unknown_path(group)
        return self._tree[group][version]

    def _resource_list(self, group: str, version: str) -> Document:
        entries = [entry for each in self._resources(group, version) for entry in _entries(each)]
        for entry in entries:
            if self._settings.minor < 27 and group in BUILT_IN_GROUPS:
                entry["singularName"] = ""
        head = {"kind": "APIResourceList"} | ({"apiVersion": "v1"} if group else {})
        return head | {"groupVersion": _api_version(group, version), "resources": entries}


def _api_version(group: str, version: str) -> str:
    return f"{group}/{version}" if group else version


def _aliases(resource: Resource) -> Document:
    aliases = {"shortNames": resource.short_names, "categories": resource.categories}
    return {key: value for key, value in aliases.items() if value}


def _entries(resource: Resource) -> Iterator[Document]:
    common = {"namespaced": resource.namespaced, "kind": resource.kind}
    names = {"name": resource.plural, "singularName": resource.singular}
    yield common | names | {"verbs": resource.verbs} | _aliases(resource)
    for name in resource.subresources:
        body, verbs = SUBRESOURCES[name]
        entry = common | {"name": f"{resource.plural}/{name}", "singularName": "", "verbs": verbs}
        yield entry | {key: value for key, value in _kind(*body or ("", "", "")).items() if value}


def _kind(group: str, version: str, kind: str) -> Document:
    return {"group": group, "version": version, "kind": kind}


def _aggregated_entry(resource: Resource) -> Document:
    # Built-in resources leave out the group and version when those are the resource's own.
    own = (resource.group, resource.version) if resource.custom else ("", "")
    entry: Document = {
        "resource": resource.plural,
        "responseKind": _kind(*own, resource.kind),
        "scope": "Namespaced" if resource.namespaced else "Cluster",
        "singularResource": resource.singular,
        "verbs": resource.verbs,
    }
    for name in resource.subresources:
        body, verbs = SUBRESOURCES[name]
        kind = _kind(*body) if body else entry["responseKind"]
        subresource = {"subresource": name, "responseKind": kind, "verbs": verbs}
        entry.setdefault("subresources", []).append(subresource)
    return entry | _aliases(resource)


def _openapi(resources: list[Resource]) -> Document:
    """No schemas: only what tells kubectl to leave validation to the server."""
    parameter = {"name": "fieldValidation", "in": "query", "schema": {"type": "string"}}
    paths = {
        resource.path("{namespace}", "{name}"): {
            "patch": {
                "parameters": [parameter],
                "requestBody": {"content": {"application/merge-patch+json": {}}},
                "responses": {"200": {"description": "OK"}},
                "x-kubernetes-group-version-kind": _kind(
                    resource.group, resource.version, resource.kind
                ),
            }
        }
        for resource in resources
    }
    return {"openapi": "3.0.0", "info": _OPENAPI_INFO, "paths": paths}
