"""The file in which the kcache processes of one OS user announce their writes to each other.

Format 1 is JSON lines: a `_Header`, then a `Write` before each request and another after it. A
record is one `write` to a file opened with O_APPEND, so writers need no lock. It begins with a
newline, so that the remains of a killed writer's record spoil no other.

A full file is renamed, and a new one names it as its predecessor. A reader can so finish the old
one, or else knows that it has missed some. Nothing stays open between calls, so forks, and programs
that close every descriptor, do no harm.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO, Literal

import msgspec

from kcache.processes.folder import is_private, runtime_folder

if sys.platform != "win32":
    import fcntl

_FORMAT = 1
# Some 2,000 writes. Twice this is kept at most, and a container's /dev/shm has 64 MiB.
ROTATE_AT = 1024 * 1024
_FAILURES = (OSError, ValueError, msgspec.DecodeError)


class Server(msgspec.Struct, frozen=True, array_like=True):
    """Digests of where a write went."""

    address: str
    """The server's name and port."""
    authority: str
    """Empty for a connection that names no certificate authority."""
    route: str
    """All that may choose among clusters at one address: path, proxy, TLS name and certificate."""


class Write(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One write, as far as its writer knows it. It has no content and no credential."""

    writer: str
    number: int
    """Counted by the writer. Both records of a write have the same."""
    server: Server
    group: str
    plural: str
    namespace: str | None = None
    name: str | None = None
    """None for a whole collection, and empty if the server is to choose a name."""
    state: Literal["sent", "changed", "deleted", "refused"] = "sent"
    version: int | None = None
    """Of the changed object, if the reply showed it."""
    uid: str | None = None
    """Of the deleted object."""


class _Header(msgspec.Struct):
    format: int
    generation: str
    previous: str | None


class Journal:
    """One process's access to the file. It reads what is appended after it was made."""

    def __init__(self) -> None:
        self.problem: str | None = None
        """Why there is no file. Each call tries again, until there has been one."""
        self._path = self._generation = ""
        self._offset = 0
        self._last_seen: object = None
        try:
            self._skip_to_end()
        except _FAILURES as error:
            self.problem = str(error)

    def append(self, write: Write) -> None:
        """If that fails, the file is removed, which tells readers that they have missed a write."""
        try:
            line = b"\n%s\n" % msgspec.json.encode(write)
            while not self._try_append(line):
                pass
        except _FAILURES:
            self._discard()

    def read(self) -> list[Write] | None:
        """The records since the last call. None if any may have been missed.

        While there is a `problem` it gives none, and the caller must do without siblings' writes.
        """
        if self.problem is not None:
            with contextlib.suppress(*_FAILURES):
                self._skip_to_end()
                self.problem = None
            return [] if self.problem else None
        try:
            if _fingerprint(os.stat(self._path)) == self._last_seen:
                return []
            with _open(self._path, "rb") as file:
                header, seen = _header_of(file), _fingerprint(os.fstat(file.fileno()))
                writes = []
                if header.generation != self._generation:
                    writes = self._finish_previous(header)
                    self._generation, self._offset = header.generation, file.tell()
                self._last_seen = seen
                return writes + self._read_on(file)
        except _FAILURES:
            self._last_seen = None
            with contextlib.suppress(*_FAILURES):
                self._skip_to_end()
            return None

    def _skip_to_end(self) -> None:
        with self._current("rb") as file:
            try:
                self._generation = _header_of(file).generation
            except (ValueError, msgspec.DecodeError):
                self._rotate(file, None)
                self._generation = ""  # So the next read reports a gap, and finds the new file.
                return
            # Only whole lines, since a record may be half written just now.
            file.seek(max(file.tell(), os.fstat(file.fileno()).st_size - 4096))
            self._offset = file.tell() + file.read().rfind(b"\n") + 1

    def _finish_previous(self, header: _Header) -> list[Write]:
        with _open(f"{self._path}.previous", "rb") as file:
            if not header.previous == _header_of(file).generation == self._generation:
                raise ValueError("a generation was missed")
            return self._read_on(file)

    def _read_on(self, file: BinaryIO) -> list[Write]:
        file.seek(self._offset)
        lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        return [msgspec.json.decode(line, type=Write) for line in lines.split(b"\n") if line]

    def _try_append(self, line: bytes) -> bool:
        """False if the file was rotated meanwhile, so that readers may be done with it."""
        with self._current("a+b") as file:
            if os.write(file.fileno(), line) < len(line):
                raise OSError("the folder is full")
            if not self._is_current(file):
                return False
            if file.tell() > ROTATE_AT:
                file.seek(0)
                self._rotate(file, _header_of(file).generation)
            return True

    def _current(self, mode: str) -> BinaryIO:
        """Open the file. The folder may have been cleaned up, or the process's user changed."""
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return _open(self._path, mode)
        self._path = os.path.join(runtime_folder(), "writes")
        with self._new_file(None) as new, contextlib.suppress(FileExistsError):
            os.link(new, self._path)
        return _open(self._path, mode)

    def _is_current(self, file: BinaryIO) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(file.fileno()), os.stat(self._path))
        return False

    def _rotate(self, file: BinaryIO, generation: str | None) -> None:
        with contextlib.suppress(BlockingIOError):  # Another process is rotating it.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_current(file):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{self._path}.previous")
                os.link(self._path, f"{self._path}.previous")
                with self._new_file(generation) as new:
                    os.replace(new, self._path)

    @contextlib.contextmanager
    def _new_file(self, previous: str | None) -> Iterator[str]:
        """A file under a temporary name, so that no reader finds it without its header."""
        header = _Header(_FORMAT, os.urandom(8).hex(), previous)
        path = f"{self._path}.{header.generation}"
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(msgspec.json.encode(header) + b"\n")
            yield path
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def _open(path: str, mode: str) -> BinaryIO:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags & ~os.O_CREAT | getattr(os, "O_NOFOLLOW", 0))

    # Only a reader needs a buffer, which takes three more system calls.
    file: BinaryIO = open(path, mode, -1 if mode == "rb" else 0, opener=opener)  # type: ignore[assignment]  # noqa: SIM115
    if not is_private(os.fstat(file.fileno())):
        file.close()
        raise PermissionError(f"{path} is not private to this user")
    return file


def _header_of(file: BinaryIO) -> _Header:
    """A later format keeps these fields. Its records then read as damage, which is safe."""
    return msgspec.json.decode(file.readline(), type=_Header)


def _fingerprint(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns
