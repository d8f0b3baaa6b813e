"""Turns a kubeconfig's cluster and user into a Configuration's settings."""

from __future__ import annotations

import base64
import difflib
import ipaddress
import os
from contextlib import suppress
from urllib.parse import quote

from yarl import URL

from kcache.transport.configuration.entries import Entry
from kcache.transport.configuration.loaded import LoadedConfiguration
from kcache.transport.configuration.pem import PemFile, authority_problem, key_pair_problem
from kcache.transport.configuration.plugin import Plugin
from kcache.transport.configuration.sources import Expiring, TokenFile, token_problem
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


def configure(cluster: Entry, user: Entry, plugin_timeout: float) -> LoadedConfiguration:
    _warn_of_misspellings(cluster, _CLUSTER_FIELDS.split())
    _warn_of_misspellings(user, _USER_FIELDS.split())
    server = _url(cluster, "server")
    if server.user or server.password:
        raise cluster.error("server must not hold a user name or password")
    host = str(server.with_query(None).with_fragment(None)).rstrip("/")
    if not server.query_string and not server.fragment:
        host = cluster.text("server").strip().rstrip("/")  # As written, default port and all.
    configuration = LoadedConfiguration(host)
    _set_route(configuration, cluster, server)
    _set_trust(configuration, cluster)
    _set_key_pair(configuration, user)
    has_token = _set_token(configuration, user)
    if user.has("auth-provider"):
        raise user.error(
            f"the auth-provider {user.child('auth-provider').text('name')!r} is not supported, as"
            " renewing its token means rewriting the kubeconfig; use the exec plugin that replaces"
            " it (kubelogin for oidc and azure, gke-gcloud-auth-plugin for gcp), or load this file"
            " with kubernetes_asyncio.config.load_kube_config"
        )
    # As in kubectl, a plugin is not run for a user who has other credentials.
    if user.has("exec") and not has_token and not configuration.cert_file:
        configuration._source = Expiring(Plugin(user, cluster, plugin_timeout).run)
        has_token = True
    if has_token and server.scheme == "http" and not _is_loopback(server):
        _log.warning("credentials will be sent unencrypted", server=host)
    configuration._impersonation = _impersonation(user)
    return configuration


def _warn_of_misspellings(entry: Entry, known: list[str]) -> None:
    """Unknown fields are ignored, as by kubectl, which for `token-file` means no credentials."""
    for name in entry.fields.keys() - set(known):
        # The field itself is not quoted: a missing space makes a token part of its name.
        for meant in difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.8):
            _log.warning("ignoring a field that looks misspelled", entry=entry.where, meant=meant)


def _url(cluster: Entry, name: str) -> URL:
    text = cluster.text(name).strip()
    if not text:
        raise cluster.error(f"{name} is not set")
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port and " " not in text:
            return url
    if text.startswith("socks"):
        raise cluster.error(f"{name} names a SOCKS proxy, which aiohttp cannot use")
    raise cluster.error(f"{name} must be a URL like https://host:port or http://host:port")


def _set_route(configuration: LoadedConfiguration, cluster: Entry, server: URL) -> None:
    if cluster.has("proxy-url"):
        proxy = _url(cluster, "proxy-url")
        # The password goes in a header, because aiohttp's errors quote the proxy's URL.
        configuration.proxy = str(proxy.with_user(None))
        if proxy.user or proxy.password:
            login = _basic(proxy.user or "", proxy.password or "")
            # aiohttp renames this one to Proxy-Authorization, for tunnels and plain requests.
            configuration.proxy_headers = {"Authorization": login}
    elif _is_loopback(server) or _in_no_proxy_range(server):
        # kubectl goes straight to these, where aiohttp would obey HTTPS_PROXY.
        configuration.trust_env = False


def _is_loopback(server: URL) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(server.host or "").is_loopback
    return server.host == "localhost"


def _in_no_proxy_range(server: URL) -> bool:
    for item in (os.environ.get("NO_PROXY") or os.environ.get("no_proxy") or "").split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(item.strip(), strict=False)
            if ipaddress.ip_address(server.host or "") in network:
                return True
    return False


def _set_trust(configuration: LoadedConfiguration, cluster: Entry) -> None:
    configuration.tls_server_name = cluster.text("tls-server-name") or None
    configuration.verify_ssl = not cluster.flag("insecure-skip-tls-verify")
    # Python 3.13 refuses the authorities of many older clusters, which kubectl accepts.
    configuration.disable_strict_ssl_verification = True
    if _has_either(cluster, "certificate-authority"):
        if not configuration.verify_ssl:
            raise cluster.error(
                "insecure-skip-tls-verify and a certificate-authority are both set; keep one"
            )
        content = cluster.read("certificate-authority")
        configuration.ssl_ca_cert = cluster.path("certificate-authority") or PemFile(content)
        if problem := authority_problem(configuration.ssl_ca_cert):
            name = cluster.path("certificate-authority")
            raise cluster.error(f"certificate-authority{f' {name}' if name else '-data'} {problem}")


def _set_key_pair(configuration: LoadedConfiguration, user: Entry) -> None:
    names = ("client-certificate", "client-key")
    present = [_has_either(user, name) for name in names]
    # kubectl ignores a stray key, and so do we unless that would leave the user anonymous.
    has_other = any(map(user.has, ("token", "tokenFile", "username", "exec")))
    if not present[0] and (has_other or not present[1]):
        return
    if not all(present):
        raise user.error("client-certificate and client-key (or their -data) must come together")
    contents = [user.read(name) for name in names]
    inline = [part for name, part in zip(names, contents, strict=True) if not user.has(name)]
    held = PemFile(b"\n".join(inline)) if inline else ""
    # Files keep their own paths, so that their rotation is noticed.
    certificate, key = (user.path(name) or held for name in names)
    if problem := key_pair_problem(certificate, key):
        raise user.error(problem)
    configuration.cert_file, configuration.key_file = certificate, key


def _set_token(configuration: LoadedConfiguration, user: Entry) -> bool:
    token = user.text("token").strip()
    if user.has("token") and (problem := token_problem(token)):
        raise user.error(f"token {problem}")
    if user.has("username") or user.has("password"):
        if token or user.has("tokenFile"):
            raise user.error("a token and a username or password are both set; keep one")
        configuration.api_key["BearerToken"] = _basic(user.text("username"), user.text("password"))
    elif user.has("tokenFile"):
        configuration._source = TokenFile(user.path("tokenFile"), user.where, token)
    elif token:
        configuration.api_key["BearerToken"] = f"Bearer {token}"
    else:
        return False
    return True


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


def _basic(name: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()
