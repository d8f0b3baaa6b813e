"""Turns a kubeconfig's cluster and user into settings that suit any client library."""

from __future__ import annotations

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import SplitResult, quote, urlsplit

from kcache.config.entries import Entry
from kcache.config.oidc import OidcProvider
from kcache.config.pem import PemFile, authority_problem, key_pair_problem
from kcache.config.plugin import Plugin
from kcache.config.proxies import (
    SOCKS_SCHEMES,
    Proxy,
    basic_login,
    bypasses_proxy,
    is_loopback,
    parse_url,
    proxy_from_environment,
)
from kcache.config.sources import Expiring, Source, TokenFile, token_problem
from kcache.errors import ConfigurationError
from kcache.util.log import get_logger

_log = get_logger(__name__)

_CLUSTER_FIELDS = (
    "server tls-server-name insecure-skip-tls-verify certificate-authority"
    " certificate-authority-data proxy-url disable-compression extensions"
)
_USER_FIELDS = (
    "token tokenFile username password client-certificate client-certificate-data client-key"
    " client-key-data exec auth-provider as as-uid as-groups as-user-extra extensions"
)
_CREDENTIALS = ("token", "tokenFile", "username", "password", "exec", "auth-provider")


@dataclass(frozen=True, kw_only=True, repr=False)  # No repr: it holds credentials.
class Settings:
    """How to reach one cluster, and as whom."""

    host: str
    proxy: Proxy | None
    bypasses_proxy: bool
    """Whether the server is exempt from the environment's proxy."""
    compression: bool
    verify: bool
    tls_server_name: str | None
    authority: str | None
    """The path of the certificates to trust."""
    key_pair: tuple[str, str] | None
    """The paths of the client's certificate and key."""
    authorization: str | None
    """The value of that header, if it never changes."""
    source: Source
    """Gives the credentials that do change."""
    impersonation: tuple[tuple[str, str], ...]
    """Headers, as pairs since a name repeats for each group."""
    namespace: str = "default"
    context: str | None = None


def read_settings(cluster: Entry, user: Entry, plugin_timeout: float) -> Settings:
    _warn_of_misspellings(cluster, _CLUSTER_FIELDS.split())
    _warn_of_misspellings(user, _USER_FIELDS.split())
    if cluster.has("server") and "://" not in cluster.text("server"):
        cluster = cluster.changed({"server": f"http://{cluster.text('server').strip()}"})
    server = _url(cluster, "server")
    if server.username or server.password:
        raise cluster.error("server must not hold a user name or password")
    host = re.split("[?#]", cluster.text("server").strip())[0].rstrip("/")
    proxy = _proxy(cluster, host)
    impersonation = _impersonation(user)
    if not _is_private(server, proxy) and any(map(user.has, _CREDENTIALS)):
        _log.warning("sending no credentials, since the connection is unencrypted", server=host)
        user = replace(user, fields={})
    authority, key_pair, authorization = _authority(cluster), _key_pair(user), _authorization(user)
    source = _source(cluster, user, plugin_timeout, has_other=bool(authorization or key_pair))
    return Settings(
        host=host,
        proxy=proxy,
        bypasses_proxy=proxy is None and bypasses_proxy(server),
        compression=not cluster.flag("disable-compression"),
        verify=not cluster.flag("insecure-skip-tls-verify"),
        tls_server_name=cluster.text("tls-server-name") or None,
        authority=authority,
        key_pair=key_pair,
        authorization=authorization,
        source=source or Source(),
        impersonation=impersonation,
    )


def _proxy(cluster: Entry, host: str) -> Proxy | None:
    if cluster.has("proxy-url"):
        return Proxy.of(_url(cluster, "proxy-url", socks=True))
    # The environment's HTTP proxy is chosen for each request. A SOCKS one shapes the connector.
    with suppress(ConfigurationError):
        if (proxy := proxy_from_environment(host, socks=True)) and proxy.url.startswith(
            SOCKS_SCHEMES
        ):
            return proxy
    return None


def _is_private(server: SplitResult, proxy: Proxy | None) -> bool:
    """Whether requests are encrypted, or else never leave this machine."""
    hops = [server, urlsplit(proxy.url)] if proxy else [server]
    return server.scheme == "https" or all(map(is_loopback, hops))


