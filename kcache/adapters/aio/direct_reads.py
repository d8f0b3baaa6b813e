"""A short cut for the gets and lists of a classic library's generated methods.

The stock `call_api` costs as much as all the rest of a hit, and it wants the reply as text, which
a cache would have to put together only for it to be parsed again. So a plain read skips it, unless
the program has replaced one of its steps.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from kcache.adapters.aio.classic import ClassicLibrary
from kcache.adapters.aio.library import ProgramCall, read_timeouts
from kcache.adapters.overrides import MethodSet
from kcache.objects.paths import Target, parse_path
from kcache.transport.messages import Request, Response

_SKIPPED_STEPS = (
    "_ApiClient__call_api",
    "sanitize_for_serialization",
    "parameters_to_tuples",
    "update_params_for_auth",
    "request",
    "deserialize",
)
_PLAIN_VALUES = frozenset([str, int, bool])
_NO_FORM = ProgramCall(post_params=None)


class DirectReads:
    """Turns the arguments of `call_api` into a Request, and a Response into what it returns."""

    def __init__(self, library: ClassicLibrary) -> None:
        self._library = library
        self._steps = MethodSet(*_SKIPPED_STEPS, *library.private_decoders)

    def request(
        self, client: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Request | None:
        """The request, still without credentials. None for a call that the stock code must make."""
        if len(arguments) != 5 or arguments[1] != "GET" or not _are_plain(options):
            return None
        template, _, path_params, query, headers = arguments
        if (type(path_params), type(query), type(headers)) != (dict, list, dict):
            return None
        if client.cookie or not self._steps.are_stock(client):
            return None
        headers = {**headers, **client.default_headers}
        values = (*path_params.values(), *headers.values(), *dict(query).values())
        if not _PLAIN_VALUES.issuperset(map(type, values)):
            return None
        configuration = client.configuration
        safe = configuration.safe_chars_for_path_param
        path, target = _locate(template, safe, **path_params)
        if target is None or target.subresource not in (None, "status"):
            return None
        return Request(
            method="GET",
            url=configuration.host + path,
            target=target,
            query=query,
            headers=headers,
            timeouts=read_timeouts(options.get("_request_timeout")),
            native=_NO_FORM,
        )

    def result(
        self, client: Any, request: Request, response: Response, options: Mapping[str, Any]
    ) -> Any:
        reply = self._library.decoded_response(request.url, response)
        if not response.ok:
            raise self._library.client.ApiException(http_resp=reply)
        client.last_response = reply
        if (type_name := options["response_types_map"].get(response.status)) is None:
            return None
        model = response.model(type_name)
        return client.deserialize(reply, type_name) if model is None else model


def _are_plain(options: Mapping[str, Any]) -> bool:
    """Whether they are those of a generated method whose caller wants only the model."""
    get = options.get
    return bool(
        get("_return_http_data_only")
        and get("_preload_content")
        and get("response_types_map")
        and get("auth_settings") == ["BearerToken"]
        and not (get("async_req") or get("_request_auth") or get("_host"))
        and not get("collection_formats")
    )


@functools.lru_cache(maxsize=4096, typed=True)
def _locate(template: str, safe: str, /, **path_params: Any) -> tuple[str, Target | None]:
    """Fill in a path as the stock client does."""
    path = template
    for name, value in path_params.items():
        path = path.replace(f"{{{name}}}", quote(str(value), safe=safe))
    return path, None if "?" in path or "#" in path else parse_path(path)
