"""The resources that are being served."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from kcache import UnknownResourceError
from kcache.objects.resources import custom_name
from kcache.testing.apiserver.resources import BUILT_IN_VERSIONS, Resource


class Catalog:
    """The resources that are served now: built-in ones, and those of definitions."""

    def __init__(self, minor: int) -> None:
        self.revision = 0
        """Changes whenever discovery's answers do."""
        self.unavailable: Counter[str] = Counter()
        """The group versions that answer 503, each with the number of its causes."""
        self._served: dict[str, list[Resource]] = {}
        for resource in BUILT_IN_VERSIONS:
            if minor in resource.minors:
                self._served.setdefault(str(resource), []).append(resource)
        # Logs and faults may still speak of a resource whose definition is gone.
        self._removed: dict[str, list[Resource]] = {}

    def __iter__(self) -> Iterator[Resource]:
        # Over a copy, as the test's thread reads this while the server's may be changing it.
        return (resource for versions in list(self._served.values()) for resource in versions)

    def find(self, group: str, version: str, plural: str) -> Resource | None:
        versions = self.versions(f"{plural}.{group}" if group else plural)
        return next((r for r in versions if (r.group, r.version) == (group, version)), None)

    def versions(self, name: str) -> list[Resource]:
        """The served versions of `plural.group`, the preferred one first."""
        return self._served.get(name, [])

    def for_kind(self, api_version: str, kind: str) -> Resource:
        for resource in self:
            if resource.kind == kind and resource.api_version == api_version:
                return resource
        raise UnknownResourceError(f"the server has no kind {kind!r} in {api_version!r}")

    def resolve(self, name: str | type) -> Resource:
        """Find a resource by model class, or by any of kubectl's spellings."""
        if custom := custom_name(name):
            api_version, _, kind = custom.rpartition("/")
            return self.for_kind(api_version, kind)
        if isinstance(name, type):
            found = re.fullmatch(r"(Events)?.*?V\d+(?:(?:alpha|beta)\d+)?(.+)", name.__name__)
            name = found[2] + (".events.k8s.io" if found[1] else "") if found else name.__name__
        if versions := self.versions(name):
            return versions[0]
        word, _, group = name.lower().partition(".")
        gone = [r for versions in list(self._removed.values()) for r in versions]
        for resource in (*self, *gone):
            words = (resource.plural, resource.singular, resource.kind.lower())
            groups = ("", resource.group, f"{resource.version}.{resource.group}")
            if word in words + resource.short_names and group in groups:
                return resource
        raise UnknownResourceError(f"the server has no resource named {name!r}")

    def define(self, name: str, versions: list[Resource]) -> None:
        if versions:
            self._served[name] = sorted(versions, key=lambda r: version_rank(r.version))
        elif name in self._served:
            self._removed[name] = self._served.pop(name)
        self.revision += 1

    def set_available(self, api_version: str, available: bool) -> None:
        """Counted, since a fault and an APIService may both make a group version unavailable."""
        self.unavailable += Counter({api_version: -1 if available else 1})
        self.revision += 1


def version_rank(version: str) -> tuple[int, int, int, str]:
    """Sorts as Kubernetes does: v2, v1, v2beta1, v1alpha1, and then any other name."""
    found = re.fullmatch(r"v(\d+)(?:(alpha|beta)(\d+))?", version)
    if found is None:
        return 3, 0, 0, version
    return {None: 0, "beta": 1, "alpha": 2}[found[2]], -int(found[1]), -int(found[3] or 0), ""
