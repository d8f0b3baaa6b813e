"""The token of a stock `Configuration`, and whose it is."""

from __future__ import annotations

import datetime
from collections.abc import Hashable
from typing import Any

from kubernetes.config.incluster_config import InClusterConfigLoader
from kubernetes.config.kube_config import KubeConfigLoader, _is_expired

_SET_BY_HOOKS = (
    *("host", "proxy", "tls_server_name"),
    *("ssl_ca_cert", "verify_ssl", "cert_file", "key_file"),
)


def take_authorization(headers: dict[str, str]) -> dict[str, str]:
    """Remove the Authorization header, however it is spelt, and return it."""
    names = [name for name in headers if name.lower() == "authorization"]
    return {name: headers.pop(name) for name in names}


def credential_headers(api: Any) -> dict[str, str]:
    """The headers that identify the client now. Its refresh hook may block."""
    headers = take_authorization(dict(api.default_headers))
    token = api.configuration.auth_settings().get("BearerToken")
    return headers | {token["key"]: token["value"]} if token and token["value"] else headers


def are_own(api: Any, credentials: dict[str, str]) -> bool:
    """Whether a call's Authorization header, or its lack of one, is the client's own."""
    # The stock code has just run the refresh hook, so mostly there is no need to run it again.
    configuration = api.configuration
    for name, key in configuration.api_key.items():
        prefix = configuration.api_key_prefix.get(name)
        if credentials == {"authorization": f"{prefix} {key}" if prefix else key}:
            return True
    return credentials == credential_headers(api)


def settled_token(configuration: Any) -> str | None:
    """The token of a stock loader, if its refresh hook would change nothing now."""
    loader = _loader_of(configuration.refresh_api_key_hook)
    if type(loader) is KubeConfigLoader:
        expiry = getattr(loader, "expiry", None)
        is_due = expiry is not None and _is_expired(expiry)  # type: ignore[no-untyped-call]
    elif type(loader) is InClusterConfigLoader:
        is_due = loader.token_expires_at <= datetime.datetime.now()
    else:
        return None
    loaded = vars(loader)
    token: str | None = loaded.get("token")
    if is_due or configuration.api_key_prefix or configuration.api_key.get("BearerToken") != token:
        return None
    for name in _SET_BY_HOOKS:
        if name in loaded and getattr(configuration, name) != loaded[name]:
            return None
    return token


def token_source(configuration: Any) -> Hashable:
    """Stays the same while a hook rotates the token. A token set by hand may be another user's."""
    hook = configuration.refresh_api_key_hook
    if hook is None:
        return tuple(configuration.api_key.values())
    source: Hashable = _loader_of(hook) or hook
    return source


def expire_service_account_token(configuration: Any) -> None:
    """Make the hook of `load_incluster_config` read its file now, and not in a minute."""
    loader = _loader_of(configuration.refresh_api_key_hook)
    if isinstance(loader, InClusterConfigLoader):
        loader.token_expires_at = datetime.datetime.min


def _loader_of(hook: Any) -> Any:
    # The hook of a stock loader replaces itself with a new closure each time that it runs.
    if getattr(hook, "__qualname__", "").endswith("Loader._set_config.<locals>._refresh_api_key"):
        return hook.__closure__[hook.__code__.co_freevars.index("self")].cell_contents
    return None
