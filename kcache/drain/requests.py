"""Every request that a drain sends, and what its answers mean."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec
from kubernetes_asyncio import client

from kcache import ApiError, Error, SyncError, UsageError, live
from kcache.drain.nodes import Node
from kcache.drain.pods import Pod
from kcache.objects.documents import status_of

# The server gives up on a request after 60 s, so a longer silence means the connection is dead.
_REQUEST_TIMEOUT = 65
_LONGEST_MESSAGE = 500


@dataclass(frozen=True, slots=True)
class Outcome:
    """The result of an eviction or delete. A `lost` one may have taken effect; a `failed` not."""

    kind: Literal[
        "accepted", "gone", "budget", "several_budgets", "namespace_terminating", "failed", "lost"
    ]
    message: str = ""
    retry_after: float | None = None


class Requests:
    """Sends a drain's requests to the server, never to a cache."""

    def __init__(self, api: client.ApiClient) -> None:
        self._core = client.CoreV1Api(api)
        self._storage = client.StorageV1Api(api)

    async def read_node(self, name: str) -> Node:
        return Node.parse(await _call(f"get the node {name}", self._core.read_node, name))

    async def find_node(self, name: str) -> Node | None:
        try:
            return await self.read_node(name)
        except ApiError as error:
            # A 404 that names no object comes from a proxy, and says nothing about the node.
            if error.status == 404 and _details(error).get("name") == name:
                return None
            raise

    async def set_cordon(self, name: str, cordoned: bool) -> Node:
        document = await _call(
            f"{'cordon' if cordoned else 'uncordon'} the node {name}",
            self._core.patch_node,
            name,
            {"spec": {"unschedulable": cordoned}},
            _content_type="application/merge-patch+json",
        )
        return Node.parse(document)

    async def list_pods(self, node: str) -> list[Pod]:
        document = await _call(
            f"list the pods of {node}",
            self._core.list_pod_for_all_namespaces,
            field_selector=f"spec.nodeName={node}",
        )
        return [Pod.parse(item) for item in document["items"] or ()]

    async def evict(self, pod: Pod, grace: int | None) -> Outcome:
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": _delete_options(pod.uid, grace),
        }
        evict = self._core.create_namespaced_pod_eviction
        return await _outcome(
            pod.uid, _call(f"evict {pod.key}", evict, pod.name, pod.namespace, body)
        )

    async def delete_pod(self, pod: Pod) -> Outcome:
        delete, body = self._core.delete_namespaced_pod, _delete_options(pod.uid, 0)
        return await _outcome(
            pod.uid, _call(f"delete {pod.key}", delete, pod.name, pod.namespace, body=body)
        )

    async def delete_attachment(self, name: str, uid: str) -> Outcome:
        delete, body = self._storage.delete_volume_attachment, _delete_options(uid, None)
        return await _outcome(
            uid, _call(f"delete the VolumeAttachment {name}", delete, name, body=body)
        )


def is_forbidden(error: Exception) -> bool:
    """Whether authentication or RBAC refused the request."""
    if not isinstance(error, ApiError) or error.status not in (401, 403):
        return False
    # A 403 also comes from admission control, and from a budget with too many disruptedPods.
    return not (
        "denied the request" in str(error)
        or "denied request" in str(error)
        or _details(error).get("kind") == "poddisruptionbudget"
        or _cause(error, "NamespaceTerminating") is not None
    )


def is_transient(error: Error) -> bool:
    """Whether a request that failed in this way is worth sending again later."""
    return not (isinstance(error, UsageError) or is_forbidden(error))


def _delete_options(uid: str, grace: int | None) -> dict[str, Any]:
    return {"preconditions": {"uid": uid}} | (
        {} if grace is None else {"gracePeriodSeconds": grace}
    )


async def _call(
    what: str, method: Callable[..., Any], *arguments: Any, **options: Any
) -> dict[str, Any]:
    """The reply as a dict, never from a cache. Every failure is a kcache.Error."""
    try:
        with live():
            response = await method(
                *arguments, **options, _preload_content=False, _request_timeout=_REQUEST_TIMEOUT
            )
        try:
            body = await response.read()
        finally:
            response.release()
    except Error:
        raise
    except (aiohttp.ClientError, OSError) as error:
        # The texts of aiohttp's other errors can hold request headers.
        detail = f": {error}" if isinstance(error, OSError) and str(error) else ""
        raise SyncError(f"cannot {what}: {type(error).__name__}{detail}") from error
    text, document = body.decode(errors="replace"), _decode(body)
    if not 200 <= response.status < 300:
        message = str(document.get("message") or text.strip())[:_LONGEST_MESSAGE]
        raise ApiError(
            f"cannot {what}: {response.status} {message}",
            status=response.status,
            body=text,
            headers=response.headers,
        )
    if not document:
        raise SyncError(f"cannot {what}: the reply is not a Kubernetes object")
    return document


async def _outcome(uid: str, call: Awaitable[object]) -> Outcome:
    try:
        await call
    except Error as error:
        if not is_transient(error):
            raise
        if not isinstance(error, ApiError):
            return Outcome("lost", str(error))
        return _explain(error, uid)
    return Outcome("accepted")


def _explain(error: ApiError, uid: str) -> Outcome:
    status, message = error.status, str(error)
    # A 409 that quotes the UID means that a new object has the name. Any other 409 means that
    # concurrent evictions raced to update the budget.
    if (status == 404 and _details(error).get("name")) or (status == 409 and uid in message):
        return Outcome("gone")
    if status == 429 and (cause := _cause(error, "DisruptionBudget")) is not None:
        return Outcome("budget", cause or message, _details(error).get("retryAfterSeconds"))
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return Outcome("several_budgets", message)
    if _cause(error, "NamespaceTerminating") is not None:
        return Outcome(
            "namespace_terminating", "it cannot be evicted, but will go with its namespace"
        )
    return Outcome("lost" if status >= 500 else "failed", message)


def _decode(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {}


def _details(error: ApiError) -> dict[str, Any]:
    details = status_of(error.body).get("details")
    return details if isinstance(details, dict) else {}


def _cause(error: ApiError, reason: str) -> str | None:
    causes = _details(error).get("causes") or ()
    return next((c.get("message", "") for c in causes if c.get("reason") == reason), None)
