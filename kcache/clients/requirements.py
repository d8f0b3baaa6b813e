"""Checks the packages that an injected kcache would get, since the program's own come first."""

from __future__ import annotations

from importlib import metadata

from packaging.requirements import Requirement


def check_requirements() -> None:
    """Raises ValueError if one is of a release that kcache does not work with."""
    for needed in map(Requirement, metadata.requires("kcache-k8s") or ()):
        if needed.marker is None:
            found = metadata.version(needed.name)
            if not needed.specifier.contains(found, prereleases=True):
                raise ValueError(f"kcache needs {needed}, and the program has {found}")
