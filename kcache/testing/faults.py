"""Ways to make a test server misbehave."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Unpack

from kcache.testing.access import ADMIN
from kcache.testing.apiserver.authorization import Action
from kcache.testing.apiserver.messages import TEXT, Reply, Request, Stream, encode
from kcache.testing.apiserver.status import StatusError
from kcache.testing.apiserver.store import Snapshot
from kcache.testing.backend import Backend
from kcache.testing.fault_handles import Fault, Hold
from kcache.testing.http_server import Disconnect, FaultRule, HttpServer, InjectedReply
from kcache.testing.loop_thread import LoopThread
from kcache.testing.request_log import Match, Predicate, compile_match

_TOO_MANY = b"Too many requests, please try again later.\n"


class Faults:
    """Makes a test server misbehave.

    Each method has taken effect when it returns. `times=None` means until lifted.
    """

    def __init__(self, backend: Backend, http: HttpServer, loop: LoopThread) -> None:
        self._backend = backend
        self._http = http
        self._loop = loop
        self._active: list[Fault] = []
        self._outages = 0

    def respond(
        self,
        status: int,
        *,
        body: str | bytes | Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        times: int | None = 1,
        **match: Unpack[Match],
    ) -> Fault:
        """Answer in the server's place: by default with a `Status`, with text if given a string."""
        if not 200 <= status <= 599:
            raise ValueError(f"{status} is not an HTTP status from 200 to 599")
        if body is None:
            # Clients tell an overloaded server from other 429s by its words.
            message = _TOO_MANY.decode().strip() if status == 429 else "a fault was injected"
            reply = StatusError(status, message).reply()
        elif isinstance(body, str):
            reply = Reply(status, body.encode(), TEXT)
        else:
            reply = Reply(status, body if isinstance(body, bytes) else encode(dict(body)))
        reply.headers += (headers or {}).items()

        async def answer(_: Request) -> None:
            raise InjectedReply(reply)

        return self._add(self._rule_for(answer, False, times, match))

    def deny(self, **match: Unpack[Match]) -> Fault:
        """Answer 403 as RBAC does. Discovery and watches that are already open go on."""

        async def refuse(request: Request) -> None:
            raise Action.of(request).refusal()

        matches = self._compile(match)
        return self._add(
            FaultRule(lambda request: request.resource and matches(request), before=refuse)
        )

    def delay(
        self,
        seconds: float,
        *,
        applied: bool = False,
        times: int | None = None,
        **match: Unpack[Match],
    ) -> Fault:
        """Hold requests for a while: before serving them or, if `applied`, after."""
        return self._add(self._rule_for(lambda _: asyncio.sleep(seconds), applied, times, match))

    def hang(
        self, *, applied: bool = False, times: int | None = None, **match: Unpack[Match]
    ) -> Hold:
        """Hold requests until lifted: before serving them or, if `applied`, after."""
        lifted = asyncio.Event()

        async def wait(_: Request) -> None:
            rule.held += 1
            try:
                await lifted.wait()
            finally:
                rule.held -= 1

        rule = self._rule_for(wait, applied, times, match)
        return Hold(self._add(rule, on_lift=lifted.set), rule, self._http, self._loop)

    def disconnect(
        self, *, applied: bool = False, times: int | None = 1, **match: Unpack[Match]
    ) -> Fault:
        """Close the connection with no reply: instead of serving or, if `applied`, after it.

        A stock client may resend on a new connection, so give `times=2`, or look at `hits`.
        """

        async def close(_: Request) -> None:
            raise Disconnect

        return self._add(self._rule_for(close, applied, times, match))

    def limit_concurrency(
        self,
        seats: int,
        *,
        queue: int = 0,
        service_time: float = 0.01,
        retry_after: float = 1,
        **match: Unpack[Match],
    ) -> Fault:
        """Serve `seats` requests at once, each for `service_time`, with `queue` more waiting.

        The rest get the plain-text 429 of priority and fairness. Watches take no seat.
        """
        if seats < 1 or queue < 0:
            raise ValueError("seats is at least 1, and queue at least 0")
        semaphore, present = asyncio.Semaphore(seats), 0

        @contextlib.asynccontextmanager
        async def seat() -> AsyncIterator[None]:
            nonlocal present
            if present >= seats + queue:
                raise InjectedReply(
                    Reply(429, _TOO_MANY, TEXT, [("Retry-After", f"{retry_after:g}")])
                )
            present += 1
            try:
                async with semaphore:
                    await asyncio.sleep(service_time)
                    yield
            finally:
                present -= 1

        matches = self._compile(match)
        return self._add(FaultRule(lambda r: r.verb != "watch" and matches(r), around=seat))

    def delay_watches(self, seconds: float, **match: Unpack[Match]) -> Fault:
        """Send each event late, on open and future watches."""
        return self._add(FaultRule(self._compile(match), event_delay=seconds), watches=True)

    def hold_watches(self, **match: Unpack[Match]) -> Hold:
        """Send nothing on open and future watches until lifted, and then all that was held."""
        rule = FaultRule(self._compile(match), event_delay=math.inf)
        return Hold(self._add(rule, watches=True), rule, self._http, self._loop)

    def drop_events(self, **match: Unpack[Match]) -> Fault:
        """Lose every event of open and future watches, which still end on time."""
        return self._add(FaultRule(self._compile(match), drops_events=True), watches=True)

    def silence_watches(self, **match: Unpack[Match]) -> Fault:
        """Send nothing more, not even an end, on the watches that are open now. New ones work."""
        silenced = [stream.request for stream in self._each_stream(match, lambda _: None)]
        return self._add(FaultRule(silenced.__contains__, event_delay=math.inf), watches=True)

    def fragment_watches(self, size: int, **match: Unpack[Match]) -> Fault:
        """Send events in chunks of `size` bytes, whatever characters that splits."""
        if size < 1:
            raise ValueError("size is at least 1")
        return self._add(FaultRule(self._compile(match), chunk_size=size), watches=True)

    def cut_watches(self, *, mid_event: bool = False, **match: Unpack[Match]) -> int:
        """Drop open watches' connections, now or halfway through their next event. Counts them."""

        def cut(stream: Stream) -> None:
            stream.cut_in_next_event, stream.cut = mid_event, not mid_event
            stream.changed.set()

        return len(self._each_stream(match, cut))

    def end_watches(self, *, error: int | None = None, **match: Unpack[Match]) -> int:
        """End open watches cleanly, after an ERROR event of that code if given. Counts them."""
        status = StatusError(error, "a fault was injected").status if error else None
        return len(self._each_stream(match, lambda stream: stream.end(status)))

    def compact(self) -> None:
        """Forget all history: older versions and page tokens get 410. Open watches go on."""
        self._loop.call(self._backend.fake().compact)

    def reject_token(self, token: str = ADMIN) -> Fault:
        """Answer 401 to a token; by default, to that of the server's `configuration`."""
        tokens = self._backend.tokens
        if token not in tokens:
            raise ValueError("the server does not accept that token anyway")
        user = tokens.pop(token)
        return self._keep(Fault(lambda: tokens.setdefault(token, user)))

    def accept_token(self, token: str, *, user: str = ADMIN) -> None:
        """Let a token stand for a user."""
        self._backend.tokens[token] = user

    def break_group(self, api_version: str) -> Fault:
        """Make a group version, new or not, look like an aggregated API whose backend is down."""
        if api_version.count("/") != 1:
            raise ValueError(f"{api_version!r} is not of the form group/version")
        fake = self._backend.fake()
        self._loop.call(lambda: fake.set_available(api_version, False))
        return self._keep(self._on_loop(lambda: fake.set_available(api_version, True)))

    def outage(self) -> Fault:
        """Drop every connection and refuse new ones until lifted, which is then a restart."""

        def end() -> None:
            self._outages -= 1
            if not self._outages and self._loop.running:
                self._backend.restart()
                self._loop.run(self._http.listen)

        self._loop.run(self._http.refuse_connections)
        self._outages += 1
        return self._keep(Fault(end))

    def restart(self) -> None:
        """Drop every connection and forget all history, as a killed apiserver does."""
        self.outage().lift()

    def snapshot(self) -> Snapshot:
        """The server's objects and version as they are now, for `restore`."""
        return self._loop.call(self._backend.fake().snapshot)

    def restore(self, snapshot: Snapshot) -> None:
        """Restart with the objects and the version of a snapshot, as after an etcd restore."""
        fake, simulation = self._backend.fake(), self._backend.simulation()

        def load() -> None:
            fake.restore(snapshot)
            simulation.reload()

        with self.outage():
            self._loop.call(load)

    def clear(self) -> None:
        """Lift every fault."""
        while self._active:
            self._active.pop().lift()

    def _compile(self, match: Match) -> Predicate:
        return compile_match(match, self._backend.resolve)

    def _rule_for(
        self,
        step: Callable[[Request], Awaitable[None]],
        applied: bool,
        times: int | None,
        match: Match,
    ) -> FaultRule:
        if times is not None and times < 0:
            raise ValueError("times is a count, or None for no limit")
        before, after = (None, step) if applied else (step, None)
        return FaultRule(self._compile(match), times, before=before, after=after)

    def _add(
        self, rule: FaultRule, *, watches: bool = False, on_lift: Callable[[], None] = lambda: None
    ) -> Fault:
        rules = self._http.watch_rules if watches else self._http.rules

        def remove() -> None:
            rules.remove(rule)
            on_lift()
            self._http.wake_streams()

        self._loop.call(lambda: rules.append(rule))
        return self._keep(self._on_loop(remove, rule))

    def _on_loop(self, undo: Callable[[], None], rule: FaultRule | None = None) -> Fault:
        return Fault(lambda: self._loop.running and self._loop.call(undo), rule)

    def _keep(self, fault: Fault) -> Fault:
        self._active = [each for each in self._active if not each.lifted] + [fault]
        return fault

    def _each_stream(self, match: Match, act: Callable[[Stream], None]) -> list[Stream]:
        matches = self._compile(match)

        def visit() -> list[Stream]:
            streams = [each for each in self._http.watches if matches(each.request)]
            for stream in streams:
                act(stream)
            return streams

        return self._loop.call(visit)
