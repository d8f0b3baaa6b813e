"""Loads a kubeconfig, or a pod's service account, for kubernetes-asyncio."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

from kubernetes_asyncio.config import incluster_config

from kcache.adapters.kubernetes_asyncio.configuration import LoadedConfiguration, credentials_of
from kcache.config.kubeconfig import KubeconfigSource
from kcache.config.loading import ServiceAccount, load_settings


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
    settings = await asyncio.to_thread(
        load_settings,
        kubeconfig,
        context=context,
        namespace=namespace,
        cluster_overrides={
            "server": server,
            "certificate-authority": certificate_authority,
            "insecure-skip-tls-verify": insecure_skip_tls_verify,
            "tls-server-name": tls_server_name,
            "proxy-url": proxy_url,
        },
        user_overrides={"token": token, "as": impersonate_user, "as-groups": impersonate_groups},
        plugin_timeout=plugin_timeout,
        # Programs that run beside a pod, not in it, point the stock loader's paths elsewhere.
        account=ServiceAccount(
            incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME
        ),
    )
    configuration = LoadedConfiguration.from_settings(settings)
    # A plugin runs now: its failure shows at once, and a client needs its certificate to start.
    await credentials_of(configuration).headers()
    return configuration
