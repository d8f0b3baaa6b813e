"""The seam: the place where a client library hands a request to its HTTP library."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, ClassVar, NamedTuple, cast
from urllib.parse import parse_qsl

import wrapt

from kcache.clients import repairs
from kcache.engine.options import bypassing
from kcache.engine.other_writers import OtherWriters
from kcache.errors import ApiError, RequestTimeoutError
from kcache.host.host import Caller
from kcache.objects.paths import parse_path
from kcache.processes.tree import TreeProxy
from kcache.transport.backend import Failure, Sender
from kcache.transport.identity import Endpoint, Identity
from kcache.transport.messages import Request, Response
from kcache.transport.timeouts import Timeouts

if sys.platform != "win32":
    import resource

NO_CACHE = ("Cache-Control", "no-cache")
"""HTTP's own way to ask for a live read. It carries `kcache.live()` to another thread."""
OWNER = "_kcache_owner"
"""The attribute of a REST client that names the kcache client which it belongs to."""

_SHIM = "_kcache_shim"
# A server's URL may have a path of its own, as behind Rancher, so it ends where the API's begins.
_SERVER = re.compile(r"[^/]*//[^/]*(.*?(?=/api/v1(/|$)|/apis(/|$)))?")


class Seen(NamedTuple):
    """The attribute `kcache_seen` of each response that has passed the seam."""

    is_log: bool
    client: object
    """Only kept alive, so that a watch which its cache serves can go on."""


class Exchange(ABC):
    """One call of the program's, as an engine needs it: a request, and the means to send it.

    Its methods run on the caller's thread, and use the caller's connections and credentials.
    """

    encodings: ClassVar[str] = "identity"
    """The `Accept-Encoding` that the HTTP library sends by default."""

    def __init__(
        self,
        method: str,
        url: str,
        *,
        query: Iterable[tuple[str, Any]] = (),
        headers: Mapping[str, Any] | None,
        body: Any,
        timeouts: Timeouts,
        is_understood: bool,
        host: str | None,
    ) -> None:
        """A call that `is_understood` has no argument but these that may change its meaning."""
        path, _, in_url = url.partition("?")
        self.host = host if host and path.startswith(f"{host}/") else _server_of(path)
        self.headers = dict(headers or {})
        """All that the program sends, with its credentials."""
        self.request = request = Request(
            method=method.upper(),
            url=path,
            target=parse_path(path[len(self.host) :]),
            query=[*parse_qsl(in_url, keep_blank_values=True), *query],
            headers={k: v for k, v in self.headers.items() if k.lower() != "authorization"},
            timeouts=timeouts,
            buffered=False,
            wants_socket=True,
        )
        request.accepts_gzip = "gzip" in str(request.header("Accept-Encoding") or self.encodings)
        self.body = body if body is None else repairs.read_body(request, body)
        """As it is sent."""
        if content_type := request.headers.get("Content-Type"):
            self.headers["Content-Type"] = content_type
        self.reply: Response | None = None
        """What came of the latest attempt."""
        self.leaves_retries_to_engine = False
        """Whether the engine retries failed connections, in place of the HTTP library."""
        self.proxy: TreeProxy | None = None
        """The proxy of `kcache run`, if the call goes there and past the engine."""
        if request.headers.get(NO_CACHE[0]) == NO_CACHE[1]:
            del request.headers[NO_CACHE[0]]
            request.uncached = "bypassed"
        elif bypassing.get():
            request.uncached = "bypassed"
        elif request.query and request.is_watch and not _has_spare_descriptors():
            request.uncached = "descriptors"
        if not is_understood and request.is_read:
            request.target, request.uncached = None, "hooks"

    @property
    @abstractmethod
    def endpoint(self) -> Endpoint: ...

    @property
    def identity(self) -> Identity:
        return Identity.of(self.endpoint, self.headers.items())

    @abstractmethod
    def attempt(self, request: Request) -> Any:
        """Send once, and give the Response, or an awaitable of it.

        With `leaves_retries_to_engine`, a network error is returned in place of being raised.
        """

    @abstractmethod
    def classify(self, error: Exception) -> Failure | None:
        """As `Sender.classify`. The engine calls it, on its own thread."""

    @abstractmethod
    def timeout_error(self, error: RequestTimeoutError) -> Exception:
        """What the HTTP library raises when that timeout runs out."""

    def set_authorization(self, value: str | None) -> None:
        self.headers = {k: v for k, v in self.headers.items() if k.lower() != "authorization"}
        if value:
            self.headers["authorization"] = value

    def bypassing_engine(self) -> contextlib.AbstractContextManager[object]:
        """Around a call that is sent without the engine. It hears of a write as of a sibling's."""
        request = self.request
        if request.target is None or not request.may_store or self.proxy is not None:
            return contextlib.nullcontext()
        return OtherWriters().announcing(request, self.endpoint)

    def rerouted(self, url: str) -> str | None:
        """The call's URL on the proxy, if it goes there. This sets its headers too."""
        if self.proxy is None:
            return None
        if self.request.uncached == "bypassed":
            self.headers |= dict([NO_CACHE])
        if self.host != self.proxy.url:
            self.set_authorization(f"Bearer {self.proxy.token}")
        return self.proxy.url + url.removeprefix(self.host)

    def note_hooks(self, *, may_retry: bool = False) -> None:
        """A mock or recorder must get the calls that it would without kcache, and no others."""
        self.request.uncached = "hooks"
        if not may_retry:
            self.request.retries = 0


