"""Chooses the cluster, user and namespace: from a kubeconfig, or from the pod's service account."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kubernetes_asyncio.config import incluster_config

from kcache.errors import ConfigurationError
from kcache.transport.configuration.entries import Entry, read_file
from kcache.transport.configuration.kubeconfig import Kubeconfig, KubeconfigSource
from kcache.transport.configuration.loaded import LoadedConfiguration
from kcache.transport.configuration.settings import configure
from kcache.util.log import get_logger

_log = get_logger(__name__)

_IMPERSONATION = ("as", "as-groups", "as-uid", "as-user-extra")


async def load_configuration(
    kubeconfig: KubeconfigSource = None,
    *,
    context: str | None = None,
    namespace: str | None = None,
    server: str | None = None,
    certificate_authority: str | os.PathLike[str] | None = None,
    insecure_skip_tls_verify: bool | None = None,
    tls_server_name: str | None = None,
    proxy_url: str | None = None,
    token: str | None = None,
    impersonate_user: str | None = None,
    impersonate_groups: Sequence[str] | None = None,
    plugin_timeout: float = 60,
) -> LoadedConfiguration:
    """A kubernetes-asyncio Configuration whose credentials stay fresh. No global is changed.

    `kubeconfig` is a path or a parsed kubeconfig. Without it, the files in KUBECONFIG are used,
    or else ~/.kube/config; if they select no cluster, the pod's service account is. The other
    arguments override what was found, and `plugin_timeout` bounds each run of an exec plugin.
    The result also has `namespace` and `context`. Raises ConfigurationError.
    """
    if not 0 < plugin_timeout < math.inf:
        raise ValueError(f"plugin_timeout must be positive and finite, not {plugin_timeout!r}")
    cluster_overrides = {
        "server": server,
        "certificate-authority": certificate_authority,
        "insecure-skip-tls-verify": insecure_skip_tls_verify,
        "tls-server-name": tls_server_name,
        "proxy-url": proxy_url,
    }
    user_overrides = {"token": token, "as": impersonate_user, "as-groups": impersonate_groups}
    # An unset environment variable often arrives as "". It must not pick another cluster or user.
    for name, value in (
        ("context", context),
        ("server", server),
        ("token", token),
        ("impersonate_user", impersonate_user),
    ):
        if value == "":
            raise ConfigurationError(f"{name} is empty; pass None to keep what is configured")

    def load() -> LoadedConfiguration:
        choice = _choose(kubeconfig, context, has_server=bool(server))
        configuration = configure(
            _override_cluster(choice.cluster, _given(cluster_overrides)),
            _override_user(choice.user, _given(user_overrides)),
            plugin_timeout,
        )
        configuration.namespace = namespace or choice.namespace or "default"
        configuration.context = choice.context
        return configuration

    configuration = await asyncio.to_thread(load)
    # A plugin runs now: its failure shows at once, and a client needs its certificate to start.
    await configuration._refresh()
    return configuration


@dataclass(frozen=True)
class _Choice:
    cluster: Entry
    user: Entry
    namespace: str
    context: str | None = None


def _choose(source: KubeconfigSource, context: str | None, *, has_server: bool) -> _Choice:
    kubeconfig = Kubeconfig(source)
    name = context or kubeconfig.current_context
    nothing = Entry("load_configuration", {}, "")
    entry = kubeconfig.find("context", name) if name else nothing
    namespace = entry.text("namespace")
    if entry.has("cluster") or has_server:
        cluster, user = (
            kubeconfig.find(kind, entry.text(kind), entry) if entry.has(kind) else nothing
            for kind in ("cluster", "user")
        )
        return _Choice(cluster, user, namespace, name or None)
    # What the caller asked for by name is never replaced by the cluster that it happens to run in.
    may_fall_back = source is None and not context
    if may_fall_back and (choice := _service_account(namespace)):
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


def _service_account(namespace: str) -> _Choice | None:
    host = os.environ.get(incluster_config.SERVICE_HOST_ENV_NAME)
    port = os.environ.get(incluster_config.SERVICE_PORT_ENV_NAME)
    if not host or not port:
        return None
    token_file = incluster_config.SERVICE_TOKEN_FILENAME
    folder = os.path.dirname(token_file)
    namespace = namespace or os.environ.get("POD_NAMESPACE", "")
    with suppress(OSError, UnicodeError):
        namespace = namespace or read_file(os.path.join(folder, "namespace")).decode().strip()
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": incluster_config.SERVICE_CERT_FILENAME,
    }
    where = "the pod's service account"
    user = {"tokenFile": token_file}
    return _Choice(Entry(where, cluster, folder), Entry(where, user, folder), namespace)


def _given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in overrides.items() if value is not None}


def _override_cluster(cluster: Entry, overrides: dict[str, Any]) -> Entry:
    if authority := overrides.get("certificate-authority"):
        # The caller's path starts from the working folder, not from the kubeconfig's.
        caller = Entry("load_configuration", {"certificate_authority": authority}, os.getcwd())
        overrides["certificate-authority"] = caller.path("certificate_authority")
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
    return _with(user, overrides)


def _with(entry: Entry, overrides: dict[str, Any]) -> Entry:
    if not overrides:
        return entry
    where = f"{entry.where} (with {', '.join(overrides)} overridden)"
    return replace(entry.changed(overrides), where=where)
