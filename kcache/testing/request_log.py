"""The requests that a test server has received, and how to pick among them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import TypedDict, TypeVar, Unpack

from kcache import UnknownResourceError
from kcache.testing.apiserver.discovery import SUBRESOURCES, UNMODELLED_SUBRESOURCES
from kcache.testing.apiserver.messages import READ_VERBS, WRITE_VERBS, Request
from kcache.testing.apiserver.resources import Resource
from kcache.util import clock

T = TypeVar("T")
Predicate = Callable[[Request], object]
Resolver = Callable[[str | type], Resource]

_VERBS = (*READ_VERBS, *WRITE_VERBS, "discovery", "other")
_SUBRESOURCES = {*SUBRESOURCES, *UNMODELLED_SUBRESOURCES}
_POLL_INTERVAL = 0.005


class Match(TypedDict, total=False):
    """Conditions that a request must all meet. None at all match every request."""

    verb: str | Collection[str]
    resource: str | type
    namespace: str | None
    name: str | None
    user: str
    method: str
    path: str
    where: Predicate


def compile_match(match: Match, resolve: Resolver) -> Predicate:
    """A misspelling is an error, since "no such request was made" would otherwise always hold."""
    if unknown := match.keys() - Match.__optional_keys__:
        known = ", ".join(Match.__annotations__)
        raise TypeError(f"requests cannot be matched by {min(unknown)!r}, only by {known}")
    tests: list[Predicate] = []
    if "verb" in match:
        verbs = {match["verb"]} if isinstance(match["verb"], str) else set(match["verb"])
        if wrong := verbs - set(_VERBS):
            raise ValueError(f"{min(wrong)!r} is not one of the verbs {', '.join(_VERBS)}")
        tests.append(lambda request: request.verb in verbs)
    if "resource" in match:
        wanted = _resource(match["resource"], resolve)
        tests.append(lambda request: (request.group, request.resource) == wanted)
    if "path" in match:
        tests.append(lambda request: fnmatchcase(request.path, match["path"]))
    if "method" in match:
        tests.append(lambda request: request.method == match["method"].upper())
    equal = {key: value for key, value in match.items() if key in ("namespace", "name", "user")}
    tests.append(lambda request: all(getattr(request, key) == equal[key] for key in equal))
    if "where" in match:
        tests.append(match["where"])
    return lambda request: all(test(request) for test in tests)


def _resource(name: str | type, resolve: Resolver) -> tuple[str, str]:
    name, slash, subresource = name.partition("/") if isinstance(name, str) else (name, "", "")
    if slash and subresource.partition("/")[0] not in _SUBRESOURCES:
        raise UnknownResourceError(f"there is no subresource named {subresource!r}")
    try:
        resource = resolve(name)
        group, plural = resource.group, resource.plural
    except UnknownResourceError:
        # A resource that is not defined yet can be named in full.
        if not isinstance(name, str) or name.count(".") < 2:
            raise
        plural, _, group = name.partition(".")
    return group, plural + slash + subresource


async def poll(look: Callable[[], T | None], timeout: float, failure: Callable[[], str]) -> T:
    """Wait for `look` to find something. It polls, since the server runs on another thread."""
    deadline = clock.now() + timeout
    while (found := look()) is None:
        if clock.now() > deadline:
            raise TimeoutError(f"after {timeout:g} s, {failure()}")
        await asyncio.sleep(_POLL_INTERVAL)
    return found


class RequestLog(list[Request]):
    """Every request received over HTTP, oldest first. `clear()` starts afresh.

    Its methods, and the faults, take these conditions. A misspelt verb or resource is an error, so
    that an assertion about absent requests cannot pass by accident.

    - `verb`: One or several of `get`, `list`, `watch`, `create`, `update`, `patch`, `delete`,
      `deletecollection`, `discovery` and `other`.
    - `resource`: A model class or a name. A subresource, such as `"pods/eviction"`, must be named.
    - `namespace`, `name`, `user`, `method`: Equal values. `namespace=None` means cluster-wide.
    - `path`: A glob such as `"/apis/example.com/*"`.
    - `where`: A function of the request.

    The lists that `wait_caught_up` makes are not logged, though faults meet them.
    """

    def __init__(self, resolve: Resolver) -> None:
        super().__init__()
        self._resolve = resolve

    def matching(self, **match: Unpack[Match]) -> list[Request]:
        """The requests that meet all the conditions."""
        return list(filter(compile_match(match, self._resolve), self.copy()))

    async def wait_for(
        self, *, count: int = 1, timeout: float = 10, **match: Unpack[Match]
    ) -> list[Request]:
        """Wait until the log holds at least `count` matching requests, and return them all."""

        def look() -> list[Request] | None:
            found = self.matching(**match)
            return found if len(found) >= count else None

        def failure() -> str:
            seen = len(self.matching(**match))
            return f"{seen} of {count} requests match {match}; the last of all are {self[-10:]}"

        return await poll(look, timeout, failure)
