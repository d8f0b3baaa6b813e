"""A fake apiserver, a real control plane and pytest fixtures for testing Kubernetes programs."""

# pytest imports this package at every start, for its plugin, so names are loaded on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kcache.testing.control_plane import ControlPlane
    from kcache.testing.errors import ControlPlaneError, ManifestError

__all__ = ["ControlPlane", "ControlPlaneError", "ManifestError"]

_MODULES = {
    "ControlPlane": "control_plane",
    "ControlPlaneError": "errors",
    "ManifestError": "errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
