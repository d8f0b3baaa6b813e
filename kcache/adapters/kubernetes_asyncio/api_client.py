"""The one class that a program has to change."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from kubernetes_asyncio import client
from kubernetes_asyncio.client import Configuration

from kcache.adapters.aio.client import CachingClient
from kcache.adapters.aio.direct_reads import DirectReads
from kcache.adapters.aio.responses import Done
from kcache.adapters.kubernetes_asyncio.library import LIBRARY
from kcache.adapters.kubernetes_asyncio.socks import use_socks_proxy
from kcache.engine.options import CacheEntry, Options
from kcache.transport.budgets import WriteBudget
from kcache.transport.messages import Request
from kcache.transport.quotas import Quota
from kcache.transport.throttle import Throttle

_ADAPTIVE = Throttle()
_DIRECT = DirectReads(LIBRARY)
# Never sent. It tells `request` to leave credentials to the transport, which takes them afresh
# for each attempt, and not at all for a hit.
_USE_OWN_CREDENTIALS = "x-kcache-own-credentials"
_AUTH_IS_ASYNC = inspect.iscoroutinefunction(client.ApiClient.update_params_for_auth)


class _AuthHeaders(list[str]):
    """`auth_settings` whose outcome is settled, so that the stock code need not work it out."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        super().__init__(["BearerToken"])
        self.headers = headers


class ApiClient(CachingClient, client.ApiClient):
    """A kubernetes-asyncio `ApiClient` whose gets, lists and watches come from caches if they can.

    The first five arguments are the stock client's. Times are seconds. Use it with `async with`,
    or call `await close()`. It belongs to the event loop that it was made in.

    Args:
        cache: `"auto"`, None, or a list of resources, `Cached` entries and perhaps `"auto"`.
        max_staleness: How old the data that a cache answers with may be.
        trust_misses: Answer 404 from the cache, without asking the server to confirm.
        sync_timeout: How long anything waits for a cache's first list. It is also the default of
            each method's `timeout`.
        retries: How often a request is sent again, where that is safe.
        request_timeout: `_request_timeout` for calls that give none. Watches and followed logs are
            exempt.
        throttle: How requests are held back under overload. None turns that off.
        write_budgets: Ceilings on the rate of writes: `WriteBudget` and `LoadQuota` entries.
        discovery_cache: A folder, or None for memory only. By default, the user's cache folder.
    """

    def __init__(
        self,
        configuration: Configuration | None = None,
        header_name: str | None = None,
        header_value: str | None = None,
        cookie: str | None = None,
        pool_threads: int = 1,
        *,
        cache: CacheEntry | Iterable[CacheEntry] | None = "auto",
        max_staleness: float = 90,
        trust_misses: bool = False,
        sync_timeout: float = 60,
        retries: int = 10,
        request_timeout: float | None = None,
        throttle: Throttle | None = _ADAPTIVE,
        write_budgets: Sequence[WriteBudget | Quota] = (),
        discovery_cache: str | os.PathLike[str] | EllipsisType | None = ...,
    ) -> None:
        options = Options(
            cache=cache,
            max_staleness=max_staleness,
            trust_misses=trust_misses,
            sync_timeout=sync_timeout,
            retries=retries,
            request_timeout=request_timeout,
            throttle=throttle,
            write_budgets=write_budgets,
            discovery_cache=discovery_cache,
        )
        stock_arguments = (configuration, header_name, header_value, cookie, pool_threads)
        super().__init__(LIBRARY, options, *stock_arguments)
        use_socks_proxy(self.rest_client)

    def call_api(self, *arguments: Any, **options: Any) -> Any:
        if (request := _DIRECT.request(self, arguments, options)) is not None:
            return self._read_directly(request, options)
        wants_token = "BearerToken" in (options.get("auth_settings") or ())
        if wants_token and not options.get("_request_auth"):
            if not self._request_is_overridden():
                options["auth_settings"] = _AuthHeaders({_USE_OWN_CREDENTIALS: ""})
            elif not options.get("async_req"):
                return self._call_with_real_headers(arguments, options)
        return super().call_api(*arguments, **options)

    def update_params_for_auth(
        self, headers: Any, queries: Any, auth_settings: Any, request_auth: Any = None
    ) -> Any:
        if type(auth_settings) is not _AuthHeaders:
            return super().update_params_for_auth(headers, queries, auth_settings, request_auth)
        headers.update(auth_settings.headers)
        return Done() if _AUTH_IS_ASYNC else None

    async def request(
        self,
        method: str,
        url: str,
        query_params: Any = None,
        headers: Any = None,
        post_params: Any = None,
        body: Any = None,
        _preload_content: bool = True,
        _request_timeout: Any = None,
    ) -> Any:
        call = (query_params, headers, post_params, body, _preload_content, _request_timeout)
        request = LIBRARY.read_call(self, method, url, *call)
        if request.headers.pop(_USE_OWN_CREDENTIALS, None) is None:
            self._claim_credentials(request)
        return await LIBRARY.answer(request, self._handle, repairs_logs=True)

    def deserialize(self, response: Any, response_type: Any) -> Any:
        model = LIBRARY.decode(self, response, response_type)
        return super().deserialize(response, response_type) if model is None else model

    async def _read_directly(self, request: Request, options: Mapping[str, Any]) -> Any:
        return _DIRECT.result(self, request, await self._handle(request), options)

    async def _call_with_real_headers(self, arguments: Any, options: dict[str, Any]) -> Any:
        options["auth_settings"] = _AuthHeaders(await self._backend.credentials())
        return await super().call_api(*arguments, **options)

    def _request_is_overridden(self) -> bool:
        """An override may need the real auth header."""
        return getattr(self.request, "__func__", None) is not ApiClient.request
