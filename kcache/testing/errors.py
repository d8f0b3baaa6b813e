"""Errors that the testing tools raise to their caller."""

from kcache.errors import Error


class ControlPlaneError(Error):
    """The programs of a real control plane are missing, or would not start."""


class ManifestError(Error, ValueError):
    """A manifest is not YAML, or holds something other than Kubernetes objects."""