class CallerSender(Sender):
    """Lets an engine on the host send an exchange, on the thread or loop that it came from."""

    def __init__(
        self, caller: Caller, exchange: Exchange, renew: Callable[[], bool] | None = None
    ) -> None:
        self._caller = caller
        self._exchange = exchange
        self._renew = renew

    async def send(self, request: Request) -> Response:
        outcome = await self._caller.run(functools.partial(self._exchange.attempt, request))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    async def renew(self, rejected: Response) -> bool:
        return self._renew is not None and bool(await self._caller.run(self._renew))

    def classify(self, error: Exception) -> Failure | None:
        return self._exchange.classify(error)


class Owner(ABC):
    """Has the engine that a shim's calls go to."""

    closed = False
    """If so, its shims step aside."""

    @property
    def host(self) -> str | None:
        """The server's URL, if the owner knows it."""
        return None

    @property
    def client(self) -> object:
        """The kcache client that this is for; None under `install`."""
        return None

    def answer(self, exchange: Exchange) -> Response | None:
        """The engine's answer to a blocking call. With None, the shim must do without."""
        raise NotImplementedError

    def answer_async(self, exchange: Exchange) -> Awaitable[Response | None]:
        raise NotImplementedError

    @abstractmethod
    def post(self, callback: Callable[[], object]) -> None:
        """Have the engine's loop call a function, before it takes any later call."""


class Intercepted(functools.partial[Any]):
    """A method of a shim: a function, given the shim and the real object's method."""


def intercepted(name: str, call: Callable[..., Any]) -> property:
    """A shim's method. It is bound to the real one at each access, since programs wrap those."""

    def get(shim: Shim) -> Any:
        stock = getattr(shim.__wrapped__, name)
        return Intercepted(call, shim, stock) if isinstance(stock, MethodType) else stock

    return property(get)


