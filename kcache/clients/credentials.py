"""A client's token and other settings, read afresh since they keep changing."""

from __future__ import annotations

import base64
import functools
import inspect
import json
import weakref
from collections.abc import Sequence
from typing import Any

from kcache.errors import UsageError


class Credentials:
    """The credentials of any library's Configuration."""

    is_refreshed_by_stock_code = True
    """Whether the library's own call has just brought the token up to date."""

    def __init__(self, configuration: Any) -> None:
        self.configuration = configuration

    @property
    def may_rotate(self) -> bool:
        return self.is_renewed_on_demand

    @property
    def is_renewed_on_demand(self) -> bool:
        """Whether a hook or plugin makes the tokens. One that is put in place may be anyone's."""
        return self.configuration.refresh_api_key_hook is not None

    @property
    def extra_headers(self) -> Sequence[tuple[str, str]]:
        """What every request gets, unless it has such a header. Pairs, since names may repeat."""
        return ()

    @property
    def latest(self) -> str | None:
        """The Authorization header as it stands, with no hook run."""
        keys, prefixes = self.configuration.api_key, self.configuration.api_key_prefix
        token = keys.get("BearerToken", keys.get("authorization"))
        prefix = prefixes.get("BearerToken", prefixes.get("authorization"))
        return (f"{prefix} {token}" if prefix else token) if token else None

    def refresh_blocking(self) -> str | None:
        """The Authorization header that the synchronous client would send now."""
        return token_in(self.configuration.auth_settings())

    async def refresh(self, *, rejected: bool = False) -> str | None:
        """The same for an async client. `rejected` says that the server has refused the latest."""
        return token_in(await resolved(self.configuration.auth_settings()))

    def is_same_user(self, rejected: str | None, renewed: str | None) -> bool:
        """Whether a call may be sent again with another token, as far as that can be told.

        The server has refused the first token, and so can no longer say whose it is.
        """
        subjects = _subject_of(rejected), _subject_of(renewed)
        return self.is_renewed_on_demand if None in subjects else subjects[0] == subjects[1]


@functools.singledispatch
def credentials_of(configuration: Any) -> Credentials:
    """kcache's own Configuration registers a subclass, which can also renew them on demand."""
    return Credentials(configuration)


def token_in(auth_settings: Any) -> str | None:
    return (auth_settings.get("BearerToken") or {}).get("value") or None


class WeakClient:
    """The settings of an ApiClient, which the program may replace at any time.

    It does not keep the client alive, so that an engine can learn that nobody holds it any more.
    """

    def __init__(self, client: Any) -> None:
        self.get = weakref.ref(client)
        self._last = {name: getattr(client, name) for name in ("configuration", "rest_client")}

    @property
    def configuration(self) -> Any:
        return self._current("configuration")

    @property
    def rest_client(self) -> Any:
        return self._current("rest_client")

    @property
    def host(self) -> str:
        return str(self.configuration.host).rstrip("/")

    @property
    def credentials(self) -> Credentials:
        return credentials_of(self.configuration)

    @property
    def headers(self) -> dict[str, str]:
        """What the client adds to each call."""
        if (client := self.get()) is None:
            raise UsageError("this kcache.ApiClient is closed")
        return {**client.default_headers, **({"Cookie": client.cookie} if client.cookie else {})}

    def _current(self, name: str) -> Any:
        self._last[name] = getattr(self.get(), name, self._last[name])
        return self._last[name]


async def resolved(result: Any) -> Any:
    """For the methods that are plain functions in kubernetes-asyncio 32."""
    return await result if inspect.isawaitable(result) else result


def _subject_of(authorization: str | None) -> tuple[object, object] | None:
    """The issuer and subject of a JSON web token; None for any other."""
    try:
        claims = json.loads(base64.urlsafe_b64decode((authorization or "").split(".")[1] + "=="))
        return claims.get("iss"), claims["sub"]
    except (LookupError, ValueError, AttributeError):
        return None
