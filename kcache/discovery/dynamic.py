"""Answers the discovery requests of a stock DynamicClient, which knows only the legacy format."""

from __future__ import annotations

import re

from kcache.discovery.catalog import LIFETIME, Catalog
from kcache.discovery.documents import legacy_groups, legacy_resources
from kcache.errors import ApiError
from kcache.transport.messages import Request

# `/version`, and the generated calls, whose paths end with a slash, always go to the server, since
# programs use them to see whether it is up.
_PATH = re.compile(r"/apis|/api/[^/]+|/apis/[^/]+/[^/]+")
_HARMLESS_HEADERS = frozenset(["accept", "content-type", "user-agent"])
# Long enough for one pass of a DynamicClient through every group.
_GROUP_LIFETIME = 10.0


def discovery_path(request: Request, host: str) -> str | None:
    """The path that a request asks for, if it is a DynamicClient's and the cache may answer it.

    Any other header, such as `Impersonate-User`, might change who asks or what is answered.
    """
    path = request.url.removeprefix(host)
    is_plain = (
        request.method == "GET"
        and not (request.query or request.uncached)
        and _HARMLESS_HEADERS.issuperset(map(str.lower, request.headers))
        and request.header("Accept") in (None, "application/json", "*/*")
    )
    return path if is_plain and _PATH.fullmatch(path) else None


async def document(catalog: Catalog, path: str) -> bytes | None:
    """The JSON at a discovery path. With None, the caller asks the server and meets its failure.

    Any user of the server may have written the disk cache. So nothing from it is handed out
    until the server has accepted a discovery request with this client's credentials.
    """
    await catalog.load()
    lifetime = _GROUP_LIFETIME if path.startswith("/apis") else LIFETIME
    # A DynamicClient asks for `/apis` after each miss, so that must always be current.
    if path == "/apis" or not (catalog.is_confirmed and catalog.is_fresh(lifetime)):
        try:
            await catalog.refresh(after=catalog.rounds)
        except ApiError:
            return None
    if path == "/apis":
        return legacy_groups(catalog.roots[path])
    served = next((served for served in catalog.versions if served.path == path), None)
    if served is not None and served.state == "unasked":
        await catalog.fetch_groups([served])
    # A listed group that answers 404 has no entries. A DynamicClient would fail on that 404.
    if served is None or served.state != "current":
        return None
    return legacy_resources(served)
