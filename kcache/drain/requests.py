"""Every request that a drain sends."""

from __future__ import annotations

import asyncio
import contextlib
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from kubernetes_asyncio import client

from kcache import ApiError, Error, SyncError, live
from kcache.drain.failures import Outcome, is_forbidden, is_missing, outcome_of, retrying
from kcache.drain.nodes import WORKLOADS_ANNOTATION, Node
from kcache.drain.options import Options
from kcache.drain.pods import Owner, Pod
from kcache.drain.rights import Right
from kcache.drain.volumes import Document
from kcache.objects.resources import Resource
from kcache.util.log import get_logger

T = TypeVar("T")

DAEMON_SETS = "daemonsets.apps"

# How long a `patient` request outwaits a server that is down: enough for an apiserver's restart.
_OUTAGE = 120.0
_LONGEST_MESSAGE = 500
# As in client-go. The spread keeps the drains of many nodes from renewing their watches together.
_WATCH_SECONDS = (300, 600)
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')

_log = get_logger(__name__)


class Requests:
    """Sends one drain's requests to the server, never to a cache. Every failure is an Error."""

    def __init__(self, api: client.ApiClient, options: Options) -> None:
        # Any, since the stubs know neither dicts as bodies nor `_content_type`.
        self._core: Any = client.CoreV1Api(api)
        self._apps = client.AppsV1Api(api)
        self._storage: Any = client.StorageV1Api(api)
        self._custom: Any = client.CustomObjectsApi(api)
        self._admission = client.AdmissionregistrationV1Api(api)
        self._authorization: Any = client.AuthorizationV1Api(api)
        self._options = options
        self._may_get_nodes = True
        self._retrying: dict[str, Error] = {}

    def forbidden(self) -> Error | None:
        """The 401 or 403 of a request that is still being retried, if there is one."""
        return next(filter(is_forbidden, self._retrying.values()), None)

    async def may(self, right: Right) -> bool | None:
        """Whether the user has a right, which any user may ask. None if the server does not say."""
        resource, _, group = right.resource.partition(".")
        asked = {"verb": right.verb, "group": group, "resource": resource}
        body = {"spec": {"resourceAttributes": asked | {"namespace": right.namespace or ""}}}
        review = partial(self._authorization.create_self_subject_access_review, body)
        try:
            status = (await self._send("review a right", review)).get("status") or {}
        except (ApiError, SyncError):
            return None
        return status.get("allowed") or (None if status.get("evaluationError") else False)

    async def list_node_names(self, label_selector: str) -> list[str]:
        document = await self._call(
            "list the nodes", partial(self._core.list_node, label_selector=label_selector)
        )
        return [item["metadata"]["name"] for item in document["items"] or ()]

    async def read_node(self, name: str, *, patient: bool = False) -> Node:
        what = f"get the node {name}"
        read, right = partial(self._core.read_node, name), Right("get", "nodes")
        if self._may_get_nodes:
            try:
                return Node.parse(await self._call(what, read, patient=patient, right=right))
            except ApiError as error:
                # With a selector, kubectl needs only the right to list nodes.
                if error.status != 403 or not await self.may(Right("list", "nodes")):
                    raise
                self._may_get_nodes = False
        find = partial(self._core.list_node, field_selector=f"metadata.name={name}")
        for document in (await self._call(what, find, patient=patient))["items"] or ():
            return Node.parse(document)
        missing = msgspec.json.encode({"kind": "Status", "details": {"name": name}}).decode()
        raise ApiError(f"cannot {what}: it was not found", status=404, body=missing)

    async def find_node(self, name: str, *, patient: bool = False) -> Node | None:
        try:
            return await self.read_node(name, patient=patient)
        except ApiError as error:
            if is_missing(error):
                return None
            raise

    async def set_cordon(self, name: str, node: Node, *, patient: bool = False) -> Node:
        """Reverse a node's cordon. What a roll noted under the old one no longer holds."""
        body: Document = {"spec": {"unschedulable": not node.cordoned}}
        if node.workloads is not None:
            body["metadata"] = {"annotations": {WORKLOADS_ANNOTATION: None}}
        what = f"{'uncordon' if node.cordoned else 'cordon'} the node {name}"
        return Node.parse(await self._call(what, self._patch_node(name, body), patient=patient))

    async def annotate(self, name: str, workloads: str | None) -> None:
        patch = self._patch_node(
            name, {"metadata": {"annotations": {WORKLOADS_ANNOTATION: workloads}}}
        )
        await self._call(f"annotate the node {name}", patch, right=Right("patch", "nodes"))

    async def read_daemon_set(self, namespace: str, name: str) -> Document:
        read = partial(self._apps.read_namespaced_daemon_set, name, namespace)
        what, right = f"get the DaemonSet {namespace}/{name}", Right("get", DAEMON_SETS, namespace)
        return await self._call(what, read, patient=True, right=right)

    async def read_owner(self, resource: Resource, owner: Owner) -> Document:
        api, plural, name = (resource.group, resource.version), resource.plural, owner.name
        if not resource.group:
            read = partial(self._core.read_namespaced_replication_controller, name, owner.namespace)
        elif resource.namespaced:
            method = self._custom.get_namespaced_custom_object
            read = partial(method, *api, owner.namespace, plural, name)
        else:
            read = partial(self._custom.get_cluster_custom_object, *api, plural, name)
        right = Right("get", str(resource), owner.namespace if resource.namespaced else None)
        return await self._call(f"get {owner}", read, right=right)

    async def list_pods(
        self, node: str, not_older_than: str | None = None, *, patient: bool = False
    ) -> Document:
        """A consistent list, or with a resourceVersion one from the apiserver's cache."""
        query = {"field_selector": f"spec.nodeName={node}"}
        if not_older_than is not None:
            query |= {"resource_version": not_older_than, "resource_version_match": "NotOlderThan"}
        request = partial(self._core.list_pod_for_all_namespaces, **query)
        what, right = f"list the pods of {node}", Right("list", "pods")
        listed = await self._call(what, request, patient=patient, right=right)
        return listed | {"items": listed["items"] or []}

    @contextlib.asynccontextmanager
    async def watch_pods(
        self, node: str, version: str
    ) -> AsyncIterator[AsyncIterator[tuple[str, Document]]]:
        """Gives the type and pod of each change after a resourceVersion, for a few minutes."""
        what, seconds = f"watch the pods of {node}", random.randint(*_WATCH_SECONDS)
        query = {"field_selector": f"spec.nodeName={node}", "resource_version": version}
        method = self._core.list_pod_for_all_namespaces
        request = partial(method, **query, watch=True, timeout_seconds=seconds)
        timeout = seconds + self._options.request_timeout
        opening = partial(self._open, what, request, timeout)
        response = await self._retry(what, opening, right=Right("watch", "pods"))
        try:
            with _explained(what):
                async with (
                    asyncio.timeout(timeout),
                    contextlib.aclosing(_events(what, response)) as events,
                ):
                    yield events
        finally:
            response.close()

    async def list_pods_in(self, namespace: str, label_selector: str | None) -> list[Document]:
        request = partial(self._core.list_namespaced_pod, namespace, label_selector=label_selector)
        return (await self._call(f"list the pods in {namespace}", request))["items"] or []

    async def list_webhook_configurations(self) -> list[Document]:
        methods = (
            self._admission.list_validating_webhook_configuration,
            self._admission.list_mutating_webhook_configuration,
        )
        lists = [await self._send("list the webhook configurations", each) for each in methods]
        return [item for each in lists for item in each["items"] or ()]

    async def remove(self, pod: Pod) -> Outcome:
        """Evict a pod, or delete it if eviction is disabled."""
        grace = self._options.grace_period
        if self._options.disable_eviction:
            return await self._delete_pod(pod, grace)
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": self._delete_options(pod.uid, grace),
        }
        evict = partial(self._core.create_namespaced_pod_eviction, pod.name, pod.namespace, body)
        return await outcome_of(pod.uid, self._call(f"evict {pod.key}", evict))

    async def force_delete(self, pod: Pod) -> Outcome:
        return await self._delete_pod(pod, 0)

    async def delete_attachment(self, name: str, uid: str) -> Outcome:
        body = self._delete_options(uid, None)
        delete = partial(self._storage.delete_volume_attachment, name, body=body)
        return await outcome_of(uid, self._call(f"delete the VolumeAttachment {name}", delete))

    async def _delete_pod(self, pod: Pod, grace: int | None) -> Outcome:
        body = self._delete_options(pod.uid, grace)
        delete = partial(self._core.delete_namespaced_pod, pod.name, pod.namespace, body=body)
        return await outcome_of(pod.uid, self._call(f"delete {pod.key}", delete))

    def _delete_options(self, uid: str, grace: int | None) -> dict[str, Any]:
        options: dict[str, Any] = {"preconditions": {"uid": uid}}
        if grace is not None:
            options["gracePeriodSeconds"] = grace
        if self._options.dry_run:
            options["dryRun"] = ["All"]
        return options

    def _patch_node(self, name: str, body: Document) -> Callable[..., Any]:
        return partial(
            self._core.patch_node,
            name,
            body,
            dry_run="All" if self._options.dry_run else None,
            _content_type="application/merge-patch+json",
        )

    async def _call(
        self,
        what: str,
        request: Callable[..., Any],
        *,
        patient: bool = False,
        right: Right | None = None,
    ) -> Document:
        return await self._retry(what, partial(self._send, what, request), patient, right)

    async def _retry(
        self,
        what: str,
        attempt: Callable[[], Awaitable[T]],
        patient: bool = False,
        right: Right | None = None,
    ) -> T:
        """A 403 is believed at once if the server confirms that the user lacks `right`."""

        async def is_denied() -> bool:
            return right is not None and await self.may(right) is False

        try:
            return await retrying(
                attempt,
                outage=_OUTAGE if patient else 0,
                on_failure=lambda error: self._retrying.update({what: error}),
                is_final=is_denied,
            )
        finally:
            self._retrying.pop(what, None)

    async def _send(self, what: str, request: Callable[..., Any]) -> Document:
        response = await self._open(what, request, self._options.request_timeout)
        if not (document := _decode(await _read(what, response))):
            raise SyncError(f"cannot {what}: the reply is not a Kubernetes object")
        return document

    async def _open(self, what: str, request: Callable[..., Any], timeout: float) -> Any:
        """The unread response to a request that succeeded."""
        with _explained(what), live():
            response = await request(_preload_content=False, _request_timeout=timeout)
        for quoted in _WARNING.findall(",".join(response.headers.getall("Warning", ()))):
            self._pass_on(re.sub(r"\\(.)", r"\1", quoted))
        if not 200 <= response.status < 300:
            raise _refusal(what, response.status, await _read(what, response), response.headers)
        return response

    def _pass_on(self, warning: str) -> None:
        if self._options.on_server_warning is None:
            _log.warning("the server sent a warning", text=warning)
            return
        try:
            self._options.on_server_warning(warning)
        except Exception:
            _log.exception("on_server_warning failed")


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        # The texts of aiohttp's other errors can hold request headers.
        detail = f": {error}" if isinstance(error, OSError) and str(error) else ""
        raise SyncError(f"cannot {what}: {type(error).__name__}{detail}") from error


async def _read(what: str, response: Any) -> bytes:
    try:
        with _explained(what):
            return bytes(await response.read())
    finally:
        response.release()


async def _events(what: str, response: Any) -> AsyncGenerator[tuple[str, Document], None]:
    rest = b""  # Not `readline`, which limits the size of a line.
    while chunk := await response.content.readany():
        *lines, rest = (rest + chunk).split(b"\n")
        for event in map(_decode, filter(bytes.strip, lines)):
            change, document = event.get("type"), event.get("object")
            if not isinstance(document, dict):
                raise SyncError(f"cannot {what}: the reply is not a Kubernetes event")
            if change == "ERROR":
                raise _refusal(what, document.get("code") or 500, msgspec.json.encode(document))
            if change in ("ADDED", "MODIFIED", "DELETED"):
                yield change, document


def _refusal(what: str, status: int, body: bytes, headers: Any = None) -> ApiError:
    text = body.decode(errors="replace")
    message = str(_decode(body).get("message") or text.strip())[:_LONGEST_MESSAGE]
    return ApiError(f"cannot {what}: {status} {message}", status=status, body=text, headers=headers)


def _decode(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {}
