"""The apiserver's errors, in its own shapes and words."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple

from kcache.testing.apiserver.messages import TEXT, Document, Reply, encode

if TYPE_CHECKING:
    from kcache.testing.apiserver.resources import Resource

_REASONS = {410: "Expired", 422: "Invalid", 413: "RequestEntityTooLarge"}
_REASONS |= {500: "InternalError", 504: "Timeout"}


class StatusError(Exception):
    """Ends a request with a `Status`, or with plain text."""

    def __init__(
        self,
        code: int,
        message: str,
        *,
        reason: str | None = None,
        details: Document | None = None,
        text: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.text = text
        if reason is None:
            phrase = next((known.phrase for known in HTTPStatus if known == code), "")
            reason = _REASONS.get(code, phrase.replace(" ", ""))
        self.status: Document = {"kind": "Status", "apiVersion": "v1", "metadata": {}}
        self.status |= {"status": "Failure", "message": message, "code": code}
        if reason:
            self.status["reason"] = reason
        if details is not None:
            self.status["details"] = details

    def reply(self) -> Reply:
        if self.text:
            return Reply(self.code, f"{self}\n".encode(), TEXT)
        wait = self.status.get("details", {}).get("retryAfterSeconds")
        headers = [("Retry-After", str(wait))] if wait else []
        return Reply(self.code, encode(self.status), headers=headers)


class Cause(NamedTuple):
    """One reason why an object is invalid."""

    field: str
    message: str
    reason: str


Causes = Iterator[Cause]

NOT_ENFORCED = "NotEnforced"
"""The reason of a cause that is no fault of the object, but a limit of the fake."""


def not_enforced(what: str) -> Cause:
    return Cause("", what, NOT_ENFORCED)


def quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def required(field: str, detail: str = "") -> Cause:
    return Cause(field, "Required value" + (f": {detail}" if detail else ""), "FieldValueRequired")


def bad_value(field: str, value: Any, detail: str) -> Cause:
    return Cause(field, f"Invalid value: {quote(value)}: {detail}", "FieldValueInvalid")


def not_allowed(field: str, detail: str) -> Cause:
    return Cause(field, f"Forbidden: {detail}", "FieldValueForbidden")


def duplicate(field: str, value: Any) -> Cause:
    return Cause(field, f"Duplicate value: {quote(value)}", "FieldValueDuplicate")


def unsupported(field: str, value: Any, choices: Sequence[Any]) -> Cause:
    supported = ", ".join(map(quote, choices))
    message = f"Unsupported value: {quote(value)}: supported values: {supported}"
    return Cause(field, message, "FieldValueNotSupported")


def identify(group: str, kind: str, name: str | None) -> Document:
    """The `details` that say which object a `Status` is about."""
    details = {"name": name, "group": group, "kind": kind}
    return {key: value for key, value in details.items() if value}


def qualify(name: str, group: str) -> str:
    return f"{name}.{group}" if group else name


def invalid(group: str, kind: str, name: str, causes: Sequence[Cause]) -> StatusError:
    problems = ", ".join(f"{cause.field}: {cause.message}" for cause in causes)
    problems = f"[{problems}]" if len(causes) > 1 else problems
    details = identify(group, kind, name) | {"causes": [cause._asdict() for cause in causes]}
    message = f"{qualify(kind, group)} {quote(name)} is invalid: {problems}"
    return StatusError(422, message, details=details)


def invalid_options(kind: str, *causes: Cause) -> StatusError:
    return invalid("meta.k8s.io", kind, "", causes)


def not_found(resource: Resource, name: str) -> StatusError:
    details = identify(resource.group, resource.plural, name)
    return StatusError(404, f"{resource} {quote(name)} not found", details=details)


def no_such_path() -> StatusError:
    return StatusError(404, "the server could not find the requested resource", details={})


def no_such_method() -> StatusError:
    message = "the server does not allow this method on the requested resource"
    return StatusError(405, message, details={})


def conflict(group: str, kind: str, name: str, problem: str) -> StatusError:
    message = f"Operation cannot be fulfilled on {qualify(kind, group)} {quote(name)}: {problem}"
    return StatusError(409, message, details=identify(group, kind, name))


def forbidden(group: str, plural: str, name: str | None, problem: str) -> StatusError:
    subject = qualify(plural, group) + (f" {quote(name)}" if name else "")
    return StatusError(
        403, f"{subject} is forbidden: {problem}", details=identify(group, plural, name)
    )


def version_too_large(wanted: int, current: int) -> StatusError:
    cause = {"reason": "ResourceVersionTooLarge", "message": "Too large resource version"}
    message = f"Timeout: Too large resource version: {wanted}, current: {current}"
    return StatusError(504, message, details={"causes": [cause], "retryAfterSeconds": 1})


def not_modelled(what: str, advice: str = "") -> StatusError:
    return StatusError(501, f"kcache's fake apiserver does not model {what}. {advice}".strip())


def success(code: int | None = None, details: Document | None = None) -> Document:
    status: Document = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success"}
    return status | ({"code": code} if code else {}) | ({"details": details} if details else {})
