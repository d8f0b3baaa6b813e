"""Who a request is from, and where it goes: all that it puts on the wire to say so.

These are immutable values. None has a repr, since they hold credentials.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kcache.config.pem import PemFile, authority_problem, key_pair_problem

Headers = tuple[tuple[str, str], ...]
"""Pairs, since a name may repeat."""

# Any header that is not known here might change who asks, or what is answered.
_HARMLESS = frozenset(
    [
        *("accept", "accept-encoding", "connection", "content-type", "user-agent"),
        *("audit-id", "kubectl-command", "kubectl-session", "x-correlation-id", "x-request-id"),
        *("b3", "baggage", "newrelic", "sentry-trace", "traceparent", "tracestate"),
        *("uber-trace-id", "x-amzn-trace-id", "x-cloud-trace-context"),
    ]
)
_HARMLESS_PREFIXES = ("x-b3-", "x-datadog-", "ot-tracer-", "uberctx-")
# Not OSError, which would also catch a TimeoutError that a signal handler raises.
_UNREADABLE = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Tls:
    """What a connection trusts and presents. It holds content, since files get rewritten."""

    authority: bytes = b""
    inline_authority: str | bytes | None = None
    certificate: bytes = b""
    key: bytes = b""
    verify: bool = True
    check_hostname: bool = True
    context: ssl.SSLContext | None = None
    """One that the program made itself. Its content cannot be read, so it equals only itself."""

    @classmethod
    def from_files(cls, authority: Any, certificate: Any, key: Any, **settings: Any) -> Self:
        """Takes paths or None. Cheap while the files stay the same."""
        return cls(
            authority=_content(authority),
            certificate=_content(certificate),
            key=_content(key),
            **settings,
        )

    @classmethod
    def of(cls, configuration: Any) -> Self:
        """What a client that is made now from a stock `Configuration` would load."""
        return cls.from_files(
            configuration.ssl_ca_cert,
            configuration.cert_file,
            configuration.key_file,
            inline_authority=getattr(configuration, "ca_cert_data", None),
            verify=bool(configuration.verify_ssl),
        )

    @property
    def may_identify(self) -> bool:
        return bool(self.certificate) or self.context is not None

    def load(self) -> ssl.SSLContext:
        """A context that verifies as kubectl does. Raises OSError if the content is unusable."""
        if self.context is not None:
            return self.context
        authority = PemFile(self.authority) if self.authority else None
        if authority and (problem := authority_problem(authority)):
            raise OSError(f"the certificate authority's file {problem}")
        context = ssl.create_default_context(cafile=authority, cadata=self.inline_authority)
        if self.certificate:
            pair = PemFile(self.certificate + b"\n" + self.key)
            if problem := key_pair_problem(pair, None):
                raise OSError(problem)
            context.load_cert_chain(pair)
        context.check_hostname = self.verify and self.check_hostname
        context.verify_mode = ssl.CERT_REQUIRED if self.verify else ssl.CERT_NONE
        verify_as_kubectl(context)
        return context


@dataclass(frozen=True, slots=True, repr=False)
class Endpoint:
    """All that a connection is made from. One address may lead to a cluster for each `tls`."""

    host: str
    """The server's URL, with no slash at its end."""
    tls_server_name: str | None = None
    proxy: str | None = None
    proxy_headers: Headers = ()
    tls: Tls = Tls()


@dataclass(frozen=True, slots=True, repr=False)
class Identity:
    """An endpoint, and the headers that may tell its server who asks."""

    endpoint: Endpoint
    headers: Headers = ()
    """With their names in lower case."""

    @classmethod
    def of(cls, endpoint: Endpoint, headers: Iterable[tuple[Any, Any]]) -> Self:
        """Takes all of a request's headers."""
        named = ((str(name).lower(), str(value)) for name, value in headers)
        return cls(endpoint, _in_order(each for each in named if not is_harmless(each[0])))

    @property
    def authorization(self) -> str | None:
        return next((value for name, value in self.headers if name == "authorization"), None)

    @property
    def is_anonymous(self) -> bool:
        """If so, a proxy such as `kubectl proxy` may add an identity that kcache cannot see."""
        return not (self.headers or self.endpoint.tls.may_identify)

    def with_authorization(self, value: str | None) -> Identity:
        others = [each for each in self.headers if each[0] != "authorization"]
        headers = [*others, ("authorization", value)] if value else others
        return dataclasses.replace(self, headers=_in_order(headers))


def is_harmless(header: str) -> bool:
    """Whether a header, named in lower case, says nothing about who asks."""
    return header in _HARMLESS or header.startswith(_HARMLESS_PREFIXES)


def verify_as_kubectl(context: ssl.SSLContext) -> None:
    """Accept a chain that ends at any trusted certificate, and the authorities of old clusters."""
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT


def _in_order(headers: Iterable[tuple[str, str]]) -> Headers:
    return tuple(sorted(headers, key=lambda header: header[0]))


def _content(path: Any) -> bytes:
    if not path:
        return b""
    try:
        status = os.stat(path)
        return _read(os.fspath(path), status.st_ino, status.st_size, status.st_ctime_ns)
    except _UNREADABLE:
        return os.fsencode(path)  # Unusable as a certificate, and unlike that of any other file.


@functools.lru_cache(maxsize=64)
def _read(path: str, *version: int) -> bytes:
    return Path(path).read_bytes()
