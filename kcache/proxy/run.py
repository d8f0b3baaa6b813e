"""Starts the proxy, runs the command, and ends with it."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import ssl
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import trustme
from kubernetes_asyncio import client
from kubernetes_asyncio.config import incluster_config

from kcache.clients.async_owner import AsyncOwner
from kcache.clients.environment import metrics_address, options_from_environment
from kcache.clients.loading import load_configuration
from kcache.config.kuberc import load_preferences
from kcache.config.pem import PemFile
from kcache.config.plugin import restricting_plugins
from kcache.host.exporter import export
from kcache.host.socks import use_socks_proxy
from kcache.processes.board import Board
from kcache.processes.tree import TreeProxy
from kcache.proxy.access import environment_for
from kcache.proxy.command import Command, block_terminal_signals
from kcache.proxy.server import Proxy
from kcache.util.tasks import Tasks


async def run(command: Sequence[str], *, kubeconfig: str | None, context: str | None) -> int:
    """Gives the command's status, as `Command.wait` does."""
    executor = ThreadPoolExecutor(initializer=block_terminal_signals)
    asyncio.get_running_loop().set_default_executor(executor)
    async with serving(kubeconfig, context) as environment:
        return await Command(command, environment).wait()


@contextlib.asynccontextmanager
async def serving(kubeconfig: str | None, context: str | None) -> AsyncIterator[dict[str, str]]:
    """Gives the environment in which a command uses the proxy."""
    options, metrics = options_from_environment(), metrics_address()
    # The command's kubectl would have heeded this, and now runs no plugin itself.
    with restricting_plugins(load_preferences(None, "run").plugins):
        configuration = await load_configuration(kubeconfig, context=context)
    authority, token = trustme.CA(), secrets.token_urlsafe(32)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(
        PemFile(authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes())
    )
    async with contextlib.AsyncExitStack() as stack:
        board = stack.enter_context(
            contextlib.closing(Board("run, shadow" if options.shadow else "run"))
        )
        # A tunnel, or a reply that is not being read, keeps its connection for as long as it likes.
        # So the pool has no limit, and its usual size bounds only the requests that await a reply.
        usual, configuration.connection_pool_maxsize = configuration.connection_pool_maxsize, 0
        api = await stack.enter_async_context(client.ApiClient(configuration))
        configuration.connection_pool_maxsize = usual
        use_socks_proxy(api.rest_client)
        owner = AsyncOwner(api, None, tasks := Tasks(), options, board)
        stack.push_async_callback(owner.engine.close)
        if metrics is not None:
            tasks.spawn(export(metrics), "export metrics")
        proxy = TreeProxy(
            url=await stack.enter_async_context(Proxy(owner.backend, token).listening(tls)),
            token=token,
            authority=authority.cert_pem.bytes().decode(),
            server=owner.host,
            token_file=None if configuration.context else incluster_config.SERVICE_TOKEN_FILENAME,
        )
        chosen = {"context": configuration.context, "namespace": configuration.namespace}
        yield stack.enter_context(environment_for(proxy, kubeconfig=kubeconfig, **chosen))  # type: ignore[arg-type]
