"""Finds, or installs, the programs of a real control plane."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from kcache.testing.errors import ControlPlaneError

DEFAULT_VERSION = "1.34.3"
_INSTALL_TIMEOUT = 900


def find_programs(version: str | None) -> Path:
    """The folder that holds etcd, kube-apiserver and kubectl.

    An explicit version, given here or in KCACHE_K8S_VERSION, outranks KUBEBUILDER_ASSETS, whose
    version is whatever happens to be there.
    """
    version = version or os.environ.get("KCACHE_K8S_VERSION")
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    if assets and not version:
        return Path(assets).absolute()
    version = (version or DEFAULT_VERSION).removeprefix("v")
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise ControlPlaneError(f"{version!r} is not a Kubernetes version such as 1.34.3")
    prefix = install_root() / version
    _install(version, prefix)
    return prefix / "bin"


def install_root() -> Path:
    """The folder with one installation per version."""
    if chosen := os.environ.get("KCACHE_CONTROL_PLANE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kcache-controlplane"


def program(folder: Path, name: str) -> Path:
    if not os.access(folder / name, os.X_OK):
        raise ControlPlaneError(f"{folder} holds no program named {name}")
    return folder / name


def find_etcd(chosen: str | os.PathLike[str] | None, folder: Path) -> Path:
    path = Path(chosen or os.environ.get("KCACHE_ETCD") or folder / "etcd").absolute()
    if path.is_dir():
        raise ControlPlaneError(f"{path} is a folder, and not the program etcd")
    return program(path.parent, path.name)


def reports_progress(etcd: Path) -> bool:
    """Whether the apiserver trusts this etcd's answers to `RequestWatchProgress`."""
    output = subprocess.run([etcd, "--version"], capture_output=True, text=True).stdout
    if (found := re.search(r"etcd Version: (\d+)\.(\d+)\.(\d+)", output)) is None:
        raise ControlPlaneError(f"{etcd} does not tell its version as etcd does")
    return tuple(map(int, found.groups())) >= (3, 5, 13)


def _install(version: str, prefix: Path) -> None:
    import fcntl  # Here, so that the fake can be imported where there is no fcntl.

    unfinished = prefix.with_name(f"{version}.unfinished")

    def installed() -> bool:
        # The marker is made before any program is installed, so it must be checked second.
        return (prefix / "bin/kube-apiserver").exists() and not unfinished.exists()

    if installed():
        return
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        raise ControlPlaneError(
            f"Kubernetes {version} is not installed in {prefix}. Put micromamba on PATH, so that it"
            " can be installed from conda-forge, or set KUBEBUILDER_ASSETS to a folder that holds"
            " etcd, kube-apiserver and kubectl."
        )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{version}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if installed():
            return
        unfinished.touch()
        shutil.rmtree(prefix, ignore_errors=True)
        packages = [f"kubernetes-server={version}", f"kubernetes-client={version}", "etcd"]
        command = [micromamba, "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge"]
        failure = f"micromamba could not install Kubernetes {version}"
        try:
            subprocess.run(
                [*command, *packages],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_INSTALL_TIMEOUT,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            raise ControlPlaneError(f"{failure}:\n{error.stdout}{error.stderr}") from None
        except subprocess.TimeoutExpired:
            raise ControlPlaneError(f"{failure} within {_INSTALL_TIMEOUT} s") from None
        unfinished.unlink()
