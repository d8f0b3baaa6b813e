"""The one class that a program on `kubernetes.aio` has to change."""

from __future__ import annotations

from typing import Any

from kubernetes.aio import client

from kcache.adapters.aio.client import CachingClient
from kcache.adapters.kubernetes_aio.library import IS_CLASSIC, LIBRARY
from kcache.engine.options import Options


class ApiClient(CachingClient, client.ApiClient):
    """A `kubernetes.aio` ApiClient whose gets, lists and watches come from caches where they can.

    It takes the stock client's arguments, and then the keyword-only options of `kcache.ApiClient`,
    whose methods it has too.
    """

    def __init__(
        self,
        configuration: client.Configuration | None = None,
        header_name: str | None = None,
        header_value: str | None = None,
        cookie: str | None = None,
        pool_threads: int = 1,
        **options: Any,
    ) -> None:
        stock_arguments = (configuration, header_name, header_value, cookie)
        only_in_36 = (pool_threads,) if IS_CLASSIC else ()
        super().__init__(LIBRARY, Options(**options), *stock_arguments, *only_in_36)

    async def update_params_for_auth(
        self, headers: Any, queries: Any, auth_settings: Any, *call: Any, **options: Any
    ) -> None:
        # The backend also knows the Configuration that `kcache.load_configuration` returns.
        if auth_settings == ["BearerToken"] and not options.get("request_auth"):
            headers.update(await self._backend.credentials())
        else:
            await super().update_params_for_auth(headers, queries, auth_settings, *call, **options)

    async def _send(self, *arguments: Any, **options: Any) -> Any:
        request = LIBRARY.read_call(self, *arguments, **options)
        self._claim_credentials(request)
        return await LIBRARY.answer(request, self._handle, repairs_logs=True)

    def _decode(self, *arguments: Any, **options: Any) -> Any:
        if (result := LIBRARY.decode(self, *arguments, **options)) is not None:
            return result
        return getattr(super(), LIBRARY.decoding_method)(*arguments, **options)

    if IS_CLASSIC:
        request, deserialize = _send, _decode
    else:
        call_api, response_deserialize = _send, _decode
