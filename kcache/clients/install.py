"""`install()` and `KCACHE`: puts the seam into each client library that the process imports."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kcache.clients.decoding import Decoder, method_of
from kcache.clients.environment import metrics_address, options_from_environment
from kcache.clients.seam import CallerSender, Exchange, Owner, Seam, carrier_of, carry_live
from kcache.clients.startup import MODULES, begin_report, hook
from kcache.engine.options import Options
from kcache.engine.statistics import Statistics
from kcache.errors import RequestTimeoutError, WriteBudgetError
from kcache.host.engines import Engines
from kcache.host.hooks import sockets_are_real
from kcache.host.host import Caller, Host, HostUnavailableError
from kcache.host.totals import add_up
from kcache.processes.tree import tree_proxy
from kcache.transport.messages import Response
from kcache.util.log import get_logger, is_guest
from kcache.util.stderr import complain

# Only releases that were tested are patched.
_RELEASES = {
    "kubernetes": range(29, 38),
    "kubernetes.aio": range(36, 38),
    "kubernetes_asyncio": range(32, 38),
}

_log = get_logger("kcache.install")

_current: _Installation | None = None


def install(**options: Any) -> None:
    """Make every stock `ApiClient` of the process share caches, whenever it was or will be made.

    Clients share only if their server and their user are the same. `KCACHE=auto` in the
    environment has the same effect. A second call replaces the first.

    Args:
        **options: Those of `kcache.ApiClient`, such as `cache` and `max_staleness`. With
            `shadow=True` the caches run, but the program gets only the server's answers.

    Raises:
        TypeError: An option is unknown, or of the wrong type.
        ValueError: An option is out of range. Either error leaves an earlier installation as it is.
    """
    global _current
    installation = _Installation(Options(**options))
    uninstall()
    _current = installation
    begin_report()
    installation.start()


def install_from_environment() -> None:
    """For `KCACHE`. Threads that import two libraries at once may both get here."""
    global _current
    _current = _current or _Installation(options_from_environment())
    _current.start()


def uninstall() -> None:
    """Give stock clients their own behaviour back, and end kcache's watches and its thread."""
    global _current
    ending, _current = _current, None
    hook.disarm()
    if ending is not None:
        ending.stop()


def statistics() -> Statistics:
    """The totals of every installed engine of this process.

    All are zero without an installation. A `kcache.ApiClient` has a `statistics()` of its own.
    """
    return add_up([]) if _current is None else _current.statistics()


