"""Who a request is from, and whether RBAC lets them make it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import NamedTuple

from kcache.objects.documents import dig
from kcache.testing.access import ADMIN, USERS
from kcache.testing.apiserver.messages import Document, Request, selected_name, timestamp
from kcache.testing.apiserver.resources import BUILT_IN
from kcache.testing.apiserver.status import StatusError, forbidden, quote
from kcache.testing.apiserver.store import Store

ANONYMOUS = "system:anonymous"
OPEN_TO_ALL = ("", "selfsubjectaccessreviews", "selfsubjectreviews", "selfsubjectrulesreviews")
_EVERY_RIGHT = [
    {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]},
    {"verbs": ["*"], "nonResourceURLs": ["*"]},
]
_ROLES, _CLUSTER_ROLES, _BINDINGS, _CLUSTER_BINDINGS = (
    BUILT_IN[f"{plural}.rbac.authorization.k8s.io"]
    for plural in ("roles", "clusterroles", "rolebindings", "clusterrolebindings")
)


class Action(NamedTuple):
    """What a user asks to do, in the terms of an RBAC rule."""

    user: str
    verb: str
    group: str
    resource: str
    namespace: str | None = None
    name: str | None = None
    url: str | None = None
    """The path, if it is not about a resource."""
    user_groups: list[str] | None = None
    """By default, the groups that the user is known to be in."""

    @property
    def all_groups(self) -> list[str]:
        return _groups(self.user) if self.user_groups is None else self.user_groups

    @classmethod
    def of(cls, request: Request) -> Action:
        own = request.name if request.resource.split("/")[0] == "namespaces" else None
        namespace, name = request.namespace or own, selected_name(request)
        return cls(request.user, request.verb, request.group, request.resource, namespace, name)

    def refusal(self) -> StatusError:
        scope = f"in the namespace {quote(self.namespace)}"
        scope = scope if self.namespace else "at the cluster scope"
        problem = (
            f"User {quote(self.user)} cannot {self.verb} resource {quote(self.resource)}"
            f" in API group {quote(self.group)} {scope}"
        )
        return forbidden(self.group, self.resource.split("/")[0], self.name, problem)


class AccessControl:
    """Authenticates bearer tokens, and authorizes requests by the stored RBAC objects."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.tokens = {user: user for user in USERS}
        """The user whom each token stands for."""

    def authenticate(self, request: Request) -> None:
        user = ANONYMOUS if request.token is None else self.tokens.get(request.token)
        if user is None:
            raise StatusError(401, "Unauthorized")
        request.user = user
        if (other := request.headers.get("Impersonate-User", user)) != user:
            action = Action(user, "impersonate", "", "users", name=other)
            if not self.allows(action):
                raise action.refusal()
            request.user = other

    def authorize(self, request: Request) -> None:
        if request.resource in OPEN_TO_ALL:
            return
        if not self.allows(action := Action.of(request)):
            raise action.refusal()

    def allows(self, action: Action) -> bool:
        return any(_permits(rule, action) for rule in self.rules(action))

    def issue_token(self, account: Document, body: Document) -> Document:
        """Answer a TokenRequest."""
        metadata = {key: account["metadata"][key] for key in ("name", "namespace")}
        token = secrets.token_hex(16)
        self.tokens[token] = f"system:serviceaccount:{metadata['namespace']}:{metadata['name']}"
        spec = {"expirationSeconds": dig(body, "spec", "expirationSeconds") or 3600}
        spec["audiences"] = dig(body, "spec", "audiences") or ["https://localhost"]
        status = {"token": token, "expirationTimestamp": timestamp(spec["expirationSeconds"])}
        head = {"kind": "TokenRequest", "apiVersion": "authentication.k8s.io/v1"}
        return head | {"metadata": metadata, "spec": spec, "status": status}

    def rules(self, action: Action) -> Iterator[Document]:
        """All the rules that the user has in the action's namespace."""
        if "system:masters" in action.all_groups:
            yield from _EVERY_RIGHT
        bindings = list(self._store.documents(_CLUSTER_BINDINGS))
        if action.namespace:
            bindings += self._store.documents(_BINDINGS, action.namespace)
        for binding in bindings:
            namespace, reference = binding["metadata"].get("namespace"), binding["roleRef"]
            if any(_includes(each, namespace, action) for each in binding.get("subjects", ())):
                roles = _ROLES if reference["kind"] == "Role" else _CLUSTER_ROLES
                yield from dig(self._store.get(roles, namespace, reference["name"]), "rules") or ()


def user_info(user: str, *, has_uid: bool = True) -> Document:
    return {"username": user, "groups": _groups(user)} | ({"uid": user} if has_uid else {})


def _groups(user: str) -> list[str]:
    # Anonymous too, since client-go, and so kubectl, sends no credentials over plain HTTP.
    groups = ["system:masters"] if user in (ADMIN, ANONYMOUS) else []
    if user.startswith("system:serviceaccount:"):
        groups += ["system:serviceaccounts", f"system:serviceaccounts:{user.split(':')[2]}"]
    return [*groups, "system:authenticated"]


def _includes(subject: Document, namespace: str | None, action: Action) -> bool:
    user = action.user
    if subject["kind"] == "ServiceAccount":
        namespace = subject.get("namespace", namespace)
        return user == f"system:serviceaccount:{namespace}:{subject['name']}"
    if subject["kind"] == "User":
        return bool(user == subject["name"])
    return subject["name"] in action.all_groups


def _permits(rule: Document, action: Action) -> bool:
    if not {action.verb, "*"} & set(rule.get("verbs", ())):
        return False
    if action.url is not None:
        return any(
            action.url == url or (url.endswith("*") and action.url.startswith(url[:-1]))
            for url in rule.get("nonResourceURLs", ())
        )
    subresource = action.resource.partition("/")[2]
    return bool(
        {action.group, "*"} & set(rule.get("apiGroups", ()))
        and {action.resource, "*", f"*/{subresource}"} & set(rule.get("resources", ()))
        and action.name in (rule.get("resourceNames") or [action.name])
    )