def _warn_of_misspellings(entry: Entry, known: list[str]) -> None:
    """Unknown fields are ignored, as by kubectl, which for `token-file` means no credentials."""
    for name in entry.fields.keys() - set(known):
        # The field itself is not quoted: a missing space makes a token part of its name.
        for meant in difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.8):
            _log.warning("ignoring a field that looks misspelled", entry=entry.where, meant=meant)


def _url(cluster: Entry, name: str, *, socks: bool = False) -> SplitResult:
    text = cluster.text(name).strip()
    if not text:
        raise cluster.error(f"{name} is not set")
    try:
        return parse_url(text, socks=socks)
    except ValueError as error:
        problem = f"{name} {error}"
    raise cluster.error(problem)


def _authority(cluster: Entry) -> str | None:
    if not _has_either(cluster, "certificate-authority"):
        return None
    if cluster.flag("insecure-skip-tls-verify"):
        raise cluster.error(
            "insecure-skip-tls-verify and a certificate-authority are both set; keep one"
        )
    content, name = cluster.read("certificate-authority"), cluster.path("certificate-authority")
    path = name or PemFile(content)
    if problem := authority_problem(path):
        raise cluster.error(f"certificate-authority{f' {name}' if name else '-data'} {problem}")
    return path


def _key_pair(user: Entry) -> tuple[str, str] | None:
    names = ("client-certificate", "client-key")
    present = [_has_either(user, name) for name in names]
    # kubectl ignores a stray key, and so do we unless that would leave the user anonymous.
    has_other = any(map(user.has, ("token", "tokenFile", "username", "exec")))
    if not present[0] and (has_other or not present[1]):
        return None
    if not all(present):
        raise user.error("client-certificate and client-key (or their -data) must come together")
    contents = [user.read(name) for name in names]
    inline = [part for name, part in zip(names, contents, strict=True) if not user.has(name)]
    held = PemFile(b"\n".join(inline)) if inline else ""
    # Files keep their own paths, so that their rotation is noticed.
    certificate, key = (user.path(name) or held for name in names)
    if problem := key_pair_problem(certificate, key):
        raise user.error(problem)
    return certificate, key


def _authorization(user: Entry) -> str | None:
    token = user.text("token").strip()
    if user.has("token") and (problem := token_problem(token)):
        raise user.error(f"token {problem}")
    if user.has("username") or user.has("password"):
        if token or user.has("tokenFile"):
            raise user.error("a token and a username or password are both set; keep one")
        return basic_login(user.text("username"), user.text("password"))
    return f"Bearer {token}" if token and not user.has("tokenFile") else None


def _source(cluster: Entry, user: Entry, timeout: float, *, has_other: bool) -> Source | None:
    if user.has("auth-provider") and user.has("exec"):
        raise user.error("auth-provider and exec are both set; keep one")
    if user.has("tokenFile"):
        return TokenFile(user.path("tokenFile"), user.where, user.text("token").strip())
    # As in kubectl, a token wins over a provider's, and any other credential over a plugin.
    if user.has("auth-provider") and not _authorization(user):
        return Expiring(OidcProvider(user, timeout).fetch)
    if user.has("exec") and not has_other:
        return Expiring(Plugin(user, cluster, timeout).run)
    return None


def _impersonation(user: Entry) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-Uid", user.text("as-uid"))] if user.has("as-uid") else []
    headers += [("Impersonate-Group", group) for group in user.texts("as-groups")]
    extra = user.child("as-user-extra")
    for key in extra.fields:
        name = f"Impersonate-Extra-{quote(str(key), safe='')}"
        headers += [(name, value) for value in extra.texts(key)]
    if user.has("as"):
        headers.insert(0, ("Impersonate-User", user.text("as")))
    elif headers:
        raise user.error("impersonating groups, a uid or extras needs a user to impersonate (as)")
    if not all(value.strip() and value.isprintable() for _, value in headers):
        raise user.error("a name to impersonate is blank, or holds a control character")
    return tuple(headers)


def _has_either(entry: Entry, name: str) -> bool:
    return entry.has(name) or entry.has(f"{name}-data")