class _Installation(Owner):
    """The patches of one `install`, and the engines that they lead to."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._metrics = metrics_address()
        self._proxy = tree_proxy()
        self._service_account_tokens: set[str] = set()
        self._engines: dict[Host, Engines] = {}
        """A forked child has another host, and so starts afresh."""
        self._adopted: dict[str, object] = {}
        self._undo = contextlib.ExitStack()
        self._logged: set[type] = set()

    def start(self) -> None:
        hook.arm(self._adopt_libraries)
        self._adopt_libraries()
        if self._metrics is not None:  # A parent that makes no call still serves for its children.
            host = Host.current()
            host.post(lambda: self.closed or self._engines_on(host))

    def stop(self) -> None:
        self.closed, host = True, Host.current()
        self._undo.close()
        try:
            host.run(lambda _: self._close(host))
        except HostUnavailableError:
            host.start(lambda: self._close(host))

    def statistics(self) -> Statistics:
        engines = self._engines.get(Host.current())
        return add_up([]) if engines is None else engines.statistics()

    def answer(self, exchange: Exchange) -> Response | None:
        host = Host.current()
        with contextlib.suppress(HostUnavailableError):
            if sockets_are_real() and not self._give_to_proxy(exchange):
                return host.run(self._work(host, exchange))
        return None

    async def answer_async(self, exchange: Exchange) -> Response | None:
        host = Host.current()
        with contextlib.suppress(HostUnavailableError):
            if sockets_are_real() and not self._give_to_proxy(exchange):
                return await host.run_async(self._work(host, exchange))
        return None

    def post(self, callback: Callable[[], object]) -> None:
        if not self.closed:
            Host.current().post(callback)

    def _give_to_proxy(self, exchange: Exchange) -> bool:
        """Under `kcache run`: whether a call is for the proxy, or for its server as its user."""
        if (proxy := self._proxy) is None or exchange.request.uncached == "hooks":
            return False
        is_for_proxy = exchange.host == proxy.url
        if exchange.host == proxy.server and proxy.token_file is not None:
            identity = exchange.identity
            token = (identity.authorization or "").partition(" ")[2]
            if (
                token not in self._service_account_tokens
            ):  # Earlier ones stay, as clients keep them a while.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._service_account_tokens.add(Path(proxy.token_file).read_text().strip())
            is_for_proxy = (
                token in self._service_account_tokens and not identity.endpoint.tls.may_identify
            )
        exchange.proxy = proxy if is_for_proxy else None
        return is_for_proxy

    def _work(
        self, host: Host, exchange: Exchange
    ) -> Callable[[Caller], Awaitable[Response | None]]:
        """What the host does for one call. With None for a result, the shim does without kcache.

        Only the program's thread raises the program's errors, so any that comes here is kcache's.
        """
        request, identity = exchange.request, exchange.identity

        async def handle(caller: Caller) -> Response | None:
            is_guest.set(True)
            try:
                if not self.closed:
                    sender = CallerSender(caller, exchange)
                    return await self._engines_on(host).handle(request, identity, sender)
            except (WriteBudgetError, RequestTimeoutError):
                if exchange.reply is None:  # Otherwise the program gets the server's last reply.
                    raise
            except Exception as error:
                if not self.closed:
                    log = _log.debug if type(error) in self._logged else _log.warning
                    self._logged.add(type(error))
                    log(
                        "kcache failed on a call, and stands aside",
                        call=str(request),
                        exc_info=error,
                    )
            return None

        return handle

    def _engines_on(self, host: Host) -> Engines:
        if host not in self._engines:
            self._engines[host] = Engines(self._options, self._metrics)
            host.retain(self)
        return self._engines[host]

    async def _close(self, host: Host) -> None:
        try:
            if host in self._engines:
                await self._engines[host].close()
        finally:
            host.release(self)

    def _adopt_libraries(self) -> None:
        for module, package in MODULES.items():
            is_loaded, mine = hasattr(sys.modules.get(module), "ApiClient"), object()
            if is_loaded and self._adopted.setdefault(package, mine) is mine and not self.closed:
                self._adopt(package)

    def _adopt(self, package: str) -> None:
        version = str(getattr(sys.modules.get(package.partition(".")[0]), "__version__", "?"))
        releases = _RELEASES[package]
        if version.partition(".")[0] not in map(str, releases):
            complain(
                f"{package} {version} is not supported, only {releases[0]} to {releases[-1]};"
                " its clients run uncached"
            )
            return
        try:
            self._patch(package)
        except (ImportError, AttributeError) as error:
            complain(f"cannot serve {package}, so its clients run uncached: {error!r}")

    def _patch(self, package: str) -> None:
        api_client = sys.modules[f"{package}.client.api_client"].ApiClient
        rest_client = sys.modules[f"{package}.client.rest"].RESTClientObject
        if package == "kubernetes":
            shim = importlib.import_module("kcache.clients.urllib3_shim").PoolShim
            self._wrap(api_client, carrier_of(api_client), carry_live)
        else:
            module = importlib.import_module("kcache.clients.aiohttp_shim")
            shim = module.SessionShim
            self._wrap(rest_client, "__init__", module.construct_and_note_tls)
        if method_of(api_client) == "response_deserialize":
            importlib.import_module("kcache.clients.models.validated")

        def decode(*arguments: Any, **options: Any) -> Any:
            return _decoder_of(sys.modules[f"{package}.client"]).decode(*arguments, **options)

        self._wrap(api_client, method_of(api_client), decode)
        rest_client.pool_manager = Seam(shim, self)
        self._undo.callback(delattr, rest_client, "pool_manager")

    def _wrap(self, owner: type, name: str, change: Callable[..., Any]) -> None:
        """Have `change` stand in for a method. It takes the stock function, then its arguments."""
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self.closed:
                return stock(*arguments, **options)
            return change(stock, *arguments, **options)

        def undo() -> None:
            # If someone has wrapped it in turn it must stay, and now only passes calls on.
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, stock)

        setattr(owner, name, wrapper)
        self._undo.callback(undo)


@functools.cache
def _decoder_of(client: ModuleType) -> Decoder:
    """Made at the first reply, since the library is only half imported when it is patched."""
    return Decoder(client, lazy=False)
