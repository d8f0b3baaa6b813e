"""A real etcd and kube-apiserver on loopback."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from kubernetes_asyncio.client import Configuration

from kcache.testing.access import ADMIN, USERS, make_configuration, write_kubeconfig
from kcache.testing.errors import ControlPlaneError
from kcache.testing.programs import find_etcd, find_programs, program, reports_progress
from kcache.util import clock

# This shell leads the process group of all the programs. Its input closes when this process ends,
# even by SIGKILL. It then deletes the cluster's files and kills the group.
_CLEANUP_SCRIPT = 'read _; rm -rf "$0"; kill -9 0'
# A port that was free a moment ago may have been taken by the time a program binds it.
_PORT_ATTEMPTS = 3
# Well under the 3 s for which the apiserver lets a read wait for its watch cache.
_PROGRESS_INTERVAL = {"ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL": "250ms"}


class ControlPlane:
    """A real etcd and kube-apiserver, for use in `with` or `async with`.

    Every method blocks; from a coroutine, call it through `asyncio.to_thread`.

    Args:
        version: The Kubernetes release. By default KCACHE_K8S_VERSION, or else the programs in
            KUBEBUILDER_ASSETS, or else 1.34.3.
        etcd: The path of the etcd to run. By default KCACHE_ETCD, or else the one beside the
            apiserver. That is 3.4 if kcache installed it, where current clusters have 3.5 or later.
        apiserver_flags: Added after the default flags, which they therefore override.
        controllers: The controllers of kube-controller-manager to run, such as "disruption".
        watch_progress: Whether etcd reports progress, so that idle watches get bookmarks.
        streaming_lists: Make `sendInitialEvents` work on any etcd. Before 3.5.13 that turns the
            watch cache off, so there are no periodic bookmarks.
        timeout: How long the apiserver may take to become ready.
    """

    def __init__(
        self,
        *,
        version: str | None = None,
        etcd: str | os.PathLike[str] | None = None,
        apiserver_flags: Sequence[str] = (),
        controllers: Sequence[str] = (),
        watch_progress: bool = True,
        streaming_lists: bool = False,
        timeout: float = 120,
    ) -> None:
        if isinstance(apiserver_flags, str) or isinstance(controllers, str):
            raise TypeError("apiserver_flags and controllers are lists of strings")
        self._version = version
        self._chosen_etcd = etcd
        self._streaming_lists = streaming_lists
        self._flags = list(apiserver_flags)
        self._environment = _PROGRESS_INTERVAL if watch_progress else {}
        self._controllers = list(controllers)
        self._timeout = timeout
        self._tokens = {user: secrets.token_hex(16) for user in USERS}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._group_leader: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        """The apiserver's address."""
        self._require_started()
        return f"https://127.0.0.1:{self._port}"

    @property
    def etcd_url(self) -> str:
        """Where etcd serves its clients, and `/metrics`."""
        self._require_started()
        return f"http://127.0.0.1:{self._etcd_port}"

    @property
    def kubeconfig(self) -> Path:
        """A kubeconfig with the contexts `admin` (the current one), `alice` and `bob`."""
        self._require_started()
        return self._folder / "kubeconfig"

    @property
    def kubectl(self) -> Path:
        """The path of the kubectl of the same release."""
        self._require_started()
        return program(self._programs, "kubectl")

    @cached_property
    def configuration(self) -> Configuration:
        """The administrator's configuration."""
        return self.configuration_for(ADMIN)

    def configuration_for(self, user: str) -> Configuration:
        """A new configuration for `admin`, or for `alice` or `bob`, who start with no rights."""
        if user not in self._tokens:
            raise ValueError(f"there is no user {user!r}, only {', '.join(self._tokens)}")
        return make_configuration(self.url, self._tokens[user], self._certificate)

    def start(self) -> None:
        """Install the programs if need be, start them, and wait until the apiserver is ready."""
        if self._group_leader is not None:
            raise ControlPlaneError("the control plane is already running")
        self._programs = find_programs(self._version)
        self._etcd = find_etcd(self._chosen_etcd, self._programs)
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            try:
                return self._start_all()
            except BaseException as error:
                self.stop()
                if not attempts_left or "address already in use" not in str(error):
                    raise

    def stop(self) -> None:
        """End every program and discard the cluster's data."""
        if self._group_leader is None:
            return
        for name in list(self._processes):
            self._kill(name)
        self._group_leader.communicate()
        self._group_leader = None
        shutil.rmtree(self._folder, ignore_errors=True)
        vars(self).pop("configuration", None)

    def stop_apiserver(self, *, graceful: bool = False) -> None:
        """End the apiserver with SIGKILL, or with SIGTERM if `graceful`. etcd keeps running."""
        self._require_started()
        if graceful and (process := self._processes.get("kube-apiserver")):
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self._timeout)
        self._kill("kube-apiserver")

    def start_apiserver(self) -> None:
        """Start the apiserver again at the same address, and wait until it is ready."""
        self._require_started()
        if "kube-apiserver" in self._processes:
            raise ControlPlaneError("the apiserver is already running")
        # The apiserver generates its TLS key early enough for it to sign tokens with too.
        key = self._certificate.with_suffix(".key")
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            f"--secure-port={self._port}",
            f"--cert-dir={self._certificate.parent}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--token-auth-file={self._folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--allow-privileged",
            # Pods would need service accounts, and nodes would keep a taint: no controller runs.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *self._streaming_flags(),
            *self._flags,
        )
        deadline = clock.now() + self._timeout
        while not (self._answers("/readyz") and self._answers("/api/v1/namespaces/default")):
            for name in ("etcd", "kube-apiserver"):
                if (code := self._processes[name].poll()) is not None:
                    raise self._failure(name, f"exited with code {code}")
            if clock.now() > deadline:
                raise self._failure("kube-apiserver", f"was not ready after {self._timeout:g} s")
            time.sleep(0.1)

    def restart_apiserver(self, *, graceful: bool = False) -> None:
        """End the apiserver as `stop_apiserver` does, and start it again."""
        self.stop_apiserver(graceful=graceful)
        self.start_apiserver()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        starting = asyncio.get_running_loop().run_in_executor(None, self.start)
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # A thread cannot be cancelled, so undo its work once it is done.
            await asyncio.gather(starting, return_exceptions=True)
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.stop)

    def _start_all(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="kcache-control-plane-"))
        self._certificate = self._folder / "certs/apiserver.crt"
        self._group_leader = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, self._folder], stdin=subprocess.PIPE, process_group=0
        )
        self._port, self._etcd_port, peer_port = _free_ports(3)
        (self._folder / "tokens.csv").write_text(
            "".join(
                f"{token},{user},{user}{',system:masters' if user == ADMIN else ''}\n"
                for user, token in self._tokens.items()
            )
        )
        write_kubeconfig(self.kubeconfig, self.url, self._tokens, self._certificate)
        peer = f"http://127.0.0.1:{peer_port}"
        self._spawn(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            "--unsafe-no-fsync",
            "--quota-backend-bytes=8000000000",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self.start_apiserver()
        if self._controllers:
            self._start_controllers()

    def _streaming_flags(self) -> list[str]:
        if not self._streaming_lists:
            return []
        # The watch cache streams lists only if it can ask etcd for its progress.
        return ["--feature-gates=WatchList=true", f"--watch-cache={reports_progress(self._etcd)}"]

    def _start_controllers(self) -> None:
        name = "kube-controller-manager"
        self._spawn(
            name,
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={','.join(self._controllers)}",
            "--secure-port=0",
            "--leader-elect=false",
            # The default of 20 would make it the slowest part of a test.
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
            "--v=1",
        )
        deadline = clock.now() + self._timeout
        while not any(mark in self._log(name) for mark in ("Started controller", 'Started "')):
            if (code := self._processes[name].poll()) is not None:
                raise self._failure(name, f"exited with code {code}")
            if clock.now() > deadline:
                raise self._failure(name, f"had started nothing after {self._timeout:g} s")
            time.sleep(0.1)

    def _spawn(self, name: str, *flags: str) -> None:
        assert self._group_leader is not None
        with (self._folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [self._etcd if name == "etcd" else program(self._programs, name), *flags],
                env=os.environ | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._group_leader.pid,
            )

    def _kill(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def _answers(self, path: str) -> bool:
        try:
            context = ssl.create_default_context(cafile=self._certificate)
            connection = http.client.HTTPSConnection(
                "127.0.0.1", self._port, context=context, timeout=5
            )
            with contextlib.closing(connection):
                headers = {"Authorization": f"Bearer {self._tokens[ADMIN]}"}
                connection.request("GET", path, headers=headers)
                with connection.getresponse() as response:
                    return response.status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _log(self, name: str) -> str:
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def _failure(self, name: str, problem: str) -> ControlPlaneError:
        tail = "\n".join(self._log(name).splitlines()[-10:])
        return ControlPlaneError(f"{name} {problem}. Its log ends:\n{tail}")

    def _require_started(self) -> None:
        if self._group_leader is None:
            raise ControlPlaneError("the control plane is not running: use it in a `with` block")


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]
