"""What an API path refers to."""

from __future__ import annotations

import functools
from typing import NamedTuple
from urllib.parse import unquote


class Target(NamedTuple):
    """The resource, and perhaps the object, that a request is about."""

    group: str
    version: str
    plural: str
    namespace: str | None = None
    name: str | None = None
    subresource: str | None = None
    """All that follows the name, such as `status` or `proxy/healthz`."""


@functools.lru_cache(maxsize=1024)
def parse_path(path: str) -> Target | None:
    """Read a path such as `/apis/apps/v1/namespaces/a/deployments/b/scale`.

    Gives None for discovery and other paths that name no resource, and for paths with empty or
    dot segments, whose meaning depends on who normalises them.
    """
    root, *parts = path.removesuffix("/").split("/")
    if "%" in path:
        parts = [unquote(part) for part in parts]
    if root or len(parts) < 3 or "" in parts or "." in parts or ".." in parts:
        return None
    if parts[0] == "api":
        group, version, rest = "", parts[1], parts[2:]
    elif parts[0] == "apis" and len(parts) > 3:
        group, version, rest = parts[1], parts[2], parts[3:]
    else:
        return None
    namespace = None
    # `namespaces/a/status` is a namespace's own subresource; `namespaces/a/pods` is inside it.
    if rest[0] == "namespaces" and len(rest) > 2 and rest[2] not in ("status", "finalize"):
        namespace, rest = rest[1], rest[2:]
    name = rest[1] if len(rest) > 1 else None
    return Target(group, version, rest[0], namespace, name, "/".join(rest[2:]) or None)
