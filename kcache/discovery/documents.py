"""Discovery documents: the server's two formats, and the one form in which kcache keeps them."""

from __future__ import annotations

import re
from typing import Any, Literal

import msgspec


class _Struct(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    """Has the camelCase names of Kubernetes JSON."""


class Entry(_Struct):
    """A resource or subresource, in the shape of the legacy `APIResource`."""

    name: str
    singular_name: str
    namespaced: bool
    kind: str
    verbs: tuple[str, ...]
    short_names: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    group: str = ""
    version: str = ""


class GroupVersion(_Struct):
    """One version of one API group, and its resources. Without aggregation it starts `unasked`."""

    group: str
    version: str
    state: Literal["current", "unavailable", "unasked"]
    entries: tuple[Entry, ...] = ()
    """Unless the state is `current`, only the last that were known."""

    @property
    def name(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def path(self) -> str:
        return f"/apis/{self.name}" if self.group else f"/api/{self.name}"


class Root(_Struct):
    """What `/api` or `/apis` lists. Within a group, preferred versions come first."""

    versions: list[GroupVersion]
    aggregated: bool
    etag: str | None
    checked: float
    """When the server last confirmed it, in seconds since the epoch."""


class ServerVersion(msgspec.Struct):
    """The text of `/version`, and when it was fetched."""

    document: str
    checked: float

    @property
    def minor(self) -> int | None:
        """The N of the Kubernetes 1.N that the server behaves as."""
        try:
            fields = msgspec.json.decode(self.document, type=dict[str, object])
        except msgspec.DecodeError:
            return None
        # Providers add to the number, as in "31+", and some builds leave it empty.
        for name, prefix in (("emulationMinor", ""), ("minor", ""), ("gitVersion", r"v?1\.")):
            if found := re.match(prefix + r"(\d{1,4})", str(fields.get(name))):
                return int(found[1])
        return None


# What servers send. Go writes an empty list as null, and extension servers omit what they like.


class _Kind(_Struct):
    """A `GroupVersionKind`."""

    kind: str = ""
    group: str = ""
    version: str = ""


class _Subresource(_Struct):
    """An `APISubresourceDiscovery`."""

    subresource: str
    response_kind: _Kind | None = None
    verbs: tuple[str, ...] | None = None


class _Resource(_Struct):
    """An `APIResourceDiscovery`."""

    resource: str
    response_kind: _Kind | None = None
    scope: str = ""
    singular_resource: str = ""
    verbs: tuple[str, ...] | None = None
    short_names: tuple[str, ...] | None = None
    categories: tuple[str, ...] | None = None
    subresources: list[_Subresource] | None = None


class _Version(_Struct):
    """An `APIVersionDiscovery`, or a version of a legacy group."""

    version: str
    resources: list[_Resource] | None = None
    freshness: str = ""


class _Metadata(_Struct):
    """An `ObjectMeta`."""

    name: str = ""


class _AggregatedGroup(_Struct):
    """An `APIGroupDiscovery`."""

    metadata: _Metadata | None = None
    versions: list[_Version] | None = None


class _LegacyGroup(_Struct):
    """An `APIGroup`."""

    name: str
    versions: list[_Version] | None = None
    preferred_version: _Version | None = None


class _Listing(_Struct):
    """Any reply to `/api` or `/apis`."""

    kind: Literal["APIGroupDiscoveryList", "APIGroupList", "APIVersions"]
    items: list[_AggregatedGroup] | None = None
    groups: list[_LegacyGroup] | None = None
    versions: list[str] | None = None


class _LegacyResource(_Struct):
    """An `APIResource`."""

    name: str
    singular_name: str = ""
    namespaced: bool = False
    kind: str = ""
    verbs: tuple[str, ...] | None = None
    short_names: tuple[str, ...] | None = None
    categories: tuple[str, ...] | None = None
    group: str = ""
    version: str = ""


class _LegacyResources(_Struct):
    """An `APIResourceList`."""

    group_version: str
    resources: list[_LegacyResource] | None = None


def read_root(body: bytes, etag: str | None, checked: float) -> Root:
    """Decode `/api` or `/apis` in any format. Raises ValueError for anything else."""
    listing = _decode(body, _Listing)
    if listing.kind == "APIGroupDiscoveryList":
        versions = [
            _from_aggregated(group.metadata.name if group.metadata else "", version)
            for group in listing.items or ()
            for version in group.versions or ()
        ]
        return Root(versions, True, etag, checked)
    versions = [GroupVersion("", version, "unasked") for version in listing.versions or ()]
    for group in listing.groups or ():
        names = [version.version for version in group.versions or ()]
        if group.preferred_version and group.preferred_version.version in names:
            names.insert(0, group.preferred_version.version)
        versions += [GroupVersion(group.name, name, "unasked") for name in dict.fromkeys(names)]
    # No ETag: an unchanged list of groups says nothing of the resources in them.
    return Root(versions, False, None, checked)


def read_entries(body: bytes) -> tuple[Entry, ...]:
    """Decode a legacy `APIResourceList`. Raises ValueError for anything else."""
    return tuple(
        Entry(
            each.name,
            each.singular_name,
            each.namespaced,
            each.kind,
            each.verbs or (),
            each.short_names or (),
            each.categories or (),
            each.group,
            each.version,
        )
        for each in _decode(body, _LegacyResources).resources or ()
    )


def legacy_groups(root: Root) -> bytes:
    """The `APIGroupList` that the server gives for `/apis`."""
    groups: dict[str, list[dict[str, str]]] = {}
    for each in root.versions:
        groups.setdefault(each.group, []).append(
            {"groupVersion": each.name, "version": each.version}
        )
    listed = [
        {"name": name, "versions": versions, "preferredVersion": versions[0]}
        for name, versions in groups.items()
    ]
    return msgspec.json.encode({"kind": "APIGroupList", "apiVersion": "v1", "groups": listed})


def legacy_resources(served: GroupVersion) -> bytes:
    """The server's `APIResourceList`, less the storage hashes that aggregation leaves out."""
    document: dict[str, Any] = {"kind": "APIResourceList"}
    if served.group:
        document["apiVersion"] = "v1"
    document |= {"groupVersion": served.name, "resources": served.entries}
    return msgspec.json.encode(document)


def _decode(body: bytes, shape: type[Any]) -> Any:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.DecodeError as error:
        raise ValueError(f"the reply is not a discovery document ({error})") from None


def _from_aggregated(group: str, version: _Version) -> GroupVersion:
    def entry(name: str, kind: _Kind, verbs: tuple[str, ...] | None, scope: str) -> Entry:
        made = Entry(name, "", scope == "Namespaced", kind.kind, verbs or ())
        # The legacy form names these only where they differ, as for a `Scale`.
        if kind.version and (kind.group, kind.version) != (group, version.version):
            made.group, made.version = kind.group, kind.version
        return made

    entries = []
    for each in version.resources or ():
        # One without a kind exists only to hold subresources.
        if each.response_kind and each.response_kind.kind:
            parent = entry(each.resource, each.response_kind, each.verbs, each.scope)
            parent.singular_name = each.singular_resource
            parent.short_names, parent.categories = each.short_names or (), each.categories or ()
            entries.append(parent)
        for sub in each.subresources or ():
            name = f"{each.resource}/{sub.subresource}"
            entries.append(entry(name, sub.response_kind or _Kind(), sub.verbs, each.scope))
    state: Any = "unavailable" if version.freshness == "Stale" else "current"
    return GroupVersion(group, version.version, state, tuple(entries))
