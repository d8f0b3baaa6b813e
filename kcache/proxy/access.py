"""The private folder and the environment that lead a command's clients to the proxy."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kcache.errors import ConfigurationError
from kcache.processes import PROXY_FILE
from kcache.processes.folder import runtime_folder
from kcache.processes.tree import TreeProxy
from kcache.proxy.edits import NAME, Document, keep_edits
from kcache.util.stderr import complain

_PROXY_JSON = "proxy.json"
_USUAL = "~/.kube/config"


@contextlib.contextmanager
def environment_for(
    proxy: TreeProxy, *, context: str | None, namespace: str, kubeconfig: str | None
) -> Iterator[dict[str, str]]:
    """The command's environment. The files that it names last as long as the block."""
    with _private_folder() as folder, contextlib.ExitStack() as stack:
        written = _kubeconfig(proxy, context or NAME, namespace)
        private = _write(folder / "kubeconfig", msgspec.json.encode(written))
        named = (kubeconfig or os.environ.get("KUBECONFIG") or _USUAL).split(os.pathsep)
        own = [Path(os.path.expanduser(each)).absolute() for each in named if each]
        stack.callback(_keep_edits, written, Path(private), own)
        files = [str(each) for each in own if os.path.exists(each)]
        # kubectl takes the current context from the first file, and Python's clients from the last.
        listed = os.pathsep.join([private, *files, private]) if files else private
        if files:
            # lightkube and pykube take all of KUBECONFIG for one path. Read so, it leads to a
            # folder in here named `kubeconfig:`, and on through others. A link lies at its end.
            with contextlib.suppress(OSError):
                Path(listed).parent.mkdir(parents=True)
                Path(listed).symlink_to(private)
        yield {
            **os.environ,
            **_exempt_loopback(),
            "KUBECONFIG": listed,
            # kubectl would leave a cache in the user's home for each of the proxy's ports.
            "KUBECACHEDIR": str(folder / "kubectl"),
            "KCACHE": os.environ.get("KCACHE", "").strip() or "auto",
            PROXY_FILE: _write(folder / _PROXY_JSON, msgspec.json.encode(proxy)),
        }


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    """It is locked while in use, so that a later run can remove that of a killed one."""
    parent = runtime_folder()
    # That file is written only once the folder is locked.
    for other in Path(parent).glob(f"run-*/{_PROXY_JSON}"):
        with contextlib.suppress(OSError), _locked(other.parent):
            shutil.rmtree(other.parent)
    with _locked(folder := Path(tempfile.mkdtemp(prefix="run-", dir=parent))):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _keep_edits(written: Document, private: Path, own: list[Path]) -> None:
    try:
        keep_edits(written, private, own)
    except (OSError, ConfigurationError) as error:  # The command's status must still pass through.
        complain(f"the command's edits to the kubeconfig are lost: {error}")


def _kubeconfig(proxy: TreeProxy, context: str, namespace: str) -> Document:
    """It hides the user's context of that name, but no cluster or user that others may share."""
    authority = base64.b64encode(proxy.authority.encode()).decode()
    cluster = {"server": proxy.url, "certificate-authority-data": authority}
    chosen = {"cluster": NAME, "user": NAME, "namespace": namespace}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": context,
        "contexts": [{"name": context, "context": chosen}],
        "clusters": [{"name": NAME, "cluster": cluster}],
        "users": [{"name": NAME, "user": {"token": proxy.token}}],
    }


def _exempt_loopback() -> dict[str, str]:
    """Unlike kubectl, many clients would look for the proxy behind HTTPS_PROXY."""
    if not any(name.upper() in ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY") for name in os.environ):
        return {}
    usual = os.environ.get("NO_PROXY") or os.environ.get("no_proxy", "")
    lists = {name: os.environ.get(name) or usual for name in ("NO_PROXY", "no_proxy")}
    return {name: f"{old},127.0.0.1".lstrip(",") for name, old in lists.items() if old != "*"}


def _write(path: Path, content: bytes) -> str:
    path.touch(0o600)
    path.write_bytes(content)
    return str(path)
