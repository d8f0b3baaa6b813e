"""Certificates and keys, checked and given the paths that Python's `ssl` insists on."""

from __future__ import annotations

import hashlib
import os
import ssl
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import Any, NoReturn, Self

from kcache.errors import ConfigurationError


class PemFile(str):
    """The path of a private file that exists for as long as this string does.

    The string owns the file so that a path copied to another Configuration stays good.
    On Linux the file is in memory only, and not even `kill -9` leaves a key behind.
    """

    digest: bytes

    def __new__(cls, content: bytes) -> Self:
        try:
            return cls._create(content)
        except OSError as error:
            problem = f"cannot create a temporary file for a certificate: {error.strerror}"
            raise ConfigurationError(problem) from None

    @classmethod
    def _create(cls, content: bytes) -> Self:
        if (descriptor := _memory_file()) is not None:
            self = str.__new__(cls, f"/proc/self/fd/{descriptor}")
            weakref.finalize(self, os.close, descriptor).atexit = False
            descriptor = os.dup(descriptor)
        else:
            descriptor, path = tempfile.mkstemp(prefix="kcache-", suffix=".pem")  # Mode 0600.
            self = str.__new__(cls, path)
            weakref.finalize(self, _remove, path, os.getpid())
        with open(descriptor, "wb") as file:
            file.write(content)
        self.digest = hashlib.sha256(content).digest()
        return self

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # In another process the path would name some other file, or none.
        return str, (os.devnull,)


def _memory_file() -> int | None:
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with suppress(OSError, AttributeError):  # Old kernels and builds, and some sandboxes.
            descriptor = os.memfd_create("kcache-pem")
            os.fchmod(descriptor, 0o600)
            return descriptor
    return None


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's file alone.
        with suppress(OSError):
            os.unlink(path)


def authority_problem(path: str) -> str | None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        return "holds no valid certificate in PEM form"
    return None


def key_pair_problem(certificate: str, key: str | None) -> str | None:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_cert_chain(certificate, key, password=_refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            return "the client key does not belong to the client certificate"
        detail = error.reason or "not in PEM form"
        return f"the client certificate or its key is not usable ({detail})"
    except OSError as error:
        return f"cannot read the client certificate or its key: {error.strerror}"
    except _EncryptedKeyError:
        return "the client key is encrypted, which is not supported"
    return None


class _EncryptedKeyError(Exception):
    """OpenSSL asked for a key's password."""


def _refuse_password() -> NoReturn:
    # OpenSSL would otherwise stop the whole program to ask at the terminal.
    raise _EncryptedKeyError
