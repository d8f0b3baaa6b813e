"""HTTPS_PROXY, HTTP_PROXY and NO_PROXY mean what they mean to kubectl."""

import base64

import pytest
from kubernetes_asyncio import client, stream

import kcache
from kcache.config.proxies import proxy_from_environment
from tests.config.support import SECRET, Witness, execute, tunnel_proxy, watcher, whoami

# Only ever told to a test's own proxy, which leads to the witness whatever it is asked for.
NAME = "api.cluster.invalid"


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("", "https://api.corp.invalid", False),
        ("", "https://localhost:6443", True),
        ("", "https://127.0.0.2", True),
        ("", "https://[::1]:6443", True),
        ("*", "https://api.corp.invalid", True),
        ("other.invalid, CORP.invalid", "https://api.corp.invalid", True),
        ("corp.invalid", "https://corp.invalid", True),
        ("corp.invalid", "https://mycorp.invalid", False),
        (".corp.invalid", "https://corp.invalid", False),
        ("*.corp.invalid", "https://api.corp.invalid", True),
        ("corp.invalid:6443", "https://corp.invalid:6443", True),
        ("corp.invalid:6443", "https://corp.invalid", False),
        ("corp.invalid:443", "wss://corp.invalid", True),
        ("192.0.2.0/24", "https://192.0.2.7:6443", True),
        ("192.0.2.0/25", "https://192.0.2.200", False),
        ("192.0.2.0/24", "https://api.corp.invalid", False),
        ("192.0.2.7:6443", "https://192.0.2.7:6443", True),
        ("2001:db8::/32", "https://[2001:db8::1]", True),
        ("[2001:db8::1]:443", "https://[2001:db8::1]", True),
        ("[2001:db8::1]:80", "https://[2001:db8::1]", False),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_from_environment(url) is None) == is_direct


def test_which_variable_counts(monkeypatch):
    monkeypatch.setenv("http_proxy", "127.0.0.1:1")
    assert proxy_from_environment(f"https://{NAME}") is None
    assert proxy_from_environment(f"http://{NAME}").url == "http://127.0.0.1:1"
    monkeypatch.setenv("https_proxy", "127.0.0.1:2")
    monkeypatch.setenv("HTTPS_PROXY", "https://127.0.0.1:3/")
    assert proxy_from_environment(f"wss://{NAME}").url == "https://127.0.0.1:3"


@pytest.mark.parametrize(
    ("value", "message"),
    [(f"socks5://me:{SECRET}@127.0.0.1:1", "SOCKS"), (f"http://me:{SECRET}@:x", "must be a URL")],
)
def test_a_bad_variable_is_named_and_not_quoted(monkeypatch, value, message):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(kcache.ConfigurationError, match=f"HTTPS_PROXY .*{message}") as caught:
        proxy_from_environment(f"https://{NAME}")
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("source", ["variable", "kubeconfig"])
async def test_requests_watches_and_exec_take_one_proxy(authority, monkeypatch, source):
    async with (
        Witness(authority, "proxied", f"DNS:{NAME}") as witness,
        tunnel_proxy(witness.port) as (address, heads),
    ):
        url, cluster = f"http://me:pass@{address}", {"server": f"https://{NAME}"}
        monkeypatch.setenv("HTTPS_PROXY", url if source == "variable" else "socks5://unusable")
        cluster["proxy-url"] = url if source == "kubeconfig" else None
        loaded = await kcache.load_configuration(witness.kubeconfig({"token": "t"}, **cluster))
        async with kcache.ApiClient(loaded, cache=None) as api, kcache.WsApiClient(loaded) as ws:
            await whoami(api)
            await watcher(api)
            await execute(ws)
    assert [seen["token"] for seen in witness.seen] == ["t"] * 3
    assert not any("Proxy-Authorization" in headers for headers in witness.headers)
    for head in heads:
        assert head.startswith(f"CONNECT {NAME}:443 ")
        assert f"Proxy-Authorization: Basic {base64.b64encode(b'me:pass').decode()}" in head
        assert "Bearer" not in head


async def test_a_server_on_loopback_is_reached_directly(witness, monkeypatch):
    async with tunnel_proxy(witness.port) as (address, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{address}")
        configuration = client.Configuration(host=witness.url)
        configuration.ssl_ca_cert = str(witness.authority.certificate)
        async with kcache.ApiClient(configuration) as api:
            assert (await whoami(api))["status"] == 200
    assert heads == []


async def test_install_gives_the_stock_exec_the_proxy(witness):
    async with tunnel_proxy(witness.port) as (address, heads):
        loaded = await kcache.load_configuration(
            witness.kubeconfig(), proxy_url=f"http://{address}"
        )
        kcache.install(discovery_cache=None)
        try:
            async with stream.WsApiClient(loaded) as sockets:
                await execute(sockets)
        finally:
            kcache.uninstall()
    assert len(heads) == 1
