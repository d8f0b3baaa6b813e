"""The `log` subresource of pods. No container runs, so a log holds what a test has written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from kcache.objects.documents import dig
from kcache.testing.apiserver.lists import integer_parameter
from kcache.testing.apiserver.messages import Document, Reply, Request, Stream, flag
from kcache.testing.apiserver.resources import PODS
from kcache.testing.apiserver.status import StatusError, not_found, quote
from kcache.testing.apiserver.store import Change, Store

_PLAIN_TEXT = "text/plain"


class _Run(NamedTuple):
    """One run of one container. Each restart begins a new log."""

    pod_uid: str
    container: str
    restarts: int


class _Line(NamedTuple):
    time: datetime
    data: bytes


@dataclass(eq=False)
class _Reader:
    """One request for a log, and how much more of it may be sent."""

    run: _Run
    stream: Stream
    bytes_left: int | None

    def send(self, lines: list[_Line]) -> None:
        stamped = flag(self.stream.request, "timestamps")
        data = b"".join(
            (f"{line.time:%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() if stamped else b"") + line.data
            for line in lines
        )[: self.bytes_left]
        if data:
            self.stream.push(data)
        if self.bytes_left is not None:
            self.bytes_left -= len(data)
            if not self.bytes_left:
                self.stream.end()


class Logs:
    """Holds containers' logs, and sends new lines to those who follow them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lines: dict[_Run, list[_Line]] = {}
        self._followers: list[_Reader] = []
        store.listeners.append(self._on_change)

    def write(self, namespace: str, name: str, container: str | None, data: bytes) -> None:
        run = _current_run(self._pod(namespace, name), container)
        now = datetime.now(UTC)
        lines = [_Line(now, each) for each in re.findall(rb"[^\n]*\n|[^\n]+", data)]
        self._lines.setdefault(run, []).extend(lines)
        for reader in self._followers:
            if reader.run == run:
                reader.send(lines)

    def read(self, request: Request) -> Reply | Stream:
        pod = self._pod(request.namespace, request.name or "")
        run = _current_run(pod, request.query.get("container"))
        subject = f"container {quote(run.container)} in pod {quote(request.name)}"
        if run not in self._lines and not dig(pod, "spec", "nodeName"):
            return Reply(204)
        if flag(request, "previous"):
            if not run.restarts:
                raise StatusError(400, f"previous terminated {subject} not found")
            run = run._replace(restarts=run.restarts - 1)
        elif run not in self._lines and dig(pod, "status", "phase") == "Pending":
            raise StatusError(400, f"{subject} is waiting to start: ContainerCreating")
        limit = integer_parameter(request, "limitBytes")
        reader = _Reader(run, Stream(request, _PLAIN_TEXT), limit if limit > 0 else None)
        reader.send(_selected(self._lines.get(run, []), request))
        if not flag(request, "follow") or _has_ended(run, pod):
            return Reply(200, b"".join(data for _, data in reader.stream.lines), _PLAIN_TEXT)
        self._followers.append(reader)
        reader.stream.on_close = lambda: self._followers.remove(reader)
        return reader.stream

    def _pod(self, namespace: str | None, name: str) -> Document:
        if (pod := self._store.get(PODS, namespace, name)) is None:
            raise not_found(PODS, name)
        return pod

    def _on_change(self, change: Change) -> None:
        for reader in self._followers:
            if reader.run.pod_uid == change.record.uid and (
                change.type == "DELETED" or _has_ended(reader.run, change.record.read(PODS))
            ):
                reader.stream.end()


def _current_run(pod: Document, container: str | None) -> _Run:
    name = pod["metadata"]["name"]
    main, *others = (
        [each["name"] for each in dig(pod, "spec", key) or ()]
        for key in ("containers", "initContainers", "ephemeralContainers")
    )
    if not container and len(main) != 1:
        choices = f"choose one of: [{' '.join(main)}]"
        raise StatusError(400, f"a container name must be specified for pod {name}, {choices}")
    container = container or main[0]
    if not any(container in names for names in (main, *others)):
        raise StatusError(400, f"container {container} is not valid for pod {name}")
    return _Run(pod["metadata"]["uid"], container, _status(pod, container).get("restartCount", 0))


def _status(pod: Document, container: str) -> Document:
    keys = ("containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses")
    statuses = (each for key in keys for each in dig(pod, "status", key) or ())
    return next((each for each in statuses if each.get("name") == container), {})


def _has_ended(run: _Run, pod: Document) -> bool:
    status = _status(pod, run.container)
    return (
        dig(pod, "status", "phase") in ("Succeeded", "Failed")
        or "terminated" in status.get("state", ())
        or status.get("restartCount", 0) > run.restarts
    )


def _selected(lines: list[_Line], request: Request) -> list[_Line]:
    if "tailLines" in request.query:
        lines = lines[max(0, len(lines) - integer_parameter(request, "tailLines")) :]
    try:
        if text := request.query.get("sinceTime"):
            since = datetime.fromisoformat(text).astimezone(UTC)
        elif seconds := integer_parameter(request, "sinceSeconds"):
            since = datetime.now(UTC) - timedelta(seconds=seconds)
        else:
            return lines
    except (ValueError, OverflowError) as error:
        raise StatusError(400, f"invalid sinceTime or sinceSeconds: {error}") from None
    return [line for line in lines if line.time >= since]
