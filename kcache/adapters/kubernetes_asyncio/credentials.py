"""The credentials for each attempt, taken afresh from a Configuration that keeps changing."""

from __future__ import annotations

import datetime
import inspect
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.incluster_config import InClusterConfigLoader

from kcache.transport.configuration.loaded import LoadedConfiguration
from kcache.transport.configuration.pem import PemFile


async def credential_headers(configuration: Configuration) -> dict[str, str]:
    """The headers that identify this client now. Raises ConfigurationError if none can be had."""
    settings: Any
    if isinstance(configuration, LoadedConfiguration):
        # Past its own `auth_settings`, which serves stock clients: it may block, or refuse.
        await configuration._refresh()
        settings = Configuration.auth_settings(configuration)
    else:
        settings = configuration.auth_settings()
    if inspect.isawaitable(settings):  # A plain function in kubernetes-asyncio 32.
        settings = await settings
    token = settings.get("BearerToken")
    return {token["key"]: token["value"]} if token and token["value"] else {}


def impersonation_headers(configuration: Configuration) -> Sequence[tuple[str, str]]:
    """Pairs, since a name repeats for each group."""
    return configuration._impersonation if isinstance(configuration, LoadedConfiguration) else ()


def tls_identity(configuration: Configuration) -> Hashable:
    """Changes when the client certificate or the authority does, so connections are made anew."""
    paths = (configuration.cert_file, configuration.key_file, configuration.ssl_ca_cert)
    return tuple(_version_of(path) for path in paths)


async def renew_rejected(
    configuration: Configuration, headers: Mapping[str, str], identity: Hashable
) -> bool:
    """After a 401 to these headers and TLS identity: whether there are others to try.

    Raises ConfigurationError if new ones were due and could not be had, as that is the real cause.
    """

    async def changed() -> bool:
        current = await credential_headers(configuration)
        return current != headers or tls_identity(configuration) != identity

    # Often another caller has renewed them already.
    if await changed():
        return True
    if isinstance(configuration, LoadedConfiguration):
        await configuration._refresh(rejected=True)
    elif not _expire_service_account_token(configuration.refresh_api_key_hook):
        return False
    return await changed()


def _version_of(path: str | None) -> Hashable:
    if not path:
        return None
    if isinstance(path, PemFile):
        return path.digest
    try:
        status = os.stat(path)
    except OSError:
        return path
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def _expire_service_account_token(hook: Any) -> bool:
    """Make the hook of the stock `load_incluster_config` read its file now, not in a minute."""
    if inspect.isfunction(hook) and hook.__module__ == InClusterConfigLoader.__module__:
        loader = inspect.getclosurevars(hook).nonlocals.get("self")
        if isinstance(loader, InClusterConfigLoader):
            loader.token_expires_at = datetime.datetime.min
            return True
    return False
