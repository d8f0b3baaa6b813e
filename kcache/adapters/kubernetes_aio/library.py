"""`kubernetes.aio`, as the shared async code sees it.

Release 36 is of the same generation as kubernetes-asyncio. Since 37 a generated method calls
`param_serialize`, which builds the URL and adds the token, then `call_api`, then `read` on the
result, then `response_deserialize`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote, urlencode

import aiohttp
from kubernetes.aio import client

from kcache.adapters import wire
from kcache.adapters.aio.classic import ClassicLibrary
from kcache.adapters.aio.library import Handle, Library, client_timeout, make_request
from kcache.adapters.aio.responses import aiohttp_response
from kcache.adapters.overrides import MethodSet
from kcache.transport.messages import Request, Response


class PydanticLibrary(Library):
    """Translates at `ApiClient.call_api` and `ApiClient.response_deserialize`."""

    sending_method = "call_api"
    decoding_method = "response_deserialize"

    def __init__(self, client: Any) -> None:
        super().__init__(client)
        self._decoders = MethodSet("deserialize", *self.private_decoders)

    def session(self, rest_client: Any) -> Any:
        if rest_client.pool_manager is None:
            rest_client.pool_manager = rest_client._create_pool_manager()
        return rest_client.pool_manager

    async def send(
        self, rest_client: Any, request: Request, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        # If the program configured retries, they are set up again over this attempt's session.
        rest_client.retry_client = None
        query = urlencode(request.query, quote_via=quote)
        response = await rest_client.request(
            request.method,
            f"{request.url}?{query}" if query else request.url,
            headers=headers,
            body=request.body,
            post_params=request.native and request.native.post_params,
            _request_timeout=client_timeout(request),
        )
        return cast(aiohttp.ClientResponse, response.response)

    def read_call(
        self,
        client: Any,
        method: str,
        url: str,
        header_params: Any = None,
        body: Any = None,
        post_params: Any = None,
        _request_timeout: Any = None,
        _preload_content: bool = True,
    ) -> Request:
        request = make_request(
            client.configuration.host,
            method.upper(),
            url,
            headers=header_params,
            body=body,
            post_params=post_params,
            timeout=_request_timeout,
            buffered=_preload_content,
        )
        # The stock method never reads a body, so DynamicClient does not say that it reads its own.
        # Its discovery requests are told by their Content-Type, which no generated GET has.
        is_discovery = request.target is None and "Content-Type" in request.headers
        may_be_endless = request.is_stream or request.is_relayed or wire.is_log(request)
        request.buffered &= not (is_discovery or may_be_endless)
        return request

    async def answer(self, request: Request, handle: Handle, *, repairs_logs: bool) -> Any:
        response = await handle(request)
        if response is None:
            return None
        is_log = repairs_logs and response.ok and wire.is_log(request)
        return _Answer(request.url, response, is_log)

    def decode(self, client: Any, response_data: Any, response_types_map: Any = None) -> Any | None:
        if not isinstance(response_data, _Answer) or not response_types_map:
            return None
        type_name = response_types_map.get(str(response_data.status))
        is_model = isinstance(type_name, str) and type_name[:1].isupper()
        if not is_model or not self._decoders.are_stock(client):
            return None
        if (model := response_data.model(self, type_name)) is None:
            return None
        return self.client.ApiResponse(
            status_code=response_data.status,
            data=model,
            headers=response_data.headers,
            raw_data=response_data.data,
        )


class _Answer(client.rest.RESTResponse):
    """A reply that came through the engine."""

    data: Any

    def __init__(self, url: str, response: Response, is_log: bool) -> None:
        super().__init__(aiohttp_response(url, response))
        self._response = response
        self._is_log = is_log

    async def read(self) -> bytes:
        if self.data is None:
            # With no copy made, if the engine has read the body already.
            body = self._response.body or await self.response.read()
            self.data = wire.log_text(body).encode() if self._is_log else body
        return cast(bytes, self.data)

    def model(self, library: Library, type_name: str) -> Any | None:
        if not self._response.ok or self.data is None:
            return None
        # If a subclass has edited the text, that is what counts.
        model = self._response.model(type_name) if self.data is self._response.body else None
        return library.codec.decode(type_name, self.data) if model is None else model


IS_CLASSIC = hasattr(client.ApiClient, "request")
LIBRARY = ClassicLibrary(client) if IS_CLASSIC else PydanticLibrary(client)
