"""What is sent again, when, and what never is."""

import asyncio
import contextlib
import itertools
import socket

import aiohttp
import pytest
from kubernetes_asyncio import client

import kcache
from kcache.transport.retries import retry_after
from kcache.transport.timeouts import Timeouts
from tests.transport.simulation import (
    PODS,
    connected,
    now,
    request,
    response,
    simulated,
    status,
    too_many,
)

WRITES = ["POST", "PUT", "PATCH", "DELETE"]
EVICTION = f"{PODS}/web/eviction"
METRICS = "/apis/external.metrics.k8s.io/v1beta1/namespaces/a/backlog"
BUDGET = "Cannot evict pod as it would violate the pod's disruption budget."
WEBHOOK = 'admission webhook "w" denied the request: too many requests'
AGAIN = {"Retry-After": "1"}


def once(failure):
    """A server whose first answer is `failure()`."""
    failures = [failure]

    async def serve(request):
        outcome = failures.pop()() if failures else response()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return serve


async def refusing(request):
    return too_many("2")


async def silent(request):
    await asyncio.sleep(3600)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("3", 3), (" 0 ", 0), ("1.5", 1.5), ("86400", 120), ("9" * 400, 120)]
    + [
        (bad, None) for bad in ("", "-1", "nan", "inf", "1e3", "²", "Fri, 25 Dec 2026 07:00:00 GMT")
    ],
)
def test_retry_after(text, seconds):
    assert retry_after({"retry-after": text}) == seconds


@pytest.mark.parametrize(
    ("method", "path", "failure", "reason"),
    [
        *[(method, PODS, too_many, "overload") for method in ["GET", *WRITES]],
        ("GET", PODS, lambda: response(503, headers=AGAIN), "server_error"),
        ("GET", PODS, lambda: response(503, headers={"Retry-After": "soon"}), "server_error"),
        ("GET", PODS, lambda: response(500), None),
        ("GET", PODS, lambda: response(403, headers=AGAIN), None),
        *[(method, PODS, lambda: response(504, headers=AGAIN), None) for method in WRITES],
        ("GET", PODS, lambda: status(429, "storage is (re)initializing"), "initializing"),
        ("GET", PODS, lambda: response(429, b"The apiserver is shutting down"), "initializing"),
        ("POST", PODS, lambda: status(429, "limit reached on type Server for key "), "rate_limit"),
        ("POST", PODS, lambda: status(429, WEBHOOK, headers=AGAIN), "rate_limit"),
        ("GET", METRICS, lambda: status(429, "the provider's quota is spent"), "rate_limit"),
        ("GET", PODS, lambda: status(429, "the gateway's quota is spent"), "overload"),
        ("POST", PODS, lambda: status(429, "etcdserver: too many requests"), "overload"),
        (
            "GET",
            PODS,
            lambda: status(429, "Too many requests, please try again later."),
            "overload",
        ),
        ("GET", PODS, lambda: response(429, b"<html>Slow down</html>"), "overload"),
        ("POST", EVICTION, lambda: status(429, BUDGET, cause="DisruptionBudget"), None),
        ("POST", EVICTION, lambda: status(429, "", cause="DisruptionBudget", headers=AGAIN), None),
        ("POST", EVICTION, lambda: status(429, "admission webhook denied the request"), None),
        ("POST", EVICTION, too_many, "overload"),
        ("POST", f"{PODS}/web/proxy/orders", too_many, None),
    ],
)
@simulated
async def test_which_replies_are_retried(method, path, failure, reason):
    async with connected(once(failure), throttle=kcache.Throttle()) as (transport, sent):
        reply = await transport.send(request(method, path, buffered=False))
        counts = transport.statistics()
    assert (reply.ok, len(sent)) == ((True, 2) if reason else (False, 1))
    assert counts.retries.by_reason == ({reason: 1} if reason else {})
    assert counts.throttle.cuts == counts.throttle.refusals == (reason == "overload")


@simulated
async def test_retries_wait_as_asked_with_jitter_and_end_with_the_last_reply():
    async with connected(refusing) as (transport, sent):
        reply = await transport.send(request())
        counts = transport.statistics()
    gaps = [b.at - a.at for a, b in itertools.pairwise(sent)]
    assert reply.status == 429
    assert len(set(gaps)) == 10
    assert all(2 <= gap <= 2.51 for gap in gaps)
    assert counts.requests.by_method == {"POST": {429: 11}}
    assert (counts.retries.total, counts.retries.exhausted) == (10, 1)
    assert counts.retries.seconds_waited == pytest.approx(sum(gaps))


@simulated
async def test_a_malformed_retry_after_gets_the_default_backoff():
    async def serve(request):
        return too_many("tomorrow")

    async with connected(serve, retries=6) as (transport, sent):
        await transport.send(request())
    for (a, b), least in zip(itertools.pairwise(sent), [0.5, 1, 2, 4, 8, 8], strict=True):
        assert least <= b.at - a.at <= least * 1.26


@pytest.mark.parametrize(("own", "asked", "attempts"), [(0, None, 1), (10, 2, 3), (1, 5, 2)])
@simulated
async def test_the_lower_retry_limit_holds(own, asked, attempts):
    async with connected(refusing, retries=own) as (transport, sent):
        await transport.send(request(retries=asked))
    assert len(sent) == attempts


@pytest.mark.parametrize(
    ("timeout", "seconds"),
    [
        (5, 5),
        (Timeouts(total=5, connect=1, read=1), 5),
        ((1, 4), 5),
        (Timeouts(read=3), 3),
    ],
)
@simulated
async def test_the_timeout_covers_every_attempt(timeout, seconds):
    async with connected(refusing) as (transport, _):
        with pytest.raises(TimeoutError, match=f"POST {PODS} was waiting .* answered 429"):
            await transport.send(request(timeout=timeout))
    assert now() == pytest.approx(seconds)


