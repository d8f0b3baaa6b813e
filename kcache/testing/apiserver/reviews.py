"""The resources that answer a question about a user, and store nothing."""

from __future__ import annotations

from kcache.objects.documents import dig
from kcache.testing.apiserver.authorization import AccessControl, Action, user_info
from kcache.testing.apiserver.messages import Document, Request, timestamp
from kcache.testing.apiserver.resources import Resource
from kcache.testing.apiserver.status import StatusError, bad_value, invalid


def review(access: AccessControl, request: Request, resource: Resource, body: Document) -> Document:
    spec = body.get("spec", {})
    head: Document = {"kind": resource.kind, "apiVersion": resource.api_version, "metadata": {}}
    match resource.kind:
        case "SelfSubjectReview":
            head["metadata"]["creationTimestamp"] = timestamp()
            impersonated = "Impersonate-User" in request.headers
            return head | {
                "status": {"userInfo": user_info(request.user, has_uid=not impersonated)}
            }
        case "TokenReview":
            status = _token(access, spec)
        case "SelfSubjectRulesReview":
            status = _rules(access, request.user, spec)
        case _:
            status = {"allowed": access.allows(_action(request, resource, spec))}
    return head | {"spec": spec, "status": status}


def _token(access: AccessControl, spec: Document) -> Document:
    if not spec.get("token"):
        raise StatusError(400, "token is required for TokenReview in authentication")
    if (user := access.tokens.get(spec["token"])) is None:
        return {"user": {}, "error": "invalid bearer token"}
    return {"authenticated": True, "user": user_info(user), "audiences": ["https://localhost"]}


def _rules(access: AccessControl, user: str, spec: Document) -> Document:
    if not spec.get("namespace"):
        raise StatusError(400, "no namespace on request")
    rules = list(access.rules(Action(user, "", "", "", spec["namespace"])))
    return {
        "resourceRules": [rule for rule in rules if "resources" in rule],
        "nonResourceRules": [rule for rule in rules if "nonResourceURLs" in rule],
        "incomplete": False,
    }


def _action(request: Request, resource: Resource, spec: Document) -> Action:
    if ("resourceAttributes" in spec) == ("nonResourceAttributes" in spec):
        detail = "exactly one of nonResourceAttributes or resourceAttributes must be specified"
        cause = bad_value("spec.resourceAttributes", spec.get("resourceAttributes"), detail)
        raise invalid(resource.group, resource.kind, "", [cause])
    asked = spec.get("resourceAttributes") or spec.get("nonResourceAttributes") or {}
    own = resource.kind.startswith("Self")
    return Action(
        request.user if own else spec.get("user", ""),
        asked.get("verb", ""),
        asked.get("group", ""),
        "/".join(filter(None, [asked.get("resource"), asked.get("subresource")])),
        asked.get("namespace"),
        asked.get("name"),
        url=dig(spec, "nonResourceAttributes", "path"),
        user_groups=None if own else spec.get("groups", []),
    )
