"""The fake apiserver, as tests see it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from kubernetes_asyncio.client import Configuration

from kcache.errors import UsageError
from kcache.testing.access import ADMIN, USERS, make_configuration, write_kubeconfig
from kcache.testing.apiserver.messages import Request
from kcache.testing.apiserver.settings import RELEASES, Settings
from kcache.testing.apiserver.status import StatusError
from kcache.testing.backend import Backend, FakeBackend
from kcache.testing.faults import Faults
from kcache.testing.http_server import HttpServer
from kcache.testing.loop_thread import LoopThread
from kcache.testing.objects import Objects
from kcache.testing.request_log import RequestLog
from kcache.testing.roles import Needs, grant, roles


class FakeApiServer:
    """A Kubernetes apiserver on loopback, for use in `with` or `async with`.

    It runs on a thread of its own, so synchronous clients and subprocesses can use it too.

    It knows three users, whose tokens are their names: `admin` has every right, and `alice` and
    `bob` have what RBAC objects grant them. `simulate` has these parts:

    - `cleanup`: Empties deleted namespaces, and releases deleted claims and volumes once they are
      unused. Only this part runs by default.
    - `garbage`: Deletes objects whose owners are gone, so seed owners before their dependents.
    - `workloads`: Keeps the pods and status of built-in workloads, up to 5,000 pods each. A new
      template replaces all pods at once. A Job's pods run until the test sets their phase.
    - `scheduler`: Binds a pod to the node with the fewest. It minds cordons, taints, node selectors
      and required node affinity, but not capacity.
    - `kubelet`: Starts pending pods and ends deleted ones, on nodes that exist and are not unready.
      It and the scheduler record the usual Events.
    - `budgets`: Keeps PodDisruptionBudgets' status. As on a real cluster, `maxUnavailable` and
      percentages need the pods' owner to exist.
    - `volumes`: Binds or provisions claims, and attaches and detaches CSI volumes.

    Args:
        version: The release to act as: "1.34", "1.29" or "1.25".
        watch_progress: Whether etcd reports progress to idle watch caches, as 3.5.13 and later
            do. By default, only on 1.34.
        streaming_lists: Whether `sendInitialEvents` is accepted. By default, only on 1.34.
        aggregated_discovery: By default, on all but 1.25.
        bookmark_interval: The time between bookmarks; None for no bookmarks.
        history: How many changes of each resource a watch can resume across.
        version_wait: How long a read waits for a version that the server has not reached.
        allow_unenforced: Whether to store what only a real server would enforce, such as a
            webhook or a quota, and list it in `unenforced`. If false, it is refused with 501.
        port: By default, any free one.
    """

    def __init__(
        self,
        *,
        version: str = "1.34",
        watch_progress: bool | None = None,
        streaming_lists: bool | None = None,
        aggregated_discovery: bool | None = None,
        bookmark_interval: float | None = 60,
        history: int = 10_000,
        version_wait: float = 3,
        allow_unenforced: bool = True,
        port: int = 0,
    ) -> None:
        version = ".".join(str(version).removeprefix("v").split(".")[:2])
        if version not in RELEASES:
            raise ValueError(f"the fake can act as {', '.join(RELEASES)}, but not as {version}")
        if history < 0:
            raise ValueError("history is a count of changes")
        if version == "1.25" and (streaming_lists or aggregated_discovery):
            raise ValueError("1.25 has neither streaming lists nor aggregated discovery")
        current = version == "1.34"
        self._settings = Settings(
            RELEASES[version],
            current if watch_progress is None else watch_progress,
            current if streaming_lists is None else streaming_lists,
            version != "1.25" if aggregated_discovery is None else aggregated_discovery,
            _checked_interval(bookmark_interval),
            history,
            version_wait,
            allow_unenforced,
        )
        self._folder: Path | None = None
        self._loop = LoopThread()
        self._backend = self._make_backend()
        self.requests = RequestLog(self._backend.resolve)
        self._needs = Needs(self._backend.resolve)
        self._user = ADMIN
        self._http = HttpServer(self._backend, self._note, port)
        self.faults = Faults(self._backend, self._http, self._loop)
        self.objects = Objects(self._backend)

    @property
    def url(self) -> str:
        """The server's address."""
        if not self._loop.running:
            raise UsageError("the server is not running: use it in a `with` block")
        return f"http://127.0.0.1:{self._http.port}"

    @cached_property
    def configuration(self) -> Configuration:
        """The administrator's configuration, or after `restrict_to` that of `alice`."""
        return self.configuration_for(self._user)

    def configuration_for(self, user: str) -> Configuration:
        """A new configuration for `admin`, or for `alice` or `bob`, who start with no rights."""
        if user not in USERS:
            raise ValueError(f"there is no user {user!r}, only {', '.join(USERS)}")
        return make_configuration(self.url, user)

    @property
    def kubeconfig(self) -> Path:
        """A kubeconfig with the contexts `admin`, `alice` and `bob`, set to the default user."""
        if self._folder is None:
            url = self.url
            self._folder = Path(tempfile.mkdtemp(prefix="kcache-fake-"))
            tokens = {user: user for user in USERS}
            write_kubeconfig(self._folder / "kubeconfig", url, tokens, current=self._user)
        return self._folder / "kubeconfig"

    @property
    def resource_version(self) -> str:
        """The version of the latest change to any object."""
        return str(self._backend.fake().version)

    @property
    def watches(self) -> list[Request]:
        """The watches that are open now."""
        return self._loop.call(lambda: [each.request for each in self._http.watches])

    @property
    def unenforced(self) -> list[str]:
        """A sentence for each thing that was stored, and that only a real server would enforce."""
        return self._backend.unenforced()

    @property
    def bookmark_interval(self) -> float | None:
        """The time between bookmarks, or None for none. It can be set at any time."""
        return self._settings.bookmark_interval

    @bookmark_interval.setter
    def bookmark_interval(self, seconds: float | None) -> None:
        fake = self._backend.fake()
        self._settings.bookmark_interval = _checked_interval(seconds)
        self._loop.call(fake.schedule_bookmarks)

    def roles(self, name: str) -> list[dict[str, Any]]:
        """The ClusterRole and Roles, all with this name, that allow the requests made so far."""
        return roles(name, self._needs.rights())

    def restrict_to(self, source: str | os.PathLike[str]) -> None:
        """Give `alice` the Roles and ClusterRoles of a manifest, and make her the default user.

        `objects` keeps every right. Call it before using `configuration` or `kubeconfig`.
        """
        if "configuration" in vars(self) or self._folder is not None:
            raise UsageError("restrict the server before taking its configuration or kubeconfig")
        self._user = "alice"
        grant(self.objects, source, self._user)

    def send_bookmarks(self) -> None:
        """Send the bookmarks that would be sent at the end of an interval."""
        self._loop.call(self._backend.fake().send_bookmarks)

    def write_log(
        self,
        pod: str,
        text: str | bytes,
        *,
        namespace: str = "default",
        container: str | None = None,
    ) -> None:
        """Append to a container's log, as the container would. Those who follow it get the text.

        A higher `restartCount` begins a new log, and `previous` then reads the old one.

        Raises:
            ValueError: There is no such pod or container, or the pod has several and none is named.
        """
        logs, data = self._backend.fake().logs, text.encode() if isinstance(text, str) else text
        try:
            self._loop.call(lambda: logs.write(namespace, pod, container, data))
        except StatusError as error:
            raise ValueError(str(error)) from None

    def simulate(
        self, *, parts: Collection[str] | None = None, delays: Mapping[str, float] | None = None
    ) -> None:
        """Run the controllers named in `parts`, by default all, in place of those that ran.

        `delays` says how long each of "start", "stop", "budget", "detach" and "attach" takes.
        What takes no time has happened by the time the write that caused it returns. The delay
        "disruption" is how long a budget waits for an evicted pod's deletion to begin.
        """
        simulation = self._backend.simulation()
        self._loop.call(lambda: simulation.configure(parts, delays))

    def start(self) -> None:
        """Begin to serve, as entering a `with` block does."""
        if self._loop.running:
            raise UsageError("the server is already running")
        self._loop.start()
        try:
            self._loop.run(self._http.open)
            self._loop.run(self._backend.open)
        except BaseException:
            self._loop.stop()
            raise

    def stop(self) -> None:
        """Close every connection, end the server's thread, and remove its kubeconfig."""
        if self._loop.running:
            try:
                self._loop.run(self._http.close)
                self._loop.run(self._backend.close)
            finally:
                self._loop.stop()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.stop()

    def _note(self, request: Request) -> None:
        self.requests.append(request)
        self._needs.note(request)

    def _make_backend(self) -> Backend:
        return FakeBackend(self._settings, self._loop)


def _checked_interval(seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:
        raise ValueError("bookmark_interval is a positive time, or None for no bookmarks")
    return seconds
