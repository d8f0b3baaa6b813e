"""What a write has changed, judged from its reply, as entries for the observation log."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import msgspec

from kcache.consistency.expectations import Deleted, Observation, Transition
from kcache.consistency.observations import Observations
from kcache.consistency.replies import (
    entries_in,
    may_have_changed,
    observe_object,
    observe_page,
    record,
)
from kcache.objects.documents import dig, status_of
from kcache.objects.packing import Packed, key_of
from kcache.objects.paths import Target
from kcache.objects.queries import Query
from kcache.objects.versions import ordinal
from kcache.objects.wire import decode_page
from kcache.transport.messages import Request, Response

_POD_ACTIONS = ("binding", "eviction")


class WriteRecorder:
    """Records the outcome of one write. Made before it is sent, as events can outrun the reply."""

    def __init__(
        self, observations: Observations, request: Request, target: Target, now: float
    ) -> None:
        self.target = target = subject_of(request, target)
        self._request = request
        self._log = observations.of(target.group, target.plural)
        self._key = key_of(target.name or "", target.namespace)
        self._sent = now
        self._newest_before = self._log.newest_version
        self._before = (
            self._log.cached_copies(self._key) if target.subresource in _POD_ACTIONS else {}
        )

    def finish(self, response: Response | None, now: float) -> list[Observation]:
        """Returns what the write may have changed. `response` is None if there was none."""
        target = self.target
        if response is not None and self._is_refusal(response):
            if self._shows_other_state(response):
                self._log.add(may_have_changed(target, now))
            return []
        if self._request.is_dry_run:
            record(self._log, target, now, lambda: self._dry_run(response, now))
            return []
        changes = [may_have_changed(target, now)]
        if response is not None and response.ok and self._is_complete(response):
            changes = entries_in(target, now, lambda: self._accepted(response, now))
        record(self._log, target, now, lambda: changes)
        return changes

    @property
    def _deletes_collection(self) -> bool:
        return self._request.method == "DELETE" and self.target.name is None

    def _is_refusal(self, response: Response) -> bool:
        """Whether the reply proves that nothing was stored."""
        # A collection is deleted object by object, and any of them can fail the request.
        if not 400 <= response.status < 500 or response.status == 408 or self._deletes_collection:
            return False
        # A conflict may be with an earlier attempt of this very write.
        return response.attempts == 1 or not self._shows_other_state(response)

    def _shows_other_state(self, response: Response) -> bool:
        """Whether a refusal shows that the caller's copy of the object is out of date.

        A loop that retries on conflict would spin if the cache gave it the same copy again.
        """
        is_json_patch = isinstance(self._request.body, list)  # One that does not fit gets 422.
        is_conflict = response.status in (404, 409) or (response.status == 422 and is_json_patch)
        return is_conflict and self.target.name is not None

    def _dry_run(self, response: Response | None, now: float) -> Iterator[Observation]:
        """A dry run changes nothing, but its reply is built on the stored object."""
        if response is not None and response.ok:
            document = msgspec.json.decode(response.body or b"")
            if version := ordinal(dig(document, "metadata", "resourceVersion")):
                yield may_have_changed(self.target, now, version)
        elif response is not None and self._shows_other_state(response):
            yield may_have_changed(self.target, now)

    def _is_complete(self, response: Response) -> bool:
        """False for a retried deletecollection, whose reply omits what earlier tries deleted."""
        return response.attempts == 1 or not self._deletes_collection

    def _accepted(self, response: Response, now: float) -> Iterator[Observation]:
        body = response.body or b""
        if self.target.subresource in _POD_ACTIONS:
            yield self._transition(now)
        elif self._deletes_collection:
            yield from self._deleted_collection(body, now)
        elif self._request.method == "DELETE" and (status := status_of(body)):
            yield _deleted(self._key, dig(status, "details", "uid"), self.target, now, self._sent)
        elif self._is_gone(document := msgspec.json.decode(body)):
            # The reply's version is that of some event before the DELETED one.
            yield _deleted(self._key, document["metadata"].get("uid"), self.target, now, self._sent)
        else:
            entry = observe_object(self.target, body, now, self._sent)
            if response.status == 201:
                self._log.detect_restore(entry.version, self._newest_before, self._sent)
            yield entry

    def _is_gone(self, document: dict[str, Any]) -> bool:
        """Whether the object in a reply was removed, by a delete or with its last finalizer."""
        deleting = self._request.method == "DELETE" or dig(
            document, "metadata", "deletionTimestamp"
        )
        return bool(deleting) and not _is_terminating(document)

    def _transition(self, now: float) -> Transition:
        body = self._request.body
        if self.target.subresource == "binding":
            node, uid = str(dig(body, "target", "name")), dig(body, "metadata", "uid")
            is_done = functools.partial(_is_bound, node)
        else:
            node, uid = None, dig(body, "deleteOptions", "preconditions", "uid")
            is_done = functools.partial(_lingers, dig(body, "deleteOptions", "gracePeriodSeconds"))
        return Transition(
            key=self._key,
            namespace=self.target.namespace,
            learned=now,
            before=self._before,
            uid=uid,
            is_done=is_done,
            node=node,
        )

    def _deleted_collection(self, body: bytes, now: float) -> Iterator[Observation]:
        """The reply lists all that matched, as it was before its deletion."""
        request, parameters = self._request, dict(self._request.query)
        options = parameters if request.body is None else request.body
        lingers = functools.partial(_lingers, dig(options, "gracePeriodSeconds"))
        selectors = (str(parameters.get(name, "")) for name in ("labelSelector", "fieldSelector"))
        query, page = Query.parse(self.target.namespace, *selectors), decode_page(body)
        sent = -math.inf if parameters.keys() & {"resourceVersion", "continue"} else self._sent
        listed = observe_page(self.target, page, query, sent, now, "continue" not in parameters)
        yield listed
        for namespace, items in listed.by_namespace.items():
            for key, item in items.items():
                yield Deleted(
                    key=key, namespace=namespace, learned=now, uid=item.uid, may_linger=lingers
                )


def subject_of(request: Request, target: Target) -> Target:
    """The object that a write is about. A create names it in its body."""
    if request.method != "POST" or target.name is not None:
        return target
    name = dig(request.body, "metadata", "name")
    target = target._replace(name=name if isinstance(name, str) and name else None)
    if (target.group, target.plural) == ("", "bindings"):
        return target._replace(plural="pods", subresource="binding")
    return target


def _deleted(key: str, uid: str | None, target: Target, now: float, sent: float) -> Deleted:
    return Deleted(key=key, namespace=target.namespace, learned=now, sent=sent, uid=uid)


def _is_bound(node: str, pod: Packed) -> bool:
    return pod.field("spec.nodeName") == node


def _lingers(grace: object, held: Packed) -> bool:
    """Whether an object is as a delete with this grace period leaves it, if it does not vanish."""
    document = held.document()
    actual = dig(document, "metadata", "deletionGracePeriodSeconds") or 0
    return _is_terminating(document) and not (str(grace).isdigit() and actual > int(str(grace)))


def _is_terminating(document: dict[str, Any]) -> bool:
    """Whether an object is being deleted, and something keeps the server from removing it yet."""
    metadata = document["metadata"]
    return bool(metadata.get("deletionTimestamp")) and bool(
        metadata.get("finalizers")
        or metadata.get("deletionGracePeriodSeconds")
        or (document.get("kind") == "Namespace" and dig(document, "spec", "finalizers"))
    )
