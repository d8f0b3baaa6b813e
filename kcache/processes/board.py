"""Where each process shows what its caches do, for `kcache status`, metrics and the report.

Format 1 has these files in the folder `status`:

- `ID.counts`: a `Process` as JSON, then rows of a key and a count. Its process maps it into memory,
  so the counts are current however abruptly that ends, and holds a lock on it until then.
- `ID.caches`: that process's caches, as JSON.
- `ended`: the sums of processes whose files were removed, so that the folder stays small.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kcache.processes import REPORT_TREE
from kcache.processes.folder import runtime_folder
from kcache.transport.traffic import Key
from kcache.util import clock

if sys.platform != "win32":
    import fcntl

SECONDS_BETWEEN_CHECKS = 1.0
"""How soon a process notices `kcache pause`."""

_FORMAT = 1
_HEADER_BYTES = 512
_ROW_BYTES = 256
_COUNT_BYTES = 8
# Only the rows in use take memory. Further resources are counted together.
_MOST_ROWS = 1000
_MOST_FILES = 64
_MOST_TREES = 64
_UNREADABLE = (OSError, ValueError, msgspec.DecodeError)


class CacheStatus(msgspec.Struct, kw_only=True):
    """One cache of a process."""

    resource: str
    scope: str
    automatic: bool
    fresh: bool
    objects: int
    bytes: int
    age: float
    balance: float | None


class Process(msgspec.Struct, kw_only=True):
    """One process that has, or had, an engine."""

    format: int = _FORMAT
    pid: int
    program: str
    """Without its arguments, which may hold secrets."""
    mode: str
    tree: str
    """Names the process that prints the report for this one."""


class Entry(msgspec.Struct):
    """What one process has shown. For ended ones, `process` is None."""

    process: Process | None
    tree: str
    counts: Counter[Key]
    caches: list[CacheStatus]


class _Ended(msgspec.Struct):
    format: int = _FORMAT
    trees: dict[str, list[tuple[Key, int]]] = {}
    folded: list[str] = []
    """The files that these sums include, in case their removal was cut short."""


_own: dict[tuple[int, str], Board] = {}
"""Opening its own file again would cost a process its lock."""


class Board:
    """One process's counts and caches. Without a folder it keeps them to itself."""

    def __init__(self, mode: str) -> None:
        script, tree = Path(sys.argv[0] if sys.argv else ""), os.getenv(REPORT_TREE, "")
        program = script.parent.name if script.name == "__main__.py" else script.name
        process = Process(
            pid=os.getpid(), program=ascii(program)[1:-1][:64], mode=mode, tree=tree[:64]
        )
        self.entry = Entry(process, process.tree, Counter(), [])
        self._name = os.urandom(8).hex()
        self._path: Path | None = None
        self._file = -1
        self._rows: dict[Key, int] = {}
        self._caches: dict[object, list[CacheStatus]] = {}
        self._paused = False, -SECONDS_BETWEEN_CHECKS
        _own[os.getpid(), self._name] = self
        with contextlib.suppress(OSError):
            self._open(process)
            _fold_ended()

    @property
    def is_paused(self) -> bool:
        if self._path is not None and clock.now() - self._paused[1] >= SECONDS_BETWEEN_CHECKS:
            self._paused = os.path.exists(self._path.with_name("paused")), clock.now()
        return self._paused[0]

    def add(self, key: Key, amount: int) -> None:
        counts = self.entry.counts
        if key not in counts and len(counts) > _MOST_ROWS // 2:
            key = key[0], "(other)", key[2]
        counts[key] += amount
        if (index := self._rows.get(key) or self._add_row(key)) is not None:
            self._numbers[index] = counts[key]

    def show(self, engine: object, caches: list[CacheStatus]) -> None:
        if self._caches.pop(engine, None) or caches:
            self._caches |= {engine: caches} if caches else {}
            self.entry.caches = [each for caches in self._caches.values() for each in caches]
            if self._path is not None:
                with contextlib.suppress(OSError):
                    _replace(self._path.with_suffix(".caches"), self.entry.caches)

    def close(self) -> None:
        _own.pop((os.getpid(), self._name), None)
        if self._path is not None:
            self._path, self._rows = None, {}
            self._numbers.release()
            self._map.close()
            os.close(self._file)

    def _open(self, process: Process) -> None:
        new = _folder() / f"{self._name}.new"
        with contextlib.ExitStack() as undo:
            self._file = os.open(new, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            undo.callback(os.close, self._file)
            undo.callback(new.unlink)
            fcntl.lockf(self._file, fcntl.LOCK_EX)  # Unlike `flock`, children do not inherit this.
            os.write(self._file, msgspec.json.encode(process).ljust(_HEADER_BYTES))
            os.ftruncate(self._file, _HEADER_BYTES + _MOST_ROWS * _ROW_BYTES)
            self._map = mmap.mmap(self._file, 0)
            self._numbers = memoryview(self._map).cast("q")
            self._path = new.rename(new.with_suffix(".counts"))
            undo.pop_all()

    def _add_row(self, key: Key) -> int | None:
        """Gives the index of its count."""
        name = msgspec.json.encode([ascii(part)[1:-1] for part in key])
        room, start = _ROW_BYTES - _COUNT_BYTES, _HEADER_BYTES + len(self._rows) * _ROW_BYTES
        if self._path is None or len(name) > room or len(self._rows) == _MOST_ROWS:
            return None
        try:
            # Not through the map, where a full folder would kill the process with SIGBUS.
            os.pwrite(self._file, name.ljust(room) + bytes(_COUNT_BYTES), start)
        except OSError:
            return None
        return self._rows.setdefault(key, (start + room) // _COUNT_BYTES)


def entries() -> list[Entry]:
    """Of all processes of this user. It may wait for another process, so call it off any loop."""
    found = [board.entry for (pid, _), board in list(_own.items()) if pid == os.getpid()]
    with contextlib.suppress(OSError), _locked(wait=True) as folder:
        ended = _read_ended(folder)
        found += [Entry(None, tree, Counter(dict(rows)), []) for tree, rows in ended.trees.items()]
        found += _read_files(folder, ended).values()
    return found


def total(found: list[Entry]) -> Counter[Key]:
    sums: Counter[Key] = Counter()
    for entry in found:
        sums.update(dict(entry.counts))  # A copy, since an engine may be adding to it.
    return sums


def is_paused() -> bool:
    return (_folder() / "paused").exists()


def set_paused(paused: bool) -> None:
    if paused:
        (_folder() / "paused").touch(0o600)
    else:
        (_folder() / "paused").unlink(missing_ok=True)


def _folder() -> Path:
    folder = Path(runtime_folder(), "status")
    folder.mkdir(0o700, exist_ok=True)
    return folder


@contextlib.contextmanager
def _locked(*, wait: bool) -> Iterator[Path]:
    lock = os.open(folder := _folder(), os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield folder
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if a fork has copied it.
        os.close(lock)


def _fold_ended() -> None:
    if len(os.listdir(_folder())) <= _MOST_FILES:
        return
    with _locked(wait=False) as folder:
        ended = _read_ended(folder)
        gone = {n: each for n, each in _read_files(folder, ended).items() if each.process is None}
        sums = {tree: Counter(dict(rows)) for tree, rows in ended.trees.items()}
        for entry in gone.values():
            sums[entry.tree] = sums.pop(entry.tree, Counter()) + entry.counts
        for tree in [tree for tree in sums if tree][:-_MOST_TREES]:
            sums[""] = sums.get("", Counter()) + sums.pop(tree)
        left = [name for name in ended.folded if (folder / f"{name}.counts").exists()]
        trees = {tree: list(counts.items()) for tree, counts in sums.items()}
        _replace(folder / "ended", _Ended(trees=trees, folded=[*left, *gone]))
        for name in [*left, *gone]:
            for path in folder.glob(f"{name}.*"):
                path.unlink()


def _read_ended(folder: Path) -> _Ended:
    with contextlib.suppress(*_UNREADABLE):
        return msgspec.json.decode((folder / "ended").read_bytes(), type=_Ended)
    return _Ended()


def _read_files(folder: Path, ended: _Ended) -> dict[str, Entry]:
    found = {}
    for path in folder.glob("*.counts"):
        if (os.getpid(), path.stem) not in _own and path.stem not in ended.folded:
            with contextlib.suppress(*_UNREADABLE):
                found[path.stem] = _read_file(path)
    return found


def _read_file(path: Path) -> Entry:
    with path.open("rb") as file:
        is_running = True
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_running = False
        process = msgspec.json.decode(file.read(_HEADER_BYTES), type=Process)
        entry = Entry(process if is_running else None, process.tree, Counter(), [])
        while (row := file.read(_ROW_BYTES)).strip(b"\0"):
            key = msgspec.json.decode(row[:-_COUNT_BYTES], type=Key)
            entry.counts[key] = int.from_bytes(row[-_COUNT_BYTES:], sys.byteorder)
    if is_running:
        with contextlib.suppress(*_UNREADABLE):
            content = path.with_suffix(".caches").read_bytes()
            entry.caches = msgspec.json.decode(content, type=list[CacheStatus])
    return entry


def _replace(path: Path, content: object) -> None:
    new = path.with_suffix(".tmp")
    with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(msgspec.json.encode(content))
    new.replace(path)