class Shim(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a REST client's `pool_manager`, and is that object in all but its requests."""

    stands_for: ClassVar[type]

    def __init__(self, real: Any, owner: Owner, rest_client: Any) -> None:
        super().__init__(real)
        self._self_owner = owner
        self._self_configuration = getattr(rest_client, "configuration", None)

    def __setattr__(self, name: str, value: Any) -> None:
        # wrapt would keep a mock of `request` for itself, and so hide it from the check for hooks.
        if name.startswith("_self_") or name == "__wrapped__":
            super().__setattr__(name, value)
        else:
            # A test that puts the original back gives what it got from here.
            is_original = type(value) is Intercepted
            setattr(self.__wrapped__, name, value.args[1] if is_original else value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


class Seam:
    """The attribute `pool_manager` of a REST client's class, which gives a shim around its value.

    The value itself stays in the instance, so removing this from the class undoes everything.
    """

    def __init__(self, shim: type[Shim], owner: Owner | None = None) -> None:
        """Without an `owner`, each REST client names its own."""
        self._shim = shim
        self._owner = owner

    def __get__(self, rest_client: Any, kind: type | None = None) -> Any:
        if rest_client is None:
            return self
        state = vars(rest_client)
        if "pool_manager" not in state:
            raise AttributeError("pool_manager")
        real, shim, owner = state["pool_manager"], state.get(_SHIM), self._owner or state[OWNER]
        # By `type`, since a mock can satisfy `isinstance`.
        if not issubclass(type(real), self._shim.stands_for):
            return real
        if shim is None or shim.__wrapped__ is not real or shim._self_owner is not owner:
            shim = state[_SHIM] = self._shim(real, owner, rest_client)
        return shim

    def __set__(self, rest_client: Any, value: Any) -> None:
        vars(rest_client)["pool_manager"] = unwrapped(value)

    def __delete__(self, rest_client: Any) -> None:
        del vars(rest_client)["pool_manager"]


def unwrapped(pool_manager: Any) -> Any:
    return pool_manager.__wrapped__ if issubclass(type(pool_manager), Shim) else pool_manager


def attach(rest_client: Any, shim: type[Shim], owner: Owner) -> None:
    """Give one REST client a seam, and leave its library's class as it is."""
    if "pool_manager" in getattr(rest_client, "__dict__", ()):
        vars(rest_client)[OWNER] = owner
        # Not a mock, which has a class of its own.
        if not type(rest_client).__module__.startswith("unittest."):
            rest_client.__class__ = _with_seam(cast(Any, type(rest_client)), cast(Any, shim))


def carrier_of(api_client: type) -> str:
    """The last public method of the synchronous client that runs on the caller's own thread."""
    return "param_serialize" if hasattr(api_client, "param_serialize") else "call_api"


def carry_live(stock: Callable[..., Any], api: Any, /, *arguments: Any, **options: Any) -> Any:
    """Stands in for that method, so that `kcache.live()` also holds for a call with `async_req`."""
    if not bypassing.get():
        return stock(api, *arguments, **options)
    # Both methods take the call's headers as their fifth argument.
    given = arguments[4] if len(arguments) > 4 else options.get("header_params")
    headers = dict(given or {}) | dict([NO_CACHE])
    if len(arguments) > 4:
        return stock(api, *arguments[:4], headers, *arguments[5:], **options)
    return stock(api, *arguments, **options | {"header_params": headers})


@contextlib.contextmanager
def body_as_bytes() -> Iterator[None]:
    """Before release 37, `call_api` takes the body of an ApiException for bytes, and decodes it."""
    try:
        yield
    except ApiError as error:
        twin = error.copy()
        twin.body = error.body.encode()
        raise twin.with_traceback(error.__traceback__) from error.__cause__


@functools.cache
def _with_seam(kind: type, shim: type[Shim]) -> type:
    return type(kind.__name__, (kind,), {"pool_manager": Seam(shim), "__module__": kind.__module__})


def _server_of(url: str) -> str:
    found = _SERVER.match(url)
    return found[0] if found else ""


def _has_spare_descriptors() -> bool:
    """A served watch takes two where a live one takes one, so it must not be what uses them up."""
    if sys.platform == "win32":
        return True
    try:
        os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno is None:  # A TimeoutError from a signal handler.
            raise
        return False
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit == resource.RLIM_INFINITY or lowest_free < limit // 4
