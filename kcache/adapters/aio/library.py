"""What the shared code needs to know about one async client library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias
from urllib.parse import parse_qsl

import aiohttp

from kcache.adapters import wire
from kcache.adapters.models import codec_for
from kcache.errors import extend_api_error
from kcache.objects.paths import parse_path
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts

Handle: TypeAlias = Callable[[Request], Awaitable[Response | None]]

_NO_TIMEOUTS = Timeouts()


@dataclass(frozen=True, slots=True)
class ProgramCall:
    """`Request.native` of a call that the program made."""

    post_params: Any


class Library(ABC):
    """One library's generated `client` package. Its subclasses know its private parts."""

    sending_method: ClassVar[str]
    """The ApiClient's last step before the wire."""
    decoding_method: ClassVar[str]
    """The ApiClient's method that takes the result of that step, and gives a model."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.codec = codec_for(client)
        self.private_decoders = [
            name for name in vars(client.ApiClient) if name.startswith("_ApiClient__deserialize")
        ]
        """The steps of decoding that some programs replace, to get dicts or to skip checks."""
        extend_api_error(client.exceptions.ApiException)

    @abstractmethod
    def read_call(self, client: Any, *arguments: Any, **options: Any) -> Request:
        """Takes the arguments of the stock client's method named `sending_method`."""

    @abstractmethod
    async def answer(self, request: Request, handle: Handle, *, repairs_logs: bool) -> Any:
        """What that method returns, given the engine's response; None if `handle` gives that.

        With `repairs_logs`, a log is returned as it was written. An unchanged program must not get
        that, since it may undo the stock client's parsing.
        """

    @abstractmethod
    def decode(self, client: Any, *arguments: Any, **options: Any) -> Any | None:
        """Stands in for the method named `decoding_method`; None leaves it to the stock code."""

    @abstractmethod
    async def send(
        self, rest_client: Any, request: Request, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """Have the library's REST client make one attempt, and leave the body unread."""

    def session(self, rest_client: Any) -> Any:
        """The REST client's aiohttp session, or whatever the program has put in its place."""
        return rest_client.pool_manager


def make_request(
    host: str | None,
    method: str,
    url: str,
    *,
    query: Any = None,
    headers: Any,
    body: Any,
    post_params: Any,
    timeout: Any,
    buffered: bool,
) -> Request:
    """Turn the arguments of a stock client's last step into a Request."""
    url, _, in_url = url.partition("?")
    query = list(query.items() if isinstance(query, dict) else query or ())
    request = Request(
        method=method,
        url=url,
        target=parse_path(url.removeprefix(host)) if host and url.startswith(f"{host}/") else None,
        query=[*parse_qsl(in_url, keep_blank_values=True), *query] if in_url else query,
        headers=dict(headers or ()),
        body=None if method in ("GET", "HEAD") else body,
        timeouts=read_timeouts(timeout),
        native=ProgramCall(post_params),
        buffered=buffered,
    )
    wire.repair(request)
    return request


def client_timeout(request: Request) -> aiohttp.ClientTimeout | None:
    """A request's limits as aiohttp takes them. With None, the library's default holds."""
    total, connect, read = request.timeouts
    if request.native is not None and not (total or connect or read):
        return None
    return aiohttp.ClientTimeout(total=total, connect=connect, sock_connect=connect, sock_read=read)


def read_timeouts(timeout: Any) -> Timeouts:
    """Read `_request_timeout`, which in these libraries may also be aiohttp's own class."""
    if timeout is None:
        return _NO_TIMEOUTS
    if not isinstance(timeout, aiohttp.ClientTimeout):
        return Timeouts.parse(timeout)
    parts = Timeouts.parse((timeout.connect or timeout.sock_connect, timeout.sock_read))
    return parts._replace(total=Timeouts.parse(timeout.total).total)
