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
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from types import SimpleNamespace
from typing import Any

from kubernetes import client
from kubernetes.client.rest import RESTResponse

from kcache.adapters.kubernetes.responses import Deferred
from kcache.adapters.kubernetes.seam import Seam
from kcache.adapters.models import codec_for
from kcache.errors import ApiError, extend_api_error

Method = Callable[..., Any]

extend_api_error(client.ApiException)
CODEC = codec_for(client)

_IS_37 = hasattr(client.ApiClient, "response_deserialize")
_IS_36 = not _IS_37 and hasattr(client.ApiClient, "_apply_auth_params")
_SEND, _DECODE = ("call_api", "response_deserialize") if _IS_37 else ("request", "deserialize")
# A program that replaces one of these has its own way to make models.
_DECODERS = [name for name in vars(client.ApiClient) if name.startswith("_ApiClient__deserialize")]
_DECODERS += ["deserialize"] if _IS_37 else []
# The code that sees a reply on its way to the decoder.
_BODY_READERS = [_SEND, _DECODE]
_OUR_MODULES = (client.ApiClient.__module__, __name__)

# The client whose whole call is running here. On 37, only if that call will read the body.
_calling: ContextVar[object] = ContextVar("kcache.calling", default=None)


def methods(stock: Callable[[str], Method], seam_for: Callable[[Any], Seam | None]) -> dict[str, Method]:
    """The replacements, by name.

    :param stock: finds the stock method of a name.
    :param seam_for: makes a seam for one call of a client. With None, the call stays stock.
    """

    def send(api: Any, *args: Any, **kwargs: Any) -> Any:
        seam = None if type(api) is _Rerouted else seam_for(api)
        if seam is None:
            return stock(_SEND)(api, *args, **kwargs)
        if _calling.get() is api:
            seam.preloads = _IS_37  # Older versions tell the pool themselves.
            seam.defers = _are_unchanged(api, _BODY_READERS)
        try:
            return stock(_SEND)(_Rerouted(api, seam), *args, **kwargs)
        except ApiError as error:
            if not _IS_36:
                raise
            twin = error.copy()
            twin.body = error.body.encode()  # The stock `call_api` decodes it.
            raise twin.with_traceback(error.__traceback__) from error.__cause__

    return {_SEND: send} | (_methods_of_37(stock) if _IS_37 else _methods_before_37(stock))


def _methods_before_37(stock: Callable[[str], Method]) -> dict[str, Method]:
    def call_api(api: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("async_req", None):
            return _on_pool(api, functools.partial(call_api, api, *args, **kwargs))
        # `stream()` leaves the method that it found on the instance, perhaps before the patch.
        if getattr(vars(api).get("request"), "__self__", None) is api and _are_unchanged(api, ["request"]):
            vars(api).pop("request", None)
        token = _calling.set(api)
        try:
            return stock("call_api")(api, *args, **kwargs)
        finally:
            _calling.reset(token)
            _reveal(vars(api).get("last_response"))

    def deserialize(api: Any, response: Any, response_type: Any) -> Any:
        # Programs also call this with made-up responses, to have their input validated.
        if isinstance(response, RESTResponse):
            answer = _reveal(response)
            if isinstance(response_type, str) and _are_unchanged(api, _DECODERS):
                model = None if answer is None else answer.model(response_type)
                if model is None and response_type[:1].isupper():
                    model = CODEC.decode(response_type, response.data)
                if model is not None:
                    return model
        return stock("deserialize")(api, response, response_type)

    return {"call_api": call_api, "deserialize": deserialize}


def _methods_of_37(stock: Callable[[str], Method]) -> dict[str, Method]:
    def whole_call(
        api: Any, request: Any, types: Any, async_req: Any, preloads: bool, *rest: Any
    ) -> Any:
        if async_req:
            return _on_pool(
                api, functools.partial(whole_call, api, request, types, False, preloads, *rest)
            )
        token = _calling.set(api if preloads else None)
        try:
            return stock("_call_with_legacy_options")(api, request, types, False, preloads, *rest)
        finally:
            _calling.reset(token)

    def response_deserialize(api: Any, response_data: Any, response_types_map: Any = None) -> Any:
        status, raw = response_data.status, getattr(response_data, "response", None)
        type_name = (response_types_map or {}).get(str(status))
        is_lazy = 200 <= status <= 299 and type_name and _are_unchanged(api, _DECODERS)
        if type(raw) is Deferred:
            if is_lazy and (model := raw.answer.model(type_name)) is not None:
                return SimpleNamespace(data=model, status_code=status)  # All that its caller reads.
            response_data.data = raw.answer.body
        body = response_data.data
        if is_lazy and body and (model := CODEC.decode(type_name, body)) is not None:
            headers = response_data.headers
            return client.ApiResponse(
                status_code=status, data=model, headers=headers, raw_data=body
            )
        return stock("response_deserialize")(api, response_data, response_types_map)

    return {"_call_with_legacy_options": whole_call, "response_deserialize": response_deserialize}


class _Rerouted:
    """A client as the stock method that sends gets it: with a seam in place of its pool."""

    def __init__(self, api: Any, seam: Seam) -> None:
        self._api = api
        rest_client = api.rest_client
        self.rest_client = object.__new__(type(rest_client))
        self.rest_client.__dict__ = rest_client.__dict__ | {"pool_manager": seam}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)


class _Revealed(RESTResponse):  # type: ignore[misc]
    """The response of a `Deferred` once the stock code is past it. It builds its body if asked."""

    @functools.cached_property
    def data(self) -> str:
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


def _are_unchanged(api: Any, names: list[str]) -> bool:
    """Whether the program has left these methods alone, in its subclass and on the instance."""
    return all(getattr(getattr(api, name), "__module__", None) in _OUR_MODULES for name in names)
