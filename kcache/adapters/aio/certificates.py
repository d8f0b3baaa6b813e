"""Follows a Configuration's certificate files, which aiohttp reads only once."""

from __future__ import annotations

import os
import ssl
from collections.abc import Hashable
from typing import Any

from kcache.config.pem import PemFile, authority_problem, key_pair_problem
from kcache.util.log import get_logger

_log = get_logger(__name__)


class Certificates:
    """Makes a new TLS context when a file changes.

    aiohttp pools connections by context. So new requests get new connections, and open watches
    run to their end.
    """

    def __init__(self, configuration: Any) -> None:
        self._version = certificates_version(configuration)
        self._context: ssl.SSLContext | None = None

    def context(self, configuration: Any) -> ssl.SSLContext | None:
        """None while the files are those that the client was made with."""
        version = certificates_version(configuration)
        if version != self._version:
            self._version = version
            try:
                self._context = _load(configuration)
            except OSError as error:
                # A certificate and its key are often rewritten one after the other.
                _log.warning("keeping the last certificates", cause=str(error))
        return self._context


def certificates_version(configuration: Any) -> Hashable:
    """Changes when the client certificate or the authority does."""
    paths = (configuration.cert_file, configuration.key_file, configuration.ssl_ca_cert)
    return tuple(map(_version_of, paths))


def verify_as_kubectl(context: ssl.SSLContext | None, configuration: Any) -> None:
    """Accept a chain that ends at any trusted certificate, as Python itself does from 3.13 on."""
    if context is not None:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        # kubernetes-asyncio 32 does not know this setting.
        if getattr(configuration, "disable_strict_ssl_verification", False):
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT


def _version_of(path: str | None) -> Hashable:
    if not path:
        return None
    if isinstance(path, PemFile):
        return path.digest
    try:
        status = os.stat(path)
    except OSError:
        return path
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def _load(configuration: Any) -> ssl.SSLContext:
    certificate, authority = configuration.cert_file, configuration.ssl_ca_cert
    if certificate and (problem := key_pair_problem(certificate, configuration.key_file)):
        raise OSError(f"{certificate}: {problem}")
    if authority and (problem := authority_problem(authority)):
        raise OSError(f"{authority} {problem}")
    inline = getattr(configuration, "ca_cert_data", None)
    context = ssl.create_default_context(cafile=authority, cadata=inline)
    if certificate:
        context.load_cert_chain(certificate, configuration.key_file)
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    verify_as_kubectl(context, configuration)
    return context
