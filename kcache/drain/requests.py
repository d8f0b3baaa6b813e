"""Every request that a drain sends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import aiohttp
import msgspec
from kubernetes_asyncio import client

from kcache import ApiError, Error, SyncError, live
from kcache.drain.failures import Outcome, is_forbidden, is_missing, outcome_of, retrying
from kcache.drain.nodes import Node
from kcache.drain.options import Options
from kcache.drain.pods import Pod
from kcache.drain.volumes import Document

# How long a `patient` request outwaits a server that is down: enough for an apiserver's restart.
_OUTAGE = 120.0
_LONGEST_MESSAGE = 500


class Requests:
    """Sends one drain's requests to the server, never to a cache. Every failure is an Error."""

    def __init__(self, api: client.ApiClient, options: Options) -> None:
        # Any, since the stubs know neither dicts as bodies nor `_content_type`.
        self._core: Any = client.CoreV1Api(api)
        self._apps = client.AppsV1Api(api)
        self._storage: Any = client.StorageV1Api(api)
        self._options = options
        self._retrying: dict[str, Error] = {}

    def forbidden(self) -> Error | None:
        """The 401 or 403 of a request that is still being retried, if there is one."""
        return next(filter(is_forbidden, self._retrying.values()), None)

    async def list_node_names(self, label_selector: str) -> list[str]:
        document = await self._call(
            "list the nodes", partial(self._core.list_node, label_selector=label_selector)
        )
        return [item["metadata"]["name"] for item in document["items"] or ()]

    async def read_node(self, name: str, *, patient: bool = False) -> Node:
        read = partial(self._core.read_node, name)
        return Node.parse(await self._call(f"get the node {name}", read, patient=patient))

    async def find_node(self, name: str, *, patient: bool = False) -> Node | None:
        try:
            return await self.read_node(name, patient=patient)
        except ApiError as error:
            if is_missing(error):
                return None
            raise

    async def set_cordon(self, name: str, cordoned: bool, *, patient: bool = False) -> Node:
        patch = partial(
            self._core.patch_node,
            name,
            {"spec": {"unschedulable": cordoned}},
            dry_run="All" if self._options.dry_run else None,
            _content_type="application/merge-patch+json",
        )
        what = f"{'cordon' if cordoned else 'uncordon'} the node {name}"
        return Node.parse(await self._call(what, patch, patient=patient))

    async def has_daemon_set(self, namespace: str, name: str) -> bool:
        read = partial(self._apps.read_namespaced_daemon_set, name, namespace)
        try:
            await self._call(f"get the DaemonSet {namespace}/{name}", read, patient=True)
        except ApiError as error:
            if is_missing(error):
                return False
            raise
        return True

    async def list_pods(self, node: str) -> list[Document]:
        method, selector = self._core.list_pod_for_all_namespaces, f"spec.nodeName={node}"
        request = partial(method, field_selector=selector)
        return (await self._call(f"list the pods of {node}", request))["items"] or []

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

    async def _call(
        self, what: str, request: Callable[..., Any], *, patient: bool = False
    ) -> Document:
        try:
            return await retrying(
                partial(_send, what, request, self._options.request_timeout),
                outage=_OUTAGE if patient else 0,
                on_failure=lambda error: self._retrying.update({what: error}),
            )
        finally:
            self._retrying.pop(what, None)


async def _send(what: str, request: Callable[..., Any], timeout: float) -> Document:
    try:
        with live():
            response = await request(_preload_content=False, _request_timeout=timeout)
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


def _decode(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {}
