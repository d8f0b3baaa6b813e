"""Lists: at which version they read, and their pages."""

from __future__ import annotations

import asyncio
import base64

import msgspec

from kcache.testing.apiserver.messages import Document, Request, encode
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.selection import Selection
from kcache.testing.apiserver.settings import Settings
from kcache.testing.apiserver.status import (
    Cause,
    StatusError,
    bad_value,
    invalid_options,
    not_allowed,
    quote,
    unsupported,
    version_too_large,
)
from kcache.testing.apiserver.store import Change, Record, Store

_ANY_VERSION = -1
_TOKEN_EXPIRED = (
    "The provided continue parameter is too old to display a consistent list result. You can start"
    " a new list without the continue parameter, or use the continue token in this response to"
    " retrieve the remainder of the results."
)


class _Token(msgspec.Struct):
    """A `continue` token: the version of the list, and the last key that was sent."""

    rv: int
    start: str


def integer_parameter(request: Request, name: str) -> int:
    text = request.query.get(name) or "0"
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20):
        raise StatusError(400, f"strconv.ParseInt: parsing {quote(text)}: invalid syntax")
    return int(text)


def requested_version(request: Request) -> int | None:
    text = request.query.get("resourceVersion")
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        problem = f"strconv.ParseUint: parsing {quote(text)}: invalid syntax"
        cause = bad_value("resourceVersion", text, problem)
        if request.verb == "list":
            raise StatusError(400, f"invalid resource version: {cause.field}: {cause.message}")
        raise StatusError(500, f"{cause.field}: {cause.message}", reason="")
    return int(text)


def cache_version(store: Store, settings: Settings, resource: Resource) -> int:
    """The version that the watch cache of a resource has reached."""
    return store.version if settings.watch_progress else store.collection(resource).latest


async def await_version(store: Store, settings: Settings, resource: Resource, wanted: int) -> None:
    """Wait for the watch cache to reach a version, as long as a real server would."""
    if cache_version(store, settings, resource) >= wanted:
        return
    reached = asyncio.Event()

    def check(_: Change) -> None:
        if cache_version(store, settings, resource) >= wanted:
            reached.set()

    store.listeners.append(check)
    try:
        await asyncio.wait_for(reached.wait(), settings.version_wait)
    except TimeoutError:
        raise version_too_large(wanted, cache_version(store, settings, resource)) from None
    finally:
        store.listeners.remove(check)


async def read_page(
    store: Store, settings: Settings, selection: Selection, request: Request
) -> tuple[list[Record], Document]:
    """The records of one page, and the list's metadata."""
    if causes := _check_options(request):
        raise invalid_options("ListOptions", *causes)
    resource, match = selection.resource, request.query.get("resourceVersionMatch")
    wanted, limit = requested_version(request), integer_parameter(request, "limit")
    version, start = store.version, ""
    if text := request.query.get("continue"):
        if wanted:
            raise StatusError(400, "specifying resource version is not allowed when using continue")
        token = _read_token(text)
        version, start = version if token.rv == _ANY_VERSION else token.rv, token.start
        if version < store.collection(resource).oldest:
            expired = StatusError(410, _TOKEN_EXPIRED)
            expired.status["metadata"] = {"continue": _make_token(_ANY_VERSION, start)}
            raise expired
    elif wanted and (match == "Exact" or (limit > 0 and not match)):
        version = wanted
        if version < store.collection(resource).oldest:
            raise StatusError(410, "The resourceVersion for the provided list is too old.")
    elif wanted is not None:
        await await_version(store, settings, resource, wanted)
        version = cache_version(store, settings, resource)
        limit = limit if wanted else 0
    if version > store.version:
        raise version_too_large(version, store.version)

    state = store.collection(resource).at(version)
    records = [state[key] for key in sorted(state) if key > start and selection.matches(state[key])]
    if wanted == 0 and settings.minor < 29:
        records.sort(key=lambda record: record.uid)  # These servers list in a hash map's order.
    metadata: Document = {"resourceVersion": str(version)}
    if 0 < limit < len(records):
        metadata["continue"] = _make_token(version, records[limit - 1].key)
        if not selection.filtered:
            metadata["remainingItemCount"] = len(records) - limit
        del records[limit:]
    return records, metadata


def _check_options(request: Request) -> list[Cause]:
    causes, name = [], "resourceVersionMatch"
    version = request.query.get("resourceVersion")
    if match := request.query.get(name):
        if not version:
            detail = f"{name} is forbidden unless resourceVersion is provided"
            causes.append(not_allowed(name, detail))
        if request.query.get("continue"):
            causes.append(not_allowed(name, f"{name} is forbidden when continue is provided"))
        if match not in ("Exact", "NotOlderThan"):
            causes.append(unsupported(name, match, ["Exact", "NotOlderThan", ""]))
        if match == "Exact" and version == "0":
            causes.append(not_allowed(name, f'{name} "exact" is forbidden for resourceVersion "0"'))
    if "sendInitialEvents" in request.query:
        causes.append(not_allowed("sendInitialEvents", "sendInitialEvents is forbidden for list"))
    return causes


def _make_token(version: int, start: str) -> str:
    return base64.urlsafe_b64encode(encode(_Token(version, start))).decode().rstrip("=")


def _read_token(text: str) -> _Token:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=_Token)
    except (ValueError, msgspec.DecodeError) as error:
        raise StatusError(
            400, f"invalid continue token: continue key is not valid: {error}"
        ) from None
