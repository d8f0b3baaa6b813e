"""A cache answers only the identity that filled it."""

import asyncio

import pytest
from kubernetes_asyncio import client

import kcache
from kcache.host import engines, users
from kcache.util import clock
from tests.clients.install.support import lists
from tests.support import until

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def reviews(server):
    return [each.token for each in server.requests.matching(path=REVIEWS)]


def issue_tokens(server, count, user="admin"):
    tokens = [f"{user}-{number}" for number in range(count)]
    for token in tokens:
        server.faults.accept_token(token, user=user)
    return tokens


@pytest.mark.parametrize("cache", ["auto", ["configmaps"]])
async def test_a_user_without_rights_gets_403_though_an_administrator_has_cached_the_object(
    install, library, namespace, cache
):
    install(cache=cache)
    await library.write(namespace)
    await library.warm(namespace)
    hits = kcache.statistics().hits
    for _ in range(12):
        assert await library.refusal(namespace, token=library.token_of("alice")) == 403
        assert await library.refusal(namespace, headers={"Impersonate-User": "bob"}) == 403
        assert await library.refusal(namespace, token="unknown") == 401
    assert kcache.statistics().hits == hits
    assert await library.is_hit(namespace)


async def test_concurrent_reads_of_different_users_share_no_reply(install, on_fake, fake_apiserver):
    install(cache=None)
    await on_fake.write("default")
    (second,) = issue_tokens(fake_apiserver, 1)
    with fake_apiserver.faults.hang(verb="get"):
        allowed = [asyncio.create_task(on_fake.read("default", token=second)) for _ in range(2)]
        await fake_apiserver.requests.wait_for(verb="get")
        refused = [asyncio.create_task(on_fake.refusal("default", token="bob")) for _ in range(2)]
        await fake_apiserver.requests.wait_for(verb="get", user="bob")
    assert await asyncio.gather(*refused) == [403, 403]
    assert [each.data for each in await asyncio.gather(*allowed)] == [{"value": "1"}] * 2


async def test_a_client_without_credentials_is_never_answered(install, on_fake, fake_apiserver):
    install(cache=["configmaps"])
    await on_fake.write("default")
    await on_fake.warm("default")
    assert not any([await on_fake.is_hit("default", token=None) for _ in range(8)])
    assert kcache.statistics().live_reads["credentials"] == 8


async def test_a_service_accounts_new_token_costs_no_list(install, library, cluster, namespace):
    await library.write(namespace)
    async with client.ApiClient(cluster.configuration_for("admin")) as api:
        core, rbac = client.CoreV1Api(api), client.RbacAuthorizationV1Api(api)
        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"]}
        named = {"metadata": {"name": "robot"}}
        await core.create_namespaced_service_account(namespace, named)
        await rbac.create_namespaced_role(namespace, named | {"rules": [rule]})
        subject = {"kind": "ServiceAccount", "name": "robot", "namespace": namespace}
        binding = {"subjects": [subject], "roleRef": {"kind": "Role", "name": "robot"}}
        await rbac.create_namespaced_role_binding(namespace, named | binding)
        issue = core.create_namespaced_service_account_token
        request = {"spec": {"audiences": []}}
        old, new = [(await issue("robot", namespace, request)).status.token for _ in range(2)]
    assert old != new

    async def is_allowed():
        try:
            return await library.read(namespace, token=old)
        except library.client.ApiException:
            return False

    await until(is_allowed)
    install()
    await library.warm(namespace, token=old)
    assert await library.is_hit(namespace, token=new)
    assert lists() == len(kcache.statistics().informers) == 1


async def test_a_cache_outlives_the_token_that_started_it(install, on_fake, fake_apiserver):
    install()
    old, new = issue_tokens(fake_apiserver, 2)
    await on_fake.write("default", token=old)
    await on_fake.warm("default", token=old)
    await until(lambda: any(r.status for r in fake_apiserver.requests.matching(path=REVIEWS)))
    fake_apiserver.faults.reject_token(old)
    assert await on_fake.is_hit("default", token=new)
    await until(lambda: fake_apiserver.watches)
    fake_apiserver.faults.end_watches()
    await until(lambda: [watch.token for watch in fake_apiserver.watches] == [new])
    assert lists() == 1
    assert reviews(fake_apiserver) == [old, new]


async def test_a_revoked_token_loses_its_cached_answers(
    install, on_fake, fake_apiserver, monkeypatch
):
    install()
    refused, superseded, newest = issue_tokens(fake_apiserver, 3)
    await on_fake.write("default", token=refused)
    for token in (refused, superseded, newest):
        await on_fake.warm("default", token=token)

    fake_apiserver.faults.reject_token(refused)
    with pytest.raises(on_fake.client.ApiException):
        await on_fake.write("default", "b", token=refused)
    assert await on_fake.refusal("default", token=refused) == 401

    fake_apiserver.faults.reject_token(superseded)
    real = clock.now
    monkeypatch.setattr(users, "clock", type("Later", (), {"now": lambda: real() + 301}))
    assert await on_fake.refusal("default", token=superseded) == 401
    assert await on_fake.is_hit("default", token=newest)


@pytest.mark.parametrize("status", [404, 500])
async def test_nothing_is_shared_when_the_server_does_not_say_who_asks(
    install, on_fake, fake_apiserver, status
):
    fake_apiserver.faults.respond(status, path=REVIEWS, times=None)
    install()
    await on_fake.write("default")
    await on_fake.warm("default")
    assert [await on_fake.refusal("default", token="alice") for _ in range(10)] == [403] * 10
    assert reviews(fake_apiserver).count("alice") == 1


async def test_a_short_script_makes_no_request_of_kcaches(install, on_fake, fake_apiserver):
    install()
    (other,) = issue_tokens(fake_apiserver, 1)
    await on_fake.write("default")
    for token in ("admin", other, other, other):
        await on_fake.read("default", token=token)
    assert [each.verb for each in fake_apiserver.requests] == ["create"] + ["get"] * 4


async def test_a_token_for_each_call_costs_nothing_extra(install, on_fake, fake_apiserver):
    install()
    await on_fake.write("default")
    for token in issue_tokens(fake_apiserver, 20):
        await on_fake.read("default", token=token)
    assert [each.verb for each in fake_apiserver.requests] == ["create"] + ["get"] * 20


async def test_tasks_with_a_token_each_share_one_cache(install, on_fake, fake_apiserver):
    await on_fake.write("default")
    install(cache=["configmaps"])
    tokens = issue_tokens(fake_apiserver, 20)
    await asyncio.gather(*(on_fake.warm("default", token=token) for token in tokens))
    assert lists() == len(kcache.statistics().informers) == 1
    assert sorted(reviews(fake_apiserver)) == sorted(tokens)


async def test_only_so_many_users_get_caches(install, on_fake, fake_apiserver, monkeypatch):
    monkeypatch.setattr(engines, "_MOST_USERS", 3)
    fake_apiserver.faults.respond(404, path=REVIEWS, times=None)
    await on_fake.write("default")
    install(cache=["configmaps"])
    for token in issue_tokens(fake_apiserver, 8):
        assert (await on_fake.read("default", token=token)).data == {"value": "1"}
    assert len(kcache.statistics().informers) == 3
