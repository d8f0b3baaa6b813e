"""A call is answered, and sent, only with the rights of whoever made it."""

import asyncio
import base64
import contextvars
import gc
import json
import shutil

import aiohttp
import pytest
import urllib3

import kcache
from tests.config.support import Authority, Witness
from tests.support import config_map, until

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
caller = contextvars.ContextVar("caller", default="admin")


@pytest.fixture
def cluster(fake_apiserver):
    fake_apiserver.objects.create({"apiVersion": "v1", "kind": "ConfigMap"} | config_map("a"))
    return fake_apiserver


@pytest.fixture
def settings(library, proxy):
    return library.configuration(proxy.configuration)


def set_token(configuration, token):
    configuration.api_key = dict.fromkeys(["BearerToken", "authorization"], f"Bearer {token}")


def jwt(subject, serial):
    claims = base64.urlsafe_b64encode(json.dumps({"sub": subject}).encode()).decode()
    return f"{serial}.{claims.rstrip('=')}.signature"


async def code(library, api):
    try:
        await library.face(api).read_namespaced_config_map("a", "default")
    except library.ApiException as error:
        return error.status
    return 200


async def test_a_hook_that_picks_each_callers_token_is_heeded(library, start, settings):
    async def code_for(user):
        caller.set(user)
        return await code(library, api)

    settings.refresh_api_key_hook = lambda each: set_token(each, caller.get())
    api, statistics = start(settings, cache=["configmaps"])
    for _ in range(3):
        assert await asyncio.create_task(code_for("admin")) == 200
        assert await asyncio.create_task(code_for("bob")) == 403
    assert statistics().hits == 3


async def test_a_prefix_is_part_of_the_token(library, start, settings):
    api, _ = start(settings, cache=["configmaps"])
    assert await code(library, api) == 200
    settings.api_key_prefix = dict.fromkeys(settings.api_key, "Bearer wrong")
    assert await code(library, api) == 401


async def test_a_rotated_token_keeps_the_caches(library, start, settings, cluster, proxy):
    tokens = ["admin"]
    settings.refresh_api_key_hook = lambda each: set_token(each, tokens[-1])
    api, statistics = start(settings, cache=["configmaps"])
    for _ in range(2):
        await code(library, api)
    await until(lambda: any(each.status for each in cluster.requests.matching(path=REVIEWS)))
    cluster.faults.accept_token("new", user="admin")
    tokens.append("new")
    cluster.faults.reject_token("admin")
    assert await code(library, api) == 200
    assert (statistics().hits, statistics().informers[0].lists) == (3, 1)


async def test_a_lister_alone_still_gets_renewed_tokens(library, connect, settings, cluster, proxy):
    tokens = ["admin"]
    settings.refresh_api_key_hook = lambda each: set_token(each, tokens[-1])
    maps = await library.run(connect(settings, cache=None).lister, "configmaps")
    await until(lambda: cluster.watches)
    cluster.faults.accept_token("new", user="admin")
    tokens.append("new")
    cluster.faults.end_watches()
    await until(lambda: [each.token for each in cluster.watches] == ["new"])
    assert maps.get("a", "default")


async def test_a_header_that_is_added_below_the_seam_is_heeded(library, start):
    class Impersonating(urllib3.PoolManager):
        def urlopen(self, method, url, **options):
            options["headers"] = options["headers"] | {"Impersonate-User": caller.get()}
            return super().urlopen(method, url, **options)

    async def sign(session, context, request):
        request.headers["Impersonate-User"] = caller.get()

    api, statistics = start(cache=["configmaps"])
    assert await code(library, api) == 200
    if library.is_async:
        (trace := aiohttp.TraceConfig()).on_request_start.append(sign)
        trace.freeze()
        api.rest_client.pool_manager.trace_configs.append(trace)
    else:
        api.rest_client.pool_manager = Impersonating()
    token = caller.set("bob")
    assert await code(library, api) == 403
    caller.reset(token)
    assert statistics().live_reads == {"hooks": 1}


async def test_tracing_leaves_a_client_cached(library, start, monkeypatch):
    wrapt = pytest.importorskip("wrapt")

    def traced(wrapped, instance, arguments, options):
        return wrapped(*arguments, **options)

    traced.__module__ = "opentelemetry.instrumentation.urllib3"
    for owner, name in [
        (urllib3.HTTPConnectionPool, "urlopen"),
        (aiohttp.ClientSession, "_request"),
    ]:
        monkeypatch.setattr(owner, name, wrapt.FunctionWrapper(vars(owner)[name], traced))
    api, statistics = start(cache=["configmaps"])
    assert (await code(library, api), statistics().hits) == (200, 1)


