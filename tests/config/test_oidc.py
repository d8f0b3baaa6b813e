"""The `oidc` auth-provider, against an issuer on loopback."""

import base64
import json
import stat
import time

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from kcache import ApiClient, ConfigurationError, load_configuration
from tests.config.support import SECRET, credential_headers, kubeconfig, whoami, whole_report, write


def id_token(seconds_left):
    claims = json.dumps({"exp": int(time.time()) + seconds_left}).encode()
    return f"header.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.signature"


class Issuer:
    """Accepts each refresh token once."""

    def __init__(self):
        self.refresh_token = SECRET
        self.id_token = id_token(3600)
        self.renewals = 0
        self.takes_basic_login = True
        self.reply = None

    def user(self, token, **fields):
        config = {"idp-issuer-url": self.url, "client-id": "cli", "client-secret": "s p"}
        config |= {"id-token": token, "refresh-token": SECRET} | fields
        return {"auth-provider": {"name": "oidc", "config": config}}

    async def describe(self, request):
        return web.json_response({"token_endpoint": f"{self.url}/token"})

    async def renew(self, request):
        form = await request.post()
        if self.takes_basic_login:
            login = base64.b64encode(b"cli:s+p").decode()
            is_known = request.headers.get("Authorization") == f"Basic {login}"
        else:
            is_known = (form.get("client_id"), form.get("client_secret")) == ("cli", "s p")
        if not is_known or form["refresh_token"] != self.refresh_token:
            return web.json_response({"error": "invalid_grant", "sent": dict(form)}, status=400)
        self.renewals += 1
        self.refresh_token = f"refresh-{self.renewals}"
        tokens = {"id_token": self.id_token, "refresh_token": self.refresh_token}
        return web.Response(text=json.dumps(tokens) if self.reply is None else self.reply)


@pytest.fixture
async def issuer():
    issuer, app = Issuer(), web.Application()
    app.router.add_get("/.well-known/openid-configuration", issuer.describe)
    app.router.add_post("/token", issuer.renew)
    async with TestServer(app, host="127.0.0.1") as server:
        issuer.url = str(server.make_url("")).rstrip("/")
        yield issuer


async def token_of(configuration):
    return (await credential_headers(configuration))["authorization"].removeprefix("Bearer ")


async def test_a_valid_token_is_sent_as_it_is(issuer, witness):
    token = id_token(600)
    async with ApiClient(await load_configuration(witness.kubeconfig(issuer.user(token)))) as api:
        assert (await whoami(api))["token"] == token
    assert issuer.renewals == 0


@pytest.mark.parametrize("takes_basic_login", [True, False])
@pytest.mark.parametrize("old", [id_token(-1), "not-a-jwt", None], ids=["expired", "bad", "none"])
async def test_a_token_is_renewed(issuer, old, takes_basic_login):
    issuer.takes_basic_login = takes_basic_login
    loaded = await load_configuration(kubeconfig(user=issuer.user(old)))
    assert (await token_of(loaded), issuer.renewals) == (issuer.id_token, 1)


async def test_new_tokens_are_saved_for_kubectl_and_all_else_is_kept(issuer, tmp_path):
    old = id_token(-1)
    text = "# My clusters.\n" + yaml.safe_dump(kubeconfig(user=issuer.user(old)))
    path = write(tmp_path / "kube/real", text)
    path.chmod(0o600)
    (link := tmp_path / "kube/config").symlink_to(path)
    await load_configuration(link)
    assert link.read_text() == text.replace(old, issuer.id_token).replace(SECRET, "refresh-1")
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)
    assert sorted(each.name for each in path.parent.iterdir()) == ["config", "real"]


async def test_a_kubeconfig_that_kubectl_has_locked_is_left_alone(issuer, tmp_path, caplog):
    path = write(tmp_path / "config", kubeconfig(user=issuer.user(id_token(-1))))
    before, lock = path.read_text(), write(tmp_path / "config.lock", "")
    assert await token_of(await load_configuration(path)) == issuer.id_token
    assert (path.read_text(), lock.exists()) == (before, True)
    assert "cannot save the renewed tokens" in caplog.text


async def test_tokens_that_kubectl_has_renewed_are_used(issuer, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("kcache.config.oidc.time", clock)
    path = write(tmp_path / "config", kubeconfig(user=issuer.user(id_token(600))))
    loaded = await load_configuration(path)
    write(path, kubeconfig(user=issuer.user(newer := id_token(1200))))
    clock.now += 700
    assert (await token_of(loaded), issuer.renewals) == (newer, 0)
    clock.now += 700
    assert (await token_of(loaded), issuer.renewals) == (issuer.id_token, 1)


@pytest.mark.parametrize(
    ("fields", "reply", "message"),
    [
        ({"refresh-token": None}, None, "expired, and there is no refresh-token"),
        ({"client-secret": "wrong"}, None, "it answered 400; log in again"),
        ({}, "{}", "gave no id_token"),
        ({}, json.dumps({"id_token": f"{SECRET}\nx"}), "id-token holds a line break"),
        ({"idp-issuer-url": "not a URL"}, None, "its URL or its reply is malformed"),
    ],
)
async def test_a_failed_renewal_says_why_and_quotes_no_token(issuer, fields, reply, message):
    issuer.reply = reply
    with pytest.raises(ConfigurationError, match=message) as caught:
        await load_configuration(kubeconfig(user=issuer.user(id_token(-1), **fields)))
    assert SECRET not in whole_report(caught.value)
