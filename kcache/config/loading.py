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

# A token argument replaces the user's other fields. As in kubectl, a token file still wins.
_KEPT_BESIDE_TOKEN = ("as", "as-groups", "as-uid", "as-user-extra", "tokenFile")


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
    choice = _choose(
        kubeconfig,
        context,
        overrides,
        account,
        has_server=bool(cluster_overrides.get("server")),
        has_token=bool(user_overrides.get("token")),
        has_certificate=bool(user_overrides.get("client-certificate")),
    )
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
    has_token: bool,
    has_certificate: bool,
) -> _Choice:
    kubeconfig = Kubeconfig(source)
    name = context or kubeconfig.current_context
    nothing = Entry("load_configuration", {}, "")
    entry = _with(kubeconfig.find("context", name) if name else nothing, overrides)
    namespace = entry.text("namespace")
    if entry.has("cluster") or has_server:

        def find(kind: str, *, is_needed: bool) -> Entry:
            """A context may name an entry that is missing, if nothing is needed from that."""
            wanted = entry.text(kind)
            if wanted and (is_needed or kind in overrides or wanted in kubeconfig.entries[kind]):
                return kubeconfig.find(kind, wanted, entry)
            return nothing

        cluster = find("cluster", is_needed=not has_server)
        is_plain = cluster.has("server") and "https://" not in cluster.text("server").lower()
        user = find("user", is_needed=not (has_token or has_certificate or is_plain))
        return _Choice(cluster, user, namespace, name or None)
    # What the caller asked for by name is never replaced by the cluster that it happens to run in.
    may_fall_back = source is None and not context and "user" not in overrides
    if may_fall_back and (choice := _service_account(account, namespace)):
        if has_token:
            choice = replace(choice, user=nothing)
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
        # A certificate goes too, since the server would prefer it to the token.
        user = replace(user, fields={name: user.fields.get(name) for name in _KEPT_BESIDE_TOKEN})
        if user.has("tokenFile"):
            _log.warning("the user's tokenFile wins over the token given", entry=user.where)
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