async def test_a_cookie_in_the_sessions_jar_gets_no_cached_answer(library, start):
    if not library.is_async:
        pytest.skip("urllib3 keeps no cookies")
    api, statistics = start(cache=["configmaps"])
    await code(library, api)
    api.rest_client.pool_manager.cookie_jar.update_cookies({"user": "bob"})
    await code(library, api)
    assert statistics().live_reads == {"header": 1}


async def test_a_retry_keeps_its_token(library, start, settings, cluster, proxy):
    set_token(settings, "bob")
    api, _ = start(settings, cache=None)
    held = proxy.faults.hang(verb="delete", times=1)
    cluster.faults.respond(429, headers={"Retry-After": "0"}, verb="delete")
    deleting = asyncio.ensure_future(library.face(api).delete_namespaced_config_map("a", "default"))
    await until(lambda: held.waiting)
    set_token(settings, "admin")
    held.lift()
    with pytest.raises(library.ApiException, match="403"):
        await deleting
    assert [each.token for each in cluster.requests.matching(verb="delete")] == ["bob"] * 2


@pytest.mark.parametrize(
    ("first", "second", "has_hook", "is_retried"),
    [
        ("old", "new", True, True),
        ("old", "new", False, False),
        (jwt("ann", 1), jwt("ann", 2), False, True),
        (jwt("ann", 1), jwt("bob", 2), True, False),
    ],
    ids=["renewed", "replaced", "same subject", "other subject"],
)
async def test_a_401_is_retried_only_as_the_same_user(
    library, connect, settings, cluster, proxy, first, second, has_hook, is_retried
):
    cluster.faults.accept_token(second, user="admin")
    set_token(settings, first)
    settings.refresh_api_key_hook = (lambda each: None) if has_hook else None
    held = proxy.faults.hang(verb="get", times=1)
    reading = asyncio.ensure_future(code(library, connect(settings, cache=None)))
    await until(lambda: held.waiting)
    set_token(settings, second)
    held.lift()
    assert await reading == (200 if is_retried else 401)


async def test_a_later_page_is_only_for_the_user_of_the_first(library, start, settings, other):
    await other.create_namespaced_config_map("default", config_map("b"))
    method = library.face(start(settings, cache=["configmaps"])[0]).list_namespaced_config_map
    token = (await method("default", limit=1)).metadata._continue
    set_token(settings, "bob")
    with pytest.raises(library.ApiException, match="410"):
        await method("default", limit=1, _continue=token)


async def test_installed_caches_keep_the_certificate_that_they_began_with(
    library, installed, connect, tmp_path
):
    def client_for(user):
        files = [shutil.copy(each, tmp_path / each.suffix) for each in authority.issue(user)]
        settings = library.client.Configuration(witness.url)
        settings.ssl_ca_cert, settings.proxy = str(authority.certificate), None
        settings.cert_file, settings.key_file = map(str, files)
        return connect(settings, kind=library.client.ApiClient)

    def own_requests():
        return {each["certificate"] for each in witness.seen} if len(witness.seen) > calls else None

    async with Witness(authority := Authority(tmp_path)) as witness:
        installed(cache=["configmaps"])
        calls, users = 2, set()
        for user in ("ann", "bob"):
            _, seen = await library.raw(library.face(client_for(user)).list_node)
            users.add(seen["certificate"])
        assert users == await until_true(own_requests) == {"ann", "bob"}
        assert len(kcache.statistics().informers) == 2
        await asyncio.to_thread(kcache.uninstall)


async def until_true(function):
    await until(function)
    return function()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("keeps", ["nothing", "a lister"])
async def test_a_dropped_client_lets_go_of_its_watches(library, settings, proxy, keeps):
    api = library.caching_class(settings, cache=["configmaps"], discovery_cache=None)
    maps = await library.run(api.lister, "configmaps")
    await until(lambda: proxy.watches)
    del api
    if keeps == "a lister":
        gc.collect()
        await asyncio.sleep(0)
        assert maps.get("a", "default")
    del maps
    await until(lambda: (gc.collect(), not proxy.watches)[1])
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})
