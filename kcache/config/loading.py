"""Chooses the cluster, user and namespace: from a kubeconfig, or from the pod's service account."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kcache.config.entries import Entry, read_file
from kcache.config.kubeconfig import Kubeconfig, KubeconfigSource
from kcache.config.settings import Settings, read_settings
from kcache.errors import ConfigurationError
from kcache.util.log import get_logger

_log = get_logger(__name__)

_IMPERSONATION = ("as", "as-groups", "as-uid", "as-user-extra")


class ServiceAccount(NamedTuple):
    """Where a pod's own credentials are mounted."""

    token_file: str
    authority_file: str


def load_settings(
    kubeconfig: KubeconfigSource,
    *,
    context: str | None,
    context_overrides: dict[str, Any],
    cluster_overrides: dict[str, Any],
    user_overrides: dict[str, Any],
    plugin_timeout: float,
    account: ServiceAccount,
) -> Settings:
    """Blocks while it reads files. The overrides are fields of a kubeconfig; None keeps one."""
    if not 0 < plugin_timeout < math.inf:
        raise ValueError(f"plugin_timeout must be positive and finite, not {plugin_timeout!r}")
    # An unset environment variable often arrives as "". It must not pick another cluster or user.
    for name, value in (
        ("context", context),
        ("cluster", context_overrides.get("cluster")),
        ("user", context_overrides.get("user")),
        ("client_certificate", user_overrides.get("client-certificate")),
        ("server", cluster_overrides.get("server")),
        ("token", user_overrides.get("token")),
        ("impersonate_user", user_overrides.get("as")),
    ):
        if value == "":
            raise ConfigurationError(f"{name} is empty; pass None to keep what is configured")
    overrides = {name: value for name, value in context_overrides.items() if value}
    has_server = bool(cluster_overrides.get("server"))
    choice = _choose(kubeconfig, context, overrides, account, has_server=has_server)
    settings = read_settings(
        _override_cluster(choice.cluster, _given(cluster_overrides)),
        _override_user(choice.user, _given(user_overrides)),
        plugin_timeout,
    )
    return replace(settings, namespace=choice.namespace or "default", context=choice.context)


@dataclass(frozen=True)
class _Choice:
    """The entries of a kubeconfig that a context selects."""

    cluster: Entry
    user: Entry
    namespace: str
    context: str | None = None


def _choose(
    source: KubeconfigSource,
    context: str | None,
    overrides: dict[str, Any],
    account: ServiceAccount,
    *,
    has_server: bool,
) -> _Choice:
    kubeconfig = Kubeconfig(source)
    name = context or kubeconfig.current_context
    nothing = Entry("load_configuration", {}, "")
    entry = _with(kubeconfig.find("context", name) if name else nothing, overrides)
    namespace = entry.text("namespace")
    if entry.has("cluster") or has_server:
        cluster, user = (
            kubeconfig.find(kind, entry.text(kind), entry) if entry.has(kind) else nothing
            for kind in ("cluster", "user")
        )
        return _Choice(cluster, user, namespace, name or None)
    # What the caller asked for by name is never replaced by the cluster that it happens to run in.
    may_fall_back = source is None and not context and "user" not in overrides
    if may_fall_back and (choice := _service_account(account, namespace)):
        if os.environ.get("KUBECONFIG"):
            _log.warning("using the service account: no cluster is selected", by=kubeconfig.origin)
        return choice
    if name:
        raise entry.error("cluster is not set")
    if kubeconfig.entries["context"]:
        raise ConfigurationError(
            f"no current-context is set in {kubeconfig.origin}; pass context=..."
            f" ({kubeconfig.choices('context')})"
        )
    outside = ", and KUBERNETES_SERVICE_HOST and _PORT are not set as they are in a pod"
    raise ConfigurationError(
        f"no context was found in {kubeconfig.origin}{outside if may_fall_back else ''}"
    )


def _service_account(account: ServiceAccount, namespace: str) -> _Choice | None:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT")
    if not host or not port:
        return None
    folder = os.path.dirname(account.token_file)
    namespace = namespace or os.environ.get("POD_NAMESPACE", "")
    with suppress(OSError, UnicodeError):
        namespace = namespace or read_file(os.path.join(folder, "namespace")).decode().strip()
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": account.authority_file,
    }
    where = "the pod's service account"
    user = {"tokenFile": account.token_file}
    return _Choice(Entry(where, cluster, folder), Entry(where, user, folder), namespace)


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in overrides.items() if value is not None}


def _override_cluster(cluster: Entry, overrides: dict[str, Any]) -> Entry:
    if authority := overrides.get("certificate-authority"):
        overrides["certificate-authority"] = _callers_path("certificate_authority", authority)
    if overrides.get("insecure-skip-tls-verify") or authority:
        trust = ("insecure-skip-tls-verify", "certificate-authority", "certificate-authority-data")
        cluster = cluster.changed(dict.fromkeys(trust))
    if "server" in overrides:  # The name belonged to the other server.
        cluster = cluster.changed({"tls-server-name": None})
    return _with(cluster, overrides)


def _override_user(user: Entry, overrides: dict[str, Any]) -> Entry:
    if "token" in overrides:
        # Every other credential goes, since the server would prefer a certificate to the token.
        user = replace(user, fields={name: user.fields.get(name) for name in _IMPERSONATION})
    if "as" in overrides:
        user = user.changed(dict.fromkeys(_IMPERSONATION))
    for name in overrides.keys() & {"client-certificate", "client-key"}:
        overrides[name] = _callers_path(name.replace("-", "_"), overrides[name])
        user = user.changed({f"{name}-data": None})
    return _with(user, overrides)


def _callers_path(argument: str, path: Any) -> str:
    """A path that the caller gives starts from the working folder, not from the kubeconfig's."""
    return Entry("load_configuration", {argument: path}, os.getcwd()).path(argument)


def _with(entry: Entry, overrides: dict[str, Any]) -> Entry:
    if not overrides:
        return entry
    where = f"{entry.where} (with {', '.join(overrides)} overridden)"
    return replace(entry.changed(overrides), where=where)
