"""The one decoder: makes models of the replies that passed the seam, faster than the stock code.

It stands behind the public method that each client decodes with: `response_deserialize` from
`kubernetes` 37 on, and `deserialize` before that and in kubernetes-asyncio.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from kcache.clients import repairs
from kcache.clients.models import codec_for
from kcache.clients.models.complete import CompleteModels
from kcache.clients.seam import Seen
from kcache.host.hooks import are_known

# The attribute under which each generation of `RESTResponse` keeps its HTTP library's response.
_NATIVE = ("response", "aiohttp_response", "urllib3_response")


class Decoder:
    """Decodes for one library's `client` package."""

    def __init__(self, client: ModuleType, *, lazy: bool) -> None:
        """Only kcache's own classes are `lazy`, since a program can tell lazy models from stock."""
        self._client = client
        self._lazy = lazy
        self._codec = codec_for(client)
        self._complete = CompleteModels(self._codec)
        self.method = method_of(client.ApiClient)
        # A program that replaces any other step of decoding has its own way to make models.
        self._steps = [n for n in vars(client.ApiClient) if "deserialize" in n and n != self.method]

    def decode(
        self, stock: Callable[..., Any], api: Any, /, *arguments: Any, **options: Any
    ) -> Any:
        """Stands in for `method`. It takes the stock function, and then that one's arguments."""
        decode = self._deserialize if self.method == "deserialize" else self._response_deserialize
        result = decode(stock, api, *arguments, **options)
        return stock(api, *arguments, **options) if result is None else result

    def _deserialize(self, stock: Any, api: Any, /, response: Any, response_type: Any) -> Any:
        if (seen := seen_on(response)) is None:
            return None
        if seen.is_log and self._lazy and response_type == "str":  # Not to be parsed, even if JSON.
            text = response.data
            return text if isinstance(text, str) else repairs.log_text(text)
        return self._model(stock, api, response_type, response.data)

    def _response_deserialize(
        self, stock: Any, api: Any, /, response_data: Any, response_types_map: Any = None
    ) -> Any:
        seen, status, body = seen_on(response_data), response_data.status, response_data.data
        if seen is None or body is None or not 200 <= status <= 299:
            return None
        if seen.is_log and self._lazy:
            response_data.data = repairs.log_text(body).encode()
        model = self._model(stock, api, (response_types_map or {}).get(str(status)), body)
        if model is None:
            return None
        headers = response_data.headers
        return self._client.ApiResponse(
            status_code=status, data=model, headers=headers, raw_data=body
        )

    def _model(self, stock: Any, api: Any, type_name: object, text: str | bytes) -> Any:
        if not (isinstance(type_name, str) and type_name[:1].isupper()):
            return None
        # Looked up for each reply, since a class can be patched at any time.
        steps = [getattr(api, name) for name in self._steps]
        if not are_known(steps if self._lazy else [stock, *steps], self._client.__name__):
            return None
        if self._lazy:
            return self._codec.decode(type_name, text)
        return self._complete.decode(type_name, text, self._model_options(stock, api))

    def _model_options(self, stock: Any, api: Any) -> dict[str, Any]:
        """What the stock code gives each model beside its fields, which varies by release."""
        if self.method != "deserialize":
            return {}
        sample = stock(api, SimpleNamespace(data="{}"), "V1ListMeta")
        return {"local_vars_configuration": sample.local_vars_configuration}


def method_of(api_client: type) -> str:
    return "response_deserialize" if hasattr(api_client, "response_deserialize") else "deserialize"


def seen_on(response: object) -> Seen | None:
    """None for a response that the program has made up, to have input of its own checked."""
    marks = (getattr(getattr(response, name, None), "kcache_seen", None) for name in _NATIVE)
    return next((mark for mark in marks if type(mark) is Seen), None)
