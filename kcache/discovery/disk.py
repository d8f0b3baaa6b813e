"""The discovery cache on disk: one private file a server. No failure here reaches a caller."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile
import time
from pathlib import Path
from types import EllipsisType
from urllib.parse import urlsplit

import msgspec
import platformdirs

from kcache.discovery.documents import Root, ServerVersion
from kcache.transport.identity import Endpoint
from kcache.util.log import get_logger
from kcache.util.tasks import time_limit

Folder = str | os.PathLike[str] | EllipsisType | None
"""Where the files are: a path, `...` for the user's cache folder, or None for nowhere."""

_FORMAT = 1
# A home folder may be on a network that is down.
_TIMEOUT = 5.0
# Over a hundred times what 1,423 CRDs take.
_MAX_BYTES = 64 * 2**20
# Files of servers that are gone, such as test clusters on random ports, would pile up.
_UNUSED_SECONDS = 30 * 86400
_OWN_FILE = re.compile(r"discovery-v\d+-.*-[0-9a-f]{32}\.json(\..*\.tmp)?")

_log = get_logger(__name__)


class Reply(msgspec.Struct):
    """A document as the server gave it."""

    query: str
    headers: list[tuple[str, str]]
    body: bytes


class Saved(msgspec.Struct, kw_only=True):
    """The content of one file."""

    format: int = _FORMAT
    roots: dict[str, Root] = {}
    version: ServerVersion | None = None
    reply: Reply | None = None
    """In the file of one document, in place of the rest."""


class CacheFile:
    """One server's file. It is read and written without holding up the event loop."""

    def __init__(self, folder: Folder, endpoint: Endpoint, document: str = "") -> None:
        """With `document`, it is the file of that one document, beside the server's main one."""
        # A context that the program made hides its certificate, and so its cluster.
        self._folder = folder if endpoint.tls.context is None else None
        self._endpoint = endpoint
        self._document = document
        self._path: Path | None = None

    async def load(self) -> Saved:
        if self._folder is not None:
            with contextlib.suppress(TimeoutError):
                async with time_limit(_TIMEOUT):
                    self._path, saved = await asyncio.to_thread(self._find_and_load)
                    return saved
        return Saved()

    async def save(self, saved: Saved) -> None:
        """Does nothing unless `load` has reached the disk."""
        if (path := self._path) is None:
            return
        content = msgspec.json.encode(saved)
        try:
            async with time_limit(_TIMEOUT):
                await asyncio.to_thread(lambda: save(path, content))
        except TimeoutError:
            self._path = None

    def _find_and_load(self) -> tuple[Path | None, Saved]:
        folder = default_folder() if self._folder is ... else self._folder
        if folder is None:
            return None, Saved()
        path = file_for(Path(folder), self._endpoint, self._document)
        return path, load(path)


def default_folder() -> Path | None:
    """kcache's place in the user's cache folder; None for a user without a home."""
    try:
        folder = platformdirs.user_cache_path("kcache", appauthor=False, opinion=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None


def file_for(folder: Path, endpoint: Endpoint, document: str = "") -> Path:
    """Where a server's file is. A new cluster may reuse an address, so its CA counts.

    So does the client's certificate, by which a gateway may choose among clusters.
    """
    host = endpoint.host.rstrip("/")
    digest = hashlib.sha256(repr((host, endpoint.tls_server_name, endpoint.proxy)).encode())
    digest.update(endpoint.tls.authority + endpoint.tls.certificate)
    digest.update(document.encode(errors="replace"))
    try:
        label = re.sub(r"[^a-z0-9.]", "_", urlsplit(host).hostname or "")[:64]
    except ValueError:
        label = ""
    return folder / f"discovery-v{_FORMAT}-{label}-{digest.hexdigest()[:32]}.json"


def load(path: Path) -> Saved:
    """What was saved; nothing if it is missing, damaged, or could be someone else's work."""
    try:
        # Non-blocking, since opening a pipe would otherwise wait for ever.
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)), "rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                raise ValueError("not a file that only this user can write")
            saved = msgspec.json.decode(file.read(), type=Saved)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        _log.debug("discovery cache not read", path=str(path), error=str(error))
        return Saved()
    return saved if saved.format == _FORMAT else Saved()


def save(path: Path, content: bytes) -> None:
    """Replace the file in one step, so that other processes see the old one or the new."""
    temporary = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_new = not path.exists()
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
        if is_new:
            _remove_unused(path.parent)
    except (OSError, ValueError) as error:
        _log.debug("discovery cache not written", path=str(path), error=str(error))
        if temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _is_trusted(status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
        return False
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _remove_unused(folder: Path) -> None:
    oldest = time.time() - _UNUSED_SECONDS
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OWN_FILE.fullmatch(path.name) and path.lstat().st_mtime < oldest:
                path.unlink()
