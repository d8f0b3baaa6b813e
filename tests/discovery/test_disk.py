"""The cache on disk saves requests, and no state of the disk does harm."""

import asyncio
import concurrent.futures
import os
import threading

import msgspec
import platformdirs
import pytest

from kcache.discovery import disk
from kcache.discovery.documents import ServerVersion
from kcache.transport.identity import Tls
from tests.discovery.server import FORMATS, Server, discovering
from tests.transport.simulation import simulated

pytestmark = pytest.mark.usefixtures("virtual_time")
COLD = [("/api", 200), ("/apis", 200)]


async def start(server, folder, name="wd", **configuration):
    """What a new process sends to resolve one name."""
    server.seen = []
    async with discovering(server, folder, **configuration) as discovery:
        await discovery.resolve(name)
    return server.seen


@pytest.mark.parametrize("format", FORMATS)
@simulated
async def test_a_second_process_asks_nothing_unless_it_misses(tmp_path, format):
    server = Server(format)
    assert await start(server, tmp_path)
    assert await start(server, tmp_path) == []
    server.add("example.com/v1", "Thing")
    assert await start(server, tmp_path, "things")
    assert await start(server, tmp_path, "things") == []


@simulated
async def test_an_expired_file_is_revalidated_and_renewed(tmp_path):
    server = Server()
    await start(server, tmp_path)
    await asyncio.sleep(601)
    assert await start(server, tmp_path) == [("/api", 304), ("/apis", 304)]
    assert await start(server, tmp_path) == []


@simulated
async def test_a_file_from_the_future_is_revalidated(tmp_path):
    await start(Server(), tmp_path)
    [file] = tmp_path.iterdir()
    file.write_text(file.read_text().replace('"checked":', '"checked":9'))
    assert await start(Server(), tmp_path) == [("/api", 304), ("/apis", 304)]


@simulated
async def test_each_server_has_its_own_private_file(tmp_path):
    folder = tmp_path / "new" / "kcache"
    for authority in (b"one cluster", b"another at the same address"):
        assert await start(Server(), folder, tls=Tls(authority=authority)) == COLD
    assert await start(Server(), folder, tls_server_name="b") == COLD
    assert await start(Server(), folder, host="https://user:hunter2@other.invalid") == COLD
    files = list(folder.iterdir())
    assert [file.stat().st_mode & 0o777 for file in [folder, *files]] == [0o700] + [0o600] * 4
    assert not any("hunter2" in file.name + file.read_text() for file in files)


@simulated
async def test_a_client_that_moves_to_another_server_starts_afresh():
    server = Server()
    async with discovering(server) as discovery:
        await discovery.resolve("wd")
        server.backend.settings["host"] = "https://other.invalid"
        await discovery.resolve("wd")
    assert server.seen == COLD * 2


async def test_a_disk_that_hangs_holds_up_neither_the_loop_nor_discovery(tmp_path, monkeypatch):
    has_resolved = threading.Event()
    monkeypatch.setattr(disk, "_TIMEOUT", 0.01)
    monkeypatch.setattr(disk, "load", lambda path: has_resolved.wait(60))
    try:
        assert await start(Server(), tmp_path) == COLD
    finally:
        has_resolved.set()
    assert os.listdir(tmp_path) == []


@simulated
async def test_what_is_learned_during_a_slow_write_is_saved_too(tmp_path, monkeypatch):
    async def slowly(function):
        await asyncio.sleep(1)
        return function()

    monkeypatch.setattr(asyncio, "to_thread", slowly)
    server = Server("legacy")
    async with discovering(server, tmp_path) as discovery:
        await discovery.resolve("pods")
        first = asyncio.create_task(discovery.resolve("deployments.apps"))
        await asyncio.sleep(0.5)
        await discovery.resolve("gadgets.other.io")
        await first
    assert await start(server, tmp_path, "gadgets.other.io") == []


DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-20]),
    "not text": lambda file: file.write_bytes(b'{"version": {"document": "\xff"}}'),
    "wrong shape": lambda file: file.write_text('{"roots": {"/api": 3}}'),
    "deeply nested": lambda file: file.write_text('{"x":' + "[" * 100_000),
    "half missing": lambda file: file.write_text(file.read_text().replace('"/apis"', '"/x"')),
    "newer": lambda file: file.write_text(file.read_text().replace('"format":1', '"format":2')),
    "writable by others": lambda file: file.chmod(0o666),
    "a pipe": lambda file: (file.unlink(), os.mkfifo(file)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@simulated
async def test_a_damaged_file_is_replaced(tmp_path, damage):
    await start(Server(), tmp_path)
    DAMAGE[damage](*tmp_path.iterdir())
    assert await start(Server(), tmp_path) == COLD
    assert await start(Server(), tmp_path) == []


@simulated
async def test_a_place_that_cannot_be_written_is_harmless(tmp_path):
    await start(Server(), tmp_path)
    [file] = tmp_path.iterdir()
    assert await start(Server(), file / "below a file") == COLD
    file.unlink()
    file.mkdir()
    assert await start(Server(), tmp_path) == COLD
    assert list(tmp_path.iterdir()) == [file]


def test_readers_never_see_half_of_a_write(tmp_path):
    file = tmp_path / "shared.json"

    def write_then_read(number):
        version = ServerVersion(str(number % 10) * 100_000, 0)
        disk.save(file, msgspec.json.encode(disk.Saved(version=version)))
        return disk.load(file).version.document

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(text == text[0] * 100_000 for text in pool.map(write_then_read, range(100)))
    assert list(tmp_path.iterdir()) == [file]


@simulated
async def test_only_its_own_long_unused_files_are_removed(tmp_path):
    await start(Server(), tmp_path, host="https://gone.invalid")
    (tmp_path / "discovery-notes.json").touch()
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    await start(Server(), tmp_path)
    assert sorted(file.name[:22] for file in tmp_path.iterdir()) == [
        "discovery-notes.json",
        "discovery-v1-simulated",
    ]


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk.default_folder() == tmp_path / "kcache"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    # Never the relative path. Where an older platformdirs heeds it, nothing is stored.
    is_ignored = platformdirs.user_cache_path().is_absolute()
    assert disk.default_folder() == (tmp_path / "home/.cache/kcache" if is_ignored else None)
    monkeypatch.setattr("os.path.expanduser", lambda path: path)  # As for a user with no home.
    assert disk.default_folder() is None
