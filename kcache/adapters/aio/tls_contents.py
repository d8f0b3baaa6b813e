"""Remembers which certificates each client's TLS context was loaded with.

A context cannot be asked, and its Configuration may have changed since, as when a program uses one
to make clients for two users. So the files are read when the client is made. That is before kcache
knows whether the program is worth caching, so this module imports nothing costly.
"""

from __future__ import annotations

import hashlib
import ssl
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from kcache.adapters.wrapping import wrap


class TlsContent(NamedTuple):
    """Digests of what a context holds. One that is in doubt equals nothing else."""

    authority: Hashable
    certificate: Hashable | None


_contents: weakref.WeakKeyDictionary[ssl.SSLContext, TlsContent] = weakref.WeakKeyDictionary()
_noted_clients: weakref.WeakSet[Any] = weakref.WeakSet()


def note_new_clients(package: str) -> Callable[[], None]:
    """Note each client that this imported library makes, until the returned function is called."""
    return wrap(sys.modules[f"{package}.client.rest"].RESTClientObject, "__init__", _construct)


def tls_content(rest_client: Any, context: ssl.SSLContext, configuration: Any) -> TlsContent:
    """What the context that a REST client now uses was loaded with."""
    if (content := _contents.get(context)) is None:
        # Either the program has put in a context of its own, or the client predates `install`.
        authority = object() if rest_client in _noted_clients else _authority(configuration)
        certificate = object() if configuration.cert_file else None
        content = _contents[context] = TlsContent(authority, certificate)
    return content


def stock_context(rest_client: Any) -> ssl.SSLContext | None:
    """The context that a REST client's constructor has just made."""
    # `kubernetes.aio` 37 keeps it apart, because it opens its session later.
    context: ssl.SSLContext | None = getattr(rest_client, "ssl_context", None)
    return context or session_context(getattr(rest_client, "pool_manager", None))


def session_context(session: Any) -> ssl.SSLContext | None:
    context = getattr(getattr(session, "connector", None), "_ssl", None)
    return context if isinstance(context, ssl.SSLContext) else None


def _construct(
    stock: Any, rest_client: Any, /, configuration: Any, *arguments: Any, **options: Any
) -> None:
    stock(rest_client, configuration, *arguments, **options)
    _noted_clients.add(rest_client)
    if (context := stock_context(rest_client)) is not None:
        _contents[context] = TlsContent(_authority(configuration), _digest(configuration.cert_file))


def _authority(configuration: Any) -> Hashable:
    return _digest(configuration.ssl_ca_cert), getattr(configuration, "ca_cert_data", None)


def _digest(path: Any) -> Hashable:
    if not path:
        return None
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).digest()
    except (OSError, TypeError, ValueError):
        return object()
