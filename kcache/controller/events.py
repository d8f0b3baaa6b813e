"""Kubernetes Events, which tell users in `kubectl describe` what a controller did."""

from __future__ import annotations

import asyncio
import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache
from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient
from kcache.controller import documents
from kcache.controller.documents import MERGE_PATCH, Document, send, timestamp
from kcache.controller.failures import describe
from kcache.controller.owners import reference_to
from kcache.util import clock
from kcache.util.checks import check_count, check_seconds, check_text
from kcache.util.log import get_logger

# The size of client-go's caches of Events, and the longest note that events.k8s.io takes.
_MOST_REMEMBERED = 4096
_LONGEST_MESSAGE = 1024
_TIMEOUT = 5.0

_log = get_logger(__name__)


@dataclass(slots=True)
class _Series:
    """The repeats of one message about one object, which are stored as one Event."""

    first: str = field(default_factory=timestamp)
    suffix: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    count: int = 0
    created: bool = False
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class EventRecorder:
    """Writes Events in the name of `component`. A repeat raises the count of the first.

    An object gets `burst` writes of each type at once, and then one every `period` seconds, as
    in client-go. Repeats beyond that are counted, and show in their Event's next write.
    """

    def __init__(
        self, api: ApiClient, component: str, *, burst: int = 25, period: float = 300
    ) -> None:
        check_text("component", component)
        check_count("burst", burst)
        check_seconds("period", period)
        self._api = api
        self._component = component
        self._burst = burst
        self._period = period
        self._series = LRUCache[tuple[str, ...], _Series](_MOST_REMEMBERED)
        self._refilled_at = LRUCache[tuple[str, str], float](_MOST_REMEMBERED)
        """For each object and type, when its whole burst will be available again."""

    async def record(self, item: Any, reason: str, message: str, *, warning: bool = False) -> None:
        """Record an Event about a stored object. A failed write is logged, and not raised."""
        check_text("reason", reason)
        check_text("message", message)
        uid, type = documents.required(item, "uid"), "Warning" if warning else "Normal"
        message = message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")
        series = self._series.setdefault((uid, type, reason, message), _Series())
        series.count += 1
        if not self._take_token(uid, type):
            return
        try:
            async with asyncio.timeout(_TIMEOUT), series.writing:
                event = {"type": type, "reason": reason, "message": message}
                await self._write(item, series, event)
        except Exception as error:
            _log.warning("cannot record an Event", reason=reason, error=describe(error))

    def _take_token(self, uid: str, type: str) -> bool:
        now = clock.now()
        owed = max(self._refilled_at.get((uid, type), now) - now, 0)
        if owed > (self._burst - 1) * self._period:
            return False
        self._refilled_at[uid, type] = now + owed + self._period
        return True

    async def _write(self, item: Any, series: _Series, event: Document) -> None:
        subject = await reference_to(self._api, item)
        if namespace := documents.field(item, "metadata", "namespace"):
            subject["namespace"] = namespace
        # Some objects, such as roles, have names that an Event may not have.
        prefix = "-".join(re.findall("[a-z0-9]+", subject["name"].lower()[:200])) or "event"
        name = f"{prefix}.{series.suffix}"
        events = await self._api.discovery.resolve("events", api_version="v1")
        namespace = namespace or "default"
        latest = {"count": series.count, "lastTimestamp": timestamp()}
        if series.created:
            try:
                path = events.path(namespace, name)
                await send(self._api, "PATCH", path, latest, content_type=MERGE_PATCH)
                return
            except ApiException as error:
                if error.status != 404:  # The server deletes an Event after an hour.
                    raise
        series.created = True  # Before the write, which may land though its reply is lost.
        event |= latest | {
            "metadata": {"name": name},
            "involvedObject": subject,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": series.first,
        }
        await send(self._api, "POST", events.path(namespace), event)
