"""kcache's own errors. Drop-in calls raise the stock client's, or subclasses of them."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Literal, Self, cast

from multidict import CIMultiDict

_EXCEPTIONS = [
    f"{package}.client.exceptions"
    for package in ("kubernetes_asyncio", "kubernetes", "kubernetes.aio")
]


class Error(Exception):
    """Base of every error that kcache raises."""

    def copy(self) -> Self:
        """A twin with no traceback: one instance raised to many callers would keep growing it."""
        twin = _blank(type(self), self.args)
        twin.__dict__.update(self.__dict__)
        twin.__cause__ = self.__cause__
        return twin  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor with `args`, which suits few of the subclasses.
        return _blank, (vars(type(self)).get("_declared", type(self)), self.args), self.__dict__


def _blank(kind: type[Error], args: tuple[Any, ...]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    return error


class UsageError(Error, RuntimeError):
    """A client, informer or lister was used after it closed, or from another event loop."""


class SelectorError(Error, ValueError):
    """A label or field selector is malformed, or names a field that cannot be selected."""

    def __init__(self, problem: str, selector: str, position: int) -> None:
        super().__init__(f"{problem}\n    {selector}\n    {' ' * position}^")
        self.problem = problem
        self.selector = selector
        self.position = position


class SyncError(Error):
    """A list or watch failed for a reason other than the server's refusal."""


class SyncTimeoutError(SyncError, TimeoutError):
    """A cache did not reach the server's state in the time allowed."""


class ApiError(Error):
    """The server refused something that kcache asked for.

    Each one is also an `ApiException` of every client library that the process has imported,
    since that is what programs catch around a call.
    """

    status: int
    body: Any
    headers: Any
    data: Any = None

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        loaded = (getattr(sys.modules.get(name), "ApiException", None) for name in _EXCEPTIONS)
        missing = tuple(each for each in loaded if each and not issubclass(cls, each))
        return cast(Self, Exception.__new__(_also(cast(Any, cls), missing), *arguments))

    def __init__(
        self,
        message: str,
        *,
        status: int,
        body: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        Exception.__init__(self, message)
        self.status = status
        self.reason = next((known.phrase for known in HTTPStatus if known == status), "")
        # Handlers of ApiException commonly parse the body, so there always is one.
        self.body = body or json.dumps(
            {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
            | {"message": message, "reason": self.reason.replace(" ", ""), "code": status}
        )
        self.headers = CIMultiDict(headers or {"Content-Type": "application/json"})

    def __str__(self) -> str:
        return str(self.args[0])


@functools.cache
def _also(kind: type[ApiError], others: tuple[type, ...]) -> Any:
    """A subclass with further bases and the same name. A pickle names `kind`, which declared it."""
    declared = vars(kind).get("_declared", kind)
    members = {"__module__": kind.__module__, "_declared": declared}
    return type(kind.__name__, (kind, *others), members) if others else kind


class UnknownResourceError(ApiError, LookupError):
    """The server serves no resource of that name."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=404)


class UnavailableResourceError(ApiError):
    """Discovery is down, for the whole server or for the API group that was asked about."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=503)


class AmbiguousResourceError(Error, LookupError):
    """A name fits several resources."""


class EventTooLargeError(SyncError):
    """One watch event exceeds the size limit."""


class ResponseTooLargeError(SyncError):
    """A reply exceeds the size that kcache was prepared to hold."""


class RequestTimeoutError(Error, TimeoutError):
    """A request's time ran out while kcache held it. Programs get their library's own error."""

    def __init__(self, message: str, limit: Literal["total", "connect", "read"]) -> None:
        super().__init__(message)
        self.limit = limit


class InvalidObjectError(Error, ValueError):
    """A stored object does not fit the `CustomResource` class that it is read as."""


class ConfigurationError(Error):
    """No usable cluster configuration or credentials could be had."""


class WriteBudgetError(Error):
    """A write was not sent, because a write budget cannot be applied to it."""


class WriteQueueFullError(WriteBudgetError):
    """A write was not sent, because too many already wait for a write budget."""
