"""The private folder and the environment that lead a command's clients to the proxy."""

from __future__ import annotations

import base64
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kcache.processes import PROXY_FILE
from kcache.processes.folder import runtime_folder
from kcache.processes.tree import TreeProxy

_NAME = "kcache-run"


@contextlib.contextmanager
def environment_for(
    proxy: TreeProxy, *, context: str | None, namespace: str, kubeconfig: str | None
) -> Iterator[dict[str, str]]:
    """The command's environment. The files that it names last as long as the block."""
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=runtime_folder()))
    try:
        content = msgspec.json.encode(_kubeconfig(proxy, context or _NAME, namespace))
        private = _write(folder / "kubeconfig", content)
        own = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        files = [os.path.abspath(each) for each in own.split(os.pathsep) if os.path.exists(each)]
        # kubectl takes the current context from the first file, and Python's clients from the last.
        listed = os.pathsep.join([private, *files, private]) if files else private
        if files:
            # lightkube and pykube take all of KUBECONFIG for one path. Read so, it leads to a
            # folder in here named `kubeconfig:`, and on through others. A copy lies at its end.
            with contextlib.suppress(OSError):
                Path(listed).parent.mkdir(parents=True)
                _write(Path(listed), content)
        yield {
            **os.environ,
            **_exempt_loopback(),
            "KUBECONFIG": listed,
            # kubectl would leave a cache in the user's home for each of the proxy's ports.
            "KUBECACHEDIR": str(folder / "kubectl"),
            "KCACHE": os.environ.get("KCACHE", "").strip() or "auto",
            PROXY_FILE: _write(folder / "proxy.json", msgspec.json.encode(proxy)),
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _kubeconfig(proxy: TreeProxy, context: str, namespace: str) -> object:
    """It hides the user's context of that name, but no cluster or user that others may share."""
    authority = base64.b64encode(proxy.authority.encode()).decode()
    cluster = {"server": proxy.url, "certificate-authority-data": authority}
    chosen = {"cluster": _NAME, "user": _NAME, "namespace": namespace}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": context,
        "contexts": [{"name": context, "context": chosen}],
        "clusters": [{"name": _NAME, "cluster": cluster}],
        "users": [{"name": _NAME, "user": {"token": proxy.token}}],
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
