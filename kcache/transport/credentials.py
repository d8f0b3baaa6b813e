"""The credentials for each attempt, taken afresh from a Configuration that keeps changing."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from typing import Any

from kubernetes_asyncio.client import Configuration


async def credential_headers(configuration: Configuration) -> dict[str, str]:
    """The headers that identify this client now."""
    settings: Any = configuration.auth_settings()
    if inspect.isawaitable(settings):  # A plain function in kubernetes-asyncio 32.
        settings = await settings
    token = settings.get("BearerToken")
    return {token["key"]: token["value"]} if token and token["value"] else {}


def tls_identity(configuration: Configuration) -> Hashable:
    """Changes when the client certificate does, so that connections are made anew."""
    return configuration.cert_file, configuration.key_file


async def renew_rejected(
    configuration: Configuration, headers: Mapping[str, str], identity: Hashable
) -> bool:
    """After a 401 to these headers and TLS identity: whether there are others to try."""
    current = await credential_headers(configuration)
    return current != headers or tls_identity(configuration) != identity
