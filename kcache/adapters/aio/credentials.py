"""Who a client is, read afresh from a stock Configuration that keeps changing."""

from __future__ import annotations

import datetime
import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any


class Credentials:
    """The credentials of any async library's Configuration."""

    def __init__(self, configuration: Any) -> None:
        self.configuration = configuration

    @property
    def identity(self) -> Hashable:
        """Changes with the user, but not when a hook rotates the token or a file is rewritten."""
        fields = vars(self.configuration)
        return self._token_identity(), fields.get("cert_file"), fields.get("key_file")

    @property
    def extra_headers(self) -> Sequence[tuple[str, str]]:
        """What every request gets, unless it has such a header. Pairs, since names may repeat."""
        return ()

    async def headers(self) -> dict[str, str]:
        """The headers that identify this client now. Raises ConfigurationError if it has none."""
        settings = await self._auth_settings()
        token = settings.get("BearerToken")
        return {token["key"]: token["value"]} if token and token["value"] else {}

    def are_in(self, headers: Mapping[str, str]) -> bool:
        """Whether a request has the Authorization that the stock code last worked out."""
        keys, prefixes = self.configuration.api_key, self.configuration.api_key_prefix
        token = keys.get("BearerToken", keys.get("authorization"))
        prefix = prefixes.get("BearerToken", prefixes.get("authorization"))
        expected = [f"{prefix} {token}" if prefix else token] if token else []
        return [value for name, value in headers.items() if is_authorization(name)] == expected

    async def expire(self) -> bool:
        """After a 401, fetch credentials ahead of their time. False if there is no way to."""
        # The hook of the stock `load_incluster_config` would read its file again only in a minute.
        hook = self.configuration.refresh_api_key_hook
        if inspect.isfunction(hook) and hook.__module__.endswith(".config.incluster_config"):
            loader = inspect.getclosurevars(hook).nonlocals.get("self")
            if loader is not None and hasattr(loader, "token_expires_at"):
                loader.token_expires_at = datetime.datetime.min
                return True
        return False

    def _token_identity(self) -> Hashable:
        configuration = self.configuration
        return configuration.refresh_api_key_hook or tuple(configuration.api_key.items())

    async def _auth_settings(self) -> Any:
        return await resolved(self.configuration.auth_settings())


@functools.singledispatch
def credentials_of(configuration: Any) -> Credentials:
    """kcache's own Configuration registers a subclass, which can also renew them on demand."""
    return Credentials(configuration)


def is_authorization(header: str) -> bool:
    return header.lower() == "authorization"


def take_authorization(headers: dict[str, str]) -> dict[str, str]:
    """Remove the Authorization header, however it is spelled, and return it."""
    return {name: headers.pop(name) for name in list(headers) if is_authorization(name)}


async def resolved(result: Any) -> Any:
    """For the methods that are plain functions in kubernetes-asyncio 32."""
    return await result if inspect.isawaitable(result) else result