@pytest.mark.parametrize("timeout", [4, (4, 4)], ids=["total", "pair"])
@pytest.mark.parametrize(
    ("failure", "words", "cause"),
    [
        (too_many, "the server answered 429", kcache.ApiError),
        (lambda: ConnectionRefusedError("no listener"), "no listener", ConnectionRefusedError),
    ],
)
@simulated
async def test_a_timeout_names_the_failures_before_it(timeout, failure, words, cause):
    first = once(failure)

    async def serve(request):
        if len(sent) == 1:
            return await first(request)
        async with asyncio.timeout(request.timeouts.read):
            await silent(request)

    async with connected(serve) as (transport, sent):
        transport.has_been_answered = True
        with pytest.raises(TimeoutError, match=f"server's reply; before that.*{words}") as caught:
            await transport.send(request(timeout=timeout))
    assert isinstance(caught.value.__cause__, cause)


@pytest.mark.parametrize("timeout", [10, Timeouts(total=10, read=7)])
@simulated
async def test_an_unread_body_gets_only_the_time_that_is_left(timeout):
    async with connected(once(too_many)) as (transport, sent):
        await transport.send(request("GET", timeout=timeout, buffered=False))
    left = sent[1].request.timeouts
    assert left.total == pytest.approx(10 - sent[1].at)
    assert left.read == getattr(timeout, "read", None)


@simulated
async def test_a_read_that_times_out_is_not_retried():
    async with connected(once(aiohttp.SocketTimeoutError)) as (transport, sent):
        with pytest.raises(aiohttp.SocketTimeoutError):
            await transport.send(request("GET", timeout=(1, 1)))
    assert len(sent) == 1


@pytest.mark.parametrize(("rotates", "tokens"), [(True, ["0", "1"]), (False, ["0"])])
@simulated
async def test_a_401_is_retried_once_if_there_are_other_credentials(rotates, tokens):
    async def serve(request):
        if rotates:
            transport.backend.token = str(len(sent))
        return response(401)

    async with connected(serve, retries=0) as (transport, sent):
        transport.backend.token = "0"
        assert (await transport.send(request())).status == 401
    assert [each.token for each in sent] == tokens


@pytest.mark.parametrize("serve", [refusing, silent])
@simulated
async def test_closing_ends_calls_that_sleep_queue_or_wait_for_a_reply(serve):
    budgets = [kcache.WriteBudget(writes_per_second=3)]
    options = {"throttle": kcache.Throttle(qps=1), "write_budgets": budgets}
    async with connected(serve, **options) as (transport, sent):
        calls = [asyncio.create_task(transport.send(request(m))) for m in ["GET", "POST"] * 10]
        await asyncio.sleep(0.5)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert now() == pytest.approx(0.5)
    assert len(sent) == 1
    assert all(isinstance(e, kcache.UsageError) and "closed while" in str(e) for e in errors)
    with pytest.raises(kcache.UsageError, match="is closed"):
        await transport.send(request())


# Lost connections, on real sockets: aiohttp has its own ideas about replaying.

WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


@contextlib.asynccontextmanager
async def serving(listener, script):
    """Answers with the script's next bytes, and hangs up unless they are a whole reply."""
    methods, handlers = [], []

    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            answer = WHOLE
            while answer == WHOLE:
                methods.append((await reader.readuntil(b"\r\n\r\n")).split()[0].decode())
                writer.write(answer := script.pop(0))

    async with await asyncio.start_server(handle, sock=listener):
        yield methods
    await asyncio.gather(*handlers)


@pytest.fixture
def listener():
    """Bound, but refusing connections until it is served."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def client_of(listener):
    host = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return kcache.ApiClient(client.Configuration(host=host), cache=None, retries=1000)


def call(api, method):
    return api.call_api(PODS, method, response_types_map={})


@pytest.mark.parametrize("cut", [b"", WHOLE[:-1]], ids=["no reply", "half a reply"])
@pytest.mark.parametrize("method", ["GET", *WRITES])
async def test_a_lost_reply_replays_reads_and_never_writes(listener, method, cut):
    async with serving(listener, [WHOLE, cut, WHOLE]) as seen, client_of(listener) as api:
        await call(api, "GET")  # aiohttp replays only on a connection that it reuses.
        if method == "GET":
            await call(api, method)
        else:
            with pytest.raises(aiohttp.ClientError):
                await call(api, method)
        assert api.statistics().requests.by_method[method][0] == 1
    assert seen[1:] == [method] * (2 if method == "GET" else 1)


@pytest.mark.parametrize("has_answered", [False, True])
@simulated
async def test_a_refused_connection_is_retried_only_if_the_server_has_answered(has_answered):
    outcomes = [response()] * has_answered + [ConnectionRefusedError(), response(201)]

    async def serve(request):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    async with connected(serve) as (transport, _):
        if has_answered:
            await transport.send(request("GET"))
            assert (await transport.send(request("POST"))).status == 201
        else:
            with pytest.raises(ConnectionRefusedError):
                await transport.send(request("POST"))


async def test_an_untrusted_certificate_fails_at_once(control_plane):
    configuration = control_plane.configuration_for("admin")
    configuration.ssl_ca_cert = None
    async with kcache.ApiClient(configuration, cache=None) as api:
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await client.CoreV1Api(api).list_namespace()
        assert api.statistics().requests.total == 1
