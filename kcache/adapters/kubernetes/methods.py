"""The methods that kcache puts in place of the stock `ApiClient`'s, by subclass or by patch.

A generated call passes three of them: one that spans the whole call, one that sends, and one that
decodes. The choice between cache and server is made beneath the second, so that it sees whatever a
user's subclass has changed on the way. `stream()` swaps that one on the instance, so websockets
never get here.

| kubernetes | Whole call                  | Send       | Decode                 |
|------------|-----------------------------|------------|------------------------|
| 29 to 36   | `call_api`                  | `request`  | `deserialize`          |
| 37         | `_call_with_legacy_options` | `call_api` | `response_deserialize` |
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any

from kubernetes import client
from kubernetes.client.rest import RESTClientObject, RESTResponse
from urllib3 import PoolManager

from kcache.adapters.kubernetes.credentials import settled_token
from kcache.adapters.kubernetes.interceptor import Interceptor
from kcache.adapters.kubernetes.responses import Deferred, Log
from kcache.adapters.models import codec_for
from kcache.adapters.overrides import MethodSet, is_stock
from kcache.errors import ApiError, extend_api_error

Method = Callable[..., Any]

extend_api_error(client.ApiException)
CODEC = codec_for(client)

_IS_37 = hasattr(client.ApiClient, "response_deserialize")
_IS_36 = not _IS_37 and hasattr(client.ApiClient, "_apply_auth_params")
_WHOLE_CALL, _SEND, _DECODE = (
    ("_call_with_legacy_options", "call_api", "response_deserialize")
    if _IS_37
    else ("call_api", "request", "deserialize")
)

# A program that replaces one of these has its own way to make models.
_DECODERS = MethodSet(
    *[name for name in vars(client.ApiClient) if name.startswith("_ApiClient__deserialize")],
    *(["deserialize"] if _IS_37 else []),
)
# The code that sees a reply on its way to the decoder, in the client and in its `rest_client`.
_BODY_READERS = MethodSet(_SEND, _DECODE, _WHOLE_CALL if _IS_37 else "_ApiClient__call_api")
_REST_BODY_READERS = MethodSet("request", *([] if _IS_37 else ["GET"]))


@dataclass(slots=True)
class _Call:
    """A whole call that is running. On 37, only one that will read the body."""

    api: Any
    response: Any = None


_calling: ContextVar[_Call | None] = ContextVar("kcache.calling", default=None)


def changes(intercept: Callable[[Any], Interceptor | None]) -> dict[str, Method]:
    """The replacements, by name. Each takes the stock function, and then its arguments.

    `intercept` makes the interceptor of one call of a client. With None, the call stays stock.
    """
    send = functools.partial(_send, intercept)
    if _IS_37:
        return {
            "update_params_for_auth": _authorize_37,
            _WHOLE_CALL: _whole_call_37,
            _SEND: send,
            _DECODE: _decode_37,
        }
    return {_WHOLE_CALL: _whole_call, _SEND: send, _DECODE: _decode}


def _send(
    intercept: Callable[[Any], Interceptor | None],
    stock: Method,
    api: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A `__del__` may still make calls when the exit has stopped the engine's threads.
    interceptor = intercept(api) if _can_intercept(api) and not sys.is_finalizing() else None
    if interceptor is None:
        return stock(api, *args, **kwargs)
    if (call := _calling.get()) is not None and call.api is api:
        interceptor.preloads = _IS_37  # Older versions tell the pool themselves.
        interceptor.defers = is_stock(stock) and _only_stock_code_reads(api)
    try:
        response = stock(_Rerouted(api, interceptor), *args, **kwargs)
    except ApiError as error:
        if not _IS_36:
            raise
        twin = error.copy()
        twin.body = error.body.encode()  # The stock `call_api` decodes it.
        raise twin.with_traceback(error.__traceback__) from error.__cause__
    if call is not None and interceptor.defers:
        call.response = response
    return response


def _whole_call(stock: Method, api: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("async_req", None):
        return _on_pool(api, functools.partial(_whole_call, stock, api, *args, **kwargs))
    _undo_stream(api)
    token = _calling.set(call := _Call(api))
    try:
        return stock(api, *args, **kwargs)
    finally:
        _calling.reset(token)
        _reveal(call.response)  # It stays with the client, as `last_response`.


def _decode(stock: Method, api: Any, /, response: Any, response_type: Any) -> Any:
    # Programs also call this with made-up responses, to have their input validated.
    if issubclass(type(response), RESTResponse):
        answer = _reveal(response)
        if isinstance(response_type, str) and is_stock(stock) and _DECODERS.are_stock(api):
            if type(response.urllib3_response) is Log:  # Not to be parsed, even if it is JSON.
                return response.urllib3_response.data.decode()
            model = None if answer is None else answer.model(response_type)
            if model is None and response_type[:1].isupper():
                model = CODEC.decode(response_type, response.data)
            if model is not None:
                return model
    return stock(api, response, response_type)


def _authorize_37(
    stock: Method,
    api: Any,
    /,
    headers: Any,
    queries: Any,
    auth_settings: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A refresh hook of 37 reads the whole environment, which would treble the cost of a hit."""
    is_plain = auth_settings == ["BearerToken"] and kwargs == {"request_auth": None}
    is_plain = is_plain and type(api.configuration) is client.Configuration and is_stock(stock)
    if is_plain and (token := settled_token(api.configuration)):
        headers["authorization"] = token
    else:
        stock(api, headers, queries, auth_settings, *args, **kwargs)


