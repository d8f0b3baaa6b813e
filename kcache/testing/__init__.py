"""A fake apiserver, a real control plane and pytest fixtures for testing Kubernetes programs."""

# pytest imports this package at every start, for its plugin, so names are loaded on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kcache.testing.apiserver.messages import Request
    from kcache.testing.apiserver.store import Snapshot
    from kcache.testing.control_plane import ControlPlane
    from kcache.testing.errors import ControlPlaneError, ManifestError
    from kcache.testing.fault_handles import Fault, Hold
    from kcache.testing.faults import Faults
    from kcache.testing.manifests import load_manifests
    from kcache.testing.objects import Objects
    from kcache.testing.request_log import RequestLog
    from kcache.testing.server import FakeApiServer

__all__ = [
    "ControlPlane",
    "ControlPlaneError",
    "FakeApiServer",
    "Fault",
    "Faults",
    "Hold",
    "ManifestError",
    "Objects",
    "Request",
    "RequestLog",
    "Snapshot",
    "load_manifests",
]

_MODULES = {
    "ControlPlane": "control_plane",
    "ControlPlaneError": "errors",
    "FakeApiServer": "server",
    "Fault": "fault_handles",
    "Faults": "faults",
    "Hold": "fault_handles",
    "ManifestError": "errors",
    "Objects": "objects",
    "Request": "apiserver.messages",
    "RequestLog": "request_log",
    "Snapshot": "apiserver.store",
    "load_manifests": "manifests",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
