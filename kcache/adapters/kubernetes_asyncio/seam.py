"""The stock ApiClient with its requests rerouted. Knowledge of its internals belongs here.

Every generated method ends in `call_api`, which builds the URL, calls `update_params_for_auth`,
then `request`, then `deserialize`. The choice between cache and server is made in `request`, the
last step, so that it sees whatever a user's subclass has changed on the way.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import parse_qsl

from kubernetes_asyncio import client
from kubernetes_asyncio.client.exceptions import ApiException, ApiValueError
from kubernetes_asyncio.client.rest import RESTClientObject, RESTResponse

from kcache.client.dispatcher import Dispatcher, Shared
from kcache.client.reads import is_stream
from kcache.client.responses import CachedResponse, Done, MemoryResponse
from kcache.errors import ApiError
from kcache.objects.models import decode_model
from kcache.objects.paths import parse_path
from kcache.transport.connections import Connections
from kcache.transport.credentials import credential_headers
from kcache.transport.messages import Reply, Request
from kcache.util.asyncio_runtime import AsyncioRuntime

_METHODS = frozenset(["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"])
# Never sent. It tells `request` to leave credentials to the transport, which takes them afresh
# for each attempt, and not at all for a hit.
_USE_OWN_CREDENTIALS = "x-kcache-own-credentials"
_AUTH_IS_ASYNC = inspect.iscoroutinefunction(client.ApiClient.update_params_for_auth)


class _AuthHeaders(list[str]):
    """`auth_settings` whose outcome is settled, so that the stock code need not work it out."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        super().__init__(["BearerToken"])
        self.headers = headers


class Seam(client.ApiClient):
    _tasks: AsyncioRuntime
    _dispatcher: Dispatcher
    _request_timeout: Any
    _connections: Connections | None = None

    # The stock client keeps both as plain attributes, and users replace them.

    @property
    def rest_client(self) -> RESTClientObject:
        assert self._connections is not None
        return self._connections.requests

    @rest_client.setter
    def rest_client(self, pool: RESTClientObject) -> None:
        if self._connections is None:
            self._connections = Connections(self.configuration, pool)
        self._connections.requests = pool

    @property
    def configuration(self) -> client.Configuration:
        return self._configuration

    @configuration.setter
    def configuration(self, configuration: client.Configuration) -> None:
        self._configuration = configuration
        if self._connections is not None:
            self._connections.configuration = configuration

    def call_api(self, *arguments: Any, **options: Any) -> Any:
        if "BearerToken" in (options.get("auth_settings") or ()) and not options.get(
            "_request_auth"
        ):
            if not self._request_is_overridden():
                options["auth_settings"] = _AuthHeaders({_USE_OWN_CREDENTIALS: ""})
            elif not options.get("async_req"):
                return self._call_with_real_headers(arguments, options)
        return super().call_api(*arguments, **options)

    async def _call_with_real_headers(self, arguments: Any, options: dict[str, Any]) -> Any:
        options["auth_settings"] = _AuthHeaders(await credential_headers(self.configuration))
        return await super().call_api(*arguments, **options)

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
        self._tasks.check_usable()
        if method not in _METHODS:
            raise ApiValueError(f"http method must be one of {', '.join(sorted(_METHODS))}")
        headers = dict(headers or ())
        from_call_api = headers.pop(_USE_OWN_CREDENTIALS, None) is not None
        query = list(query_params.items() if isinstance(query_params, dict) else query_params or ())
        host = self.configuration.host or ""
        path, has_query, _ = url.removeprefix(host).partition("?")
        ours = url.startswith(f"{host}/")
        target = parse_path(path) if ours else None
        if has_query:
            url, query = url.partition("?")[0], [*_parse_query(url), *query]
        streaming = is_stream(query, target)
        request = Request(
            method=method,
            url=url,
            target=target,
            query=query,
            headers=headers,
            body=None if method in ("GET", "HEAD") else body,
            post_params=post_params,
            timeout=_request_timeout or (None if streaming else self._request_timeout),
            own_credentials=from_call_api or await self._take_own_credentials(headers),
            streaming=streaming,
            buffered=_preload_content,
        )
        try:
            if ours and target is None and not _preload_content:
                document = await self._dispatcher.discovery_document(request, path)
                if document is not None:
                    return MemoryResponse(url, 200, document)
            outcome = await self._dispatcher.dispatch(request)
        except ApiError as error:
            twin = error.copy()
            twin.body = error.body.encode()  # `call_api` decodes it.
            raise twin.with_traceback(error.__traceback__) from error.__cause__
        response: Any
        if isinstance(outcome, Reply):
            response, data = outcome.response, outcome.body
        elif isinstance(outcome, Shared):
            reply, data = outcome.reply, outcome.reply.body or b""
            response = MemoryResponse(url, reply.status, data, reply.response.headers)
        elif _preload_content and from_call_api and outcome.status == 200:
            return CachedResponse(url, outcome)
        else:
            data = outcome.json()
            response = MemoryResponse(url, outcome.status, data)
        if not _preload_content:
            return response
        preloaded = RESTResponse(response, cast(bytes, data))
        if not 200 <= preloaded.status <= 299:
            raise ApiException(http_resp=cast(Any, preloaded))
        return preloaded

    def deserialize(self, response: Any, response_type: Any) -> Any:
        model = None
        if isinstance(response, CachedResponse) and response.answer is not None:
            model = response.answer.model(response_type)
        if model is None and isinstance(response_type, str) and response_type[:1].isupper():
            model = decode_model(response_type, response.data)
        return super().deserialize(response, response_type) if model is None else model

    def _request_is_overridden(self) -> bool:
        """An override may need the real auth header, or the real body of a reply."""
        return getattr(self.request, "__func__", None) is not Seam.request

    async def _take_own_credentials(self, headers: dict[str, str]) -> bool:
        """Whether an override of `request` kept the client's identity; if so, drop its header."""
        if not self._request_is_overridden():
            return False
        own = await credential_headers(self.configuration)
        if headers.get("authorization") != own.get("authorization"):
            return False
        headers.pop("authorization", None)
        return True


def _parse_query(url: str) -> list[tuple[str, str]]:
    return parse_qsl(url.partition("?")[2], keep_blank_values=True)
