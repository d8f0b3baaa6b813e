"""The generation of kubernetes-asyncio and of `kubernetes.aio` 36, whose models are plain classes.

Every generated method ends in `call_api`, which builds the URL, calls `update_params_for_auth`,
then `request`, then `deserialize`. The choice between cache and server is made in `request`, the
last step before the wire, so that it sees whatever a subclass has changed on the way.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, cast

import aiohttp

from kcache.adapters import wire
from kcache.adapters.aio.library import Handle, Library, client_timeout, make_request
from kcache.adapters.aio.responses import aiohttp_response
from kcache.adapters.overrides import MethodSet
from kcache.errors import ApiError
from kcache.transport.messages import Request, Response

_METHODS = frozenset(["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"])


class ClassicLibrary(Library):
    """Translates at `ApiClient.request` and `ApiClient.deserialize`."""

    sending_method = "request"
    decoding_method = "deserialize"

    def __init__(self, client: Any) -> None:
        super().__init__(client)
        stock = client.rest.RESTResponse
        self.decoded_response = type("DecodedResponse", (_DecodedResponse, stock), {})
        """Makes a `RESTResponse` as `call_api` leaves it, from a URL and a whole Response."""
        self._read_response = type("ReadResponse", (_Answer, stock), {})
        self._decoders = MethodSet(*self.private_decoders)

    async def send(
        self, rest_client: Any, request: Request, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        # Never preloaded, because the stock client logs each preloaded body, Secrets included.
        response = await rest_client.request(
            request.method,
            request.url,
            query_params=request.query,
            headers=headers,
            body=request.body,
            post_params=request.native and request.native.post_params,
            _preload_content=False,
            _request_timeout=client_timeout(request),
        )
        return cast(aiohttp.ClientResponse, response)

    def read_call(
        self,
        client: Any,
        method: str,
        url: str,
        query_params: Any = None,
        headers: Any = None,
        post_params: Any = None,
        body: Any = None,
        _preload_content: bool = True,
        _request_timeout: Any = None,
    ) -> Request:
        if method not in _METHODS:
            problem = f"http method must be one of {', '.join(sorted(_METHODS))}"
            raise self.client.exceptions.ApiValueError(problem)
        return make_request(
            client.configuration.host,
            method,
            url,
            query=query_params,
            headers=headers,
            body=body,
            post_params=post_params,
            timeout=_request_timeout,
            buffered=_preload_content,
        )

    async def answer(self, request: Request, handle: Handle, *, repairs_logs: bool) -> Any:
        preload = request.buffered  # The engine may buffer more than was asked.
        try:
            response = await handle(request)
        except ApiError as error:
            twin = error.copy()
            twin.body = error.body.encode()  # `call_api` decodes it.
            raise twin.with_traceback(error.__traceback__) from error.__cause__
        if response is None:
            return None
        native = aiohttp_response(request.url, response)
        if not preload:
            return native
        body = await native.read() if response.body is None else response.body
        is_log = repairs_logs and response.ok and wire.is_log(request)
        preloaded = self._read_response(native, wire.log_text(body).encode() if is_log else body)
        preloaded.is_log = is_log
        if not response.ok:
            raise self.client.exceptions.ApiException(http_resp=preloaded)
        return preloaded

    def decode(self, client: Any, response: Any, response_type: Any) -> Any | None:
        # Programs also pass in manifests of their own, and count on the stock code's checks.
        if not isinstance(response, _Answer):
            return None
        if response.is_log:
            return response.data if response_type == "str" else None
        is_model = isinstance(response_type, str) and response_type[:1].isupper()
        if not is_model or not self._decoders.are_stock(client):
            return None
        return self.codec.decode(response_type, response.data)


class _Answer:
    """Marks a library's `RESTResponse` as one that came through the engine."""

    data: Any
    is_log = False


class _DecodedResponse(_Answer):
    """Makes its parts only when they are asked for, since a hit mostly needs none."""

    def __init__(self, url: str, response: Response) -> None:
        self.status = response.status
        self._url = url
        self._response = response

    @functools.cached_property
    def aiohttp_response(self) -> Any:
        return aiohttp_response(self._url, self._response)

    @functools.cached_property
    def reason(self) -> str:
        return str(self.aiohttp_response.reason)

    @functools.cached_property
    def data(self) -> str:
        return (self._response.body or b"").decode()