def _whole_call_37(
    stock: Method, api: Any, request: Any, types: Any, async_req: Any, preloads: bool, *rest: Any
) -> Any:
    if async_req:
        call: tuple[Any, ...] = (stock, api, request, types, False, preloads, *rest)
        return _on_pool(api, functools.partial(_whole_call_37, *call))
    _undo_stream(api)
    token = _calling.set(_Call(api) if preloads else None)
    try:
        return stock(api, request, types, False, preloads, *rest)
    finally:
        _calling.reset(token)


def _decode_37(
    stock: Method, api: Any, /, response_data: Any, response_types_map: Any = None
) -> Any:
    status, raw = response_data.status, getattr(response_data, "response", None)
    type_name: Any = (response_types_map or {}).get(str(status))
    is_lazy = type_name and 200 <= status <= 299 and is_stock(stock) and _DECODERS.are_stock(api)
    if type(raw) is Deferred:
        if is_lazy and (model := raw.answer.model(type_name)) is not None:
            return SimpleNamespace(data=model, status_code=status)  # All that its caller reads.
        response_data.data = raw.answer.body
    body = response_data.data
    if is_lazy and body and (model := CODEC.decode(type_name, body)) is not None:
        headers = response_data.headers
        return client.ApiResponse(status_code=status, data=model, headers=headers, raw_data=body)
    return stock(api, response_data, response_types_map)


class _Rerouted:
    """A client as the stock method that sends gets it: with an interceptor in place of its pool."""

    def __init__(self, api: Any, interceptor: Interceptor) -> None:
        self._api = api
        rest_client = api.rest_client
        self.rest_client = object.__new__(type(rest_client))
        self.rest_client.__dict__ = rest_client.__dict__ | {"pool_manager": interceptor}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)


class _Revealed(RESTResponse):
    """The response of a `Deferred` once the stock code is past it. It builds its body if asked."""

    urllib3_response: Any

    @functools.cached_property
    def data(self) -> str:  # type: ignore[override]
        return str(self.urllib3_response.answer.body, "utf-8")


def _reveal(response: Any) -> Any:
    """Give the response of a `Deferred` its real body, and return the cache's answer."""
    raw = getattr(response, "urllib3_response", None)
    if type(raw) is not Deferred:
        return None
    if type(response) is RESTResponse:
        vars(response).pop("data", None)
        response.__class__ = _Revealed
    return raw.answer


def _on_pool(api: Any, call: Callable[[], Any]) -> Any:
    """`async_req`, with the caller's context, which says whether `kcache.live()` is in force."""
    return api.pool.apply_async(copy_context().run, (call,))


def _can_intercept(api: Any) -> bool:
    """Not a call that is intercepted already, nor one whose pool a test has replaced by a mock."""
    rest_client = api.rest_client
    return issubclass(type(rest_client), RESTClientObject) and issubclass(
        type(rest_client.pool_manager), PoolManager
    )


def _only_stock_code_reads(api: Any) -> bool:
    return _BODY_READERS.are_stock(api) and _REST_BODY_READERS.are_stock(api.rest_client)


def _undo_stream(api: Any) -> None:
    """`stream()` leaves the method that it found on the instance, perhaps from before the patch."""
    left = vars(api).get(_SEND)
    if type(left) is MethodType and left.__self__ is api and is_stock(left.__func__):
        vars(api).pop(_SEND, None)
