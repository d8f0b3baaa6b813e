"""Loads a kubeconfig, or a pod's service account, for kubernetes-asyncio."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

from kubernetes_asyncio.config import incluster_config

from kcache.clients.configuration import LoadedConfiguration
from kcache.clients.credentials import credentials_of
from kcache.config.kubeconfig import KubeconfigSource
from kcache.config.loading import ServiceAccount, load_settings


async def load_configuration(
    kubeconfig: KubeconfigSource = None,
    *,
    context: str | None = None,
    cluster: str | None = None,
    user: str | None = None,
    namespace: str | None = None,
    server: str | None = None,
    certificate_authority: str | os.PathLike[str] | None = None,
    insecure_skip_tls_verify: bool | None = None,
    tls_server_name: str | None = None,
    proxy_url: str | None = None,
    token: str | None = None,
    client_certificate: str | os.PathLike[str] | None = None,
    client_key: str | os.PathLike[str] | None = None,
    impersonate_user: str | None = None,
    impersonate_groups: Sequence[str] | None = None,
    impersonate_uid: str | None = None,
    plugin_timeout: float = 60,
) -> LoadedConfiguration:
    """Find a cluster as kubectl does, or as a program in a pod does.

    None keeps what is configured. An empty text in an argument that selects the cluster or the
    user is an error, so that an unset variable cannot select another one.

    A kubeconfig is YAML or JSON of up to 16 MiB, whose relative paths start from its own folder. As
    in kubectl, an exec plugin (`v1` or `v1beta1`) is looked up in the program's `PATH`, and is not
    run for a user who has other credentials. One that fails is left alone for 1 s, doubling to 30
    s. Only the `kcache` command heeds a kuberc's plugin policy.

    Python's `ssl` needs a path for each key, so an inline key is kept in a file in memory. Without
    `os.memfd_create`, that is a temporary file of mode 0600, removed with the configuration. Copies
    of the result share their credentials, and a pickle has none.

    Args:
        kubeconfig: A path or a parsed kubeconfig. By default the files in `KUBECONFIG`, or else
            `~/.kube/config`; if they select no cluster, the pod's service account.
        context: Use this context in place of the current one.
        cluster: The name of a kubeconfig's cluster, in place of the context's.
        user: The name of a kubeconfig's user, in place of the context's.
        namespace: The value of the result's `namespace`.
        server: The apiserver's URL. It drops the cluster's `tls-server-name`, and needs no
            kubeconfig: pass `{}` to read none.
        certificate_authority: The path of the certificates to trust, in place of the cluster's.
        insecure_skip_tls_verify: Check no server certificate.
        tls_server_name: The name that the server's certificate must bear.
        proxy_url: An `http://`, `https://` or `socks5://` proxy, with any user and password.
        token: A bearer token, in place of all the user's credentials but a `tokenFile`.
        client_certificate: The path of a certificate, in place of the user's.
        client_key: The path of that certificate's key.
        impersonate_user: As kubectl's `--as`. The kubeconfig's groups, uid and extras stay.
        impersonate_groups: As kubectl's `--as-group`.
        impersonate_uid: As kubectl's `--as-uid`.
        plugin_timeout: Seconds that one run of an exec plugin, or one request to an OIDC issuer,
            may take. Raise it for logins that need a person.

    Returns:
        A kubernetes-asyncio `Configuration` whose credentials stay fresh. It also has `namespace`
            and `context`.

    Raises:
        ConfigurationError: No cluster was found, or its settings or credentials are unusable.
    """
    settings = await asyncio.to_thread(
        load_settings,
        kubeconfig,
        context=context,
        context_overrides={"cluster": cluster, "user": user, "namespace": namespace},
        cluster_overrides={
            "server": server,
            "certificate-authority": certificate_authority,
            "insecure-skip-tls-verify": insecure_skip_tls_verify,
            "tls-server-name": tls_server_name,
            "proxy-url": proxy_url,
        },
        user_overrides={
            "token": token,
            "client-certificate": client_certificate,
            "client-key": client_key,
            "as": impersonate_user,
            "as-groups": impersonate_groups,
            "as-uid": impersonate_uid,
        },
        plugin_timeout=plugin_timeout,
        # Programs that run beside a pod, not in it, point the stock loader's paths elsewhere.
        account=ServiceAccount(
            incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME
        ),
    )
    configuration = LoadedConfiguration.from_settings(settings)
    # A plugin runs now: its failure shows at once, and a client needs its certificate to start.
    await credentials_of(configuration).refresh()
    return configuration
