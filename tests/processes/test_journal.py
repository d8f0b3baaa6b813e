"""The file in which processes announce their writes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kcache.processes import journal
from kcache.processes.folder import runtime_folder
from kcache.processes.journal import Journal, Server, Write


def write(number, writer="w"):
    server = Server("address", "", "")
    return Write(writer=writer, number=number, server=server, group="", plural="pods", name="a")


@pytest.fixture
def file():
    return Path(runtime_folder(), "writes")


def test_a_reader_gets_each_later_record_once():
    writer = Journal()
    writer.append(write(0))
    reader = Journal()
    assert reader.read() == []
    writer.append(write(1))
    writer.append(write(2))
    assert (reader.read(), reader.read()) == ([write(1), write(2)], [])


def test_format_1_is_read(file):
    reader = Journal()
    with file.open("ab") as opened:
        opened.write(
            b'\n{"writer":"w","number":1,"server":["a","b","c"],"group":"apps","plural":"deployments",'
            b'"namespace":"n","name":"web","state":"changed","version":7}\n'
        )
    (found,) = reader.read()
    assert (found.server.route, found.name, found.version) == ("c", "web", 7)
    assert file.read_bytes().startswith(b'{"format":1,"generation":')


def test_it_is_private_and_bounded_and_loses_nothing_in_rotation(file, monkeypatch):
    monkeypatch.setattr(journal, "ROTATE_AT", 2000)
    writer, reader, seen = Journal(), Journal(), []
    for number in range(500):
        writer.append(write(number))
        if number % 7 == 0:
            seen += reader.read()
    assert seen + reader.read() == list(map(write, range(500)))
    assert sum(each.stat().st_size for each in file.parent.iterdir()) < 2 * 2200
    assert {each.stat().st_mode & 0o077 for each in (file.parent, *file.parent.iterdir())} == {0}


def test_a_reader_that_sleeps_through_a_generation_knows_it(monkeypatch):
    monkeypatch.setattr(journal, "ROTATE_AT", 2000)
    writer, reader = Journal(), Journal()
    for number in range(100):
        writer.append(write(number))
    assert reader.read() is None
    writer.append(write(100))
    assert reader.read() == [write(100)]


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: shutil.rmtree(file.parent),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(b"\xff not a header\n" * 9),
        lambda file: file.write_bytes(file.read_bytes() + b'\n{"writer":"killed in mid-wr'),
    ],
)
def test_damage_is_reported_as_a_gap_and_then_mends(file, harm):
    writer, reader = Journal(), Journal()
    harm(file)
    writer.append(write(1))
    assert reader.read() is None
    reader.read()
    writer.append(write(2))
    assert reader.read() == [write(2)]


def test_a_write_that_cannot_be_appended_shows_as_a_gap(monkeypatch):
    writer, reader = Journal(), Journal()
    with monkeypatch.context() as full:
        full.setattr(os, "write", lambda descriptor, line: 0)
        writer.append(write(1))
    assert reader.read() is None


def test_no_record_of_concurrent_processes_is_lost_unnoticed():
    code = """if True:
        import sys
        from kcache.processes import journal
        journal.ROTATE_AT = 60_000
        own = journal.Journal()
        for number in range(300):
            own.append(journal.Write(writer=sys.argv[1], number=number, group="", plural="pods",
                                     server=journal.Server("a", "", "")))
    """
    reader = Journal()
    writers = [subprocess.Popen([sys.executable, "-c", code, name]) for name in "abc"]
    assert [each.wait() for each in writers] == [0, 0, 0]
    seen = {(each.writer, each.number) for each in reader.read()}  # One rotation has happened.
    assert seen == {(name, number) for name in "abc" for number in range(300)}


def test_a_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("KCACHE_RUNTIME_DIR", str(tmp_path))
    (folder := tmp_path / f"kcache-{os.geteuid()}").mkdir()
    folder.chmod(0o777)
    assert "KCACHE_RUNTIME_DIR" in Journal().problem
    folder.rmdir()
    (elsewhere := tmp_path / "elsewhere").mkdir(mode=0o700)
    folder.symlink_to(elsewhere)
    assert Journal().problem is not None
    assert not list(elsewhere.iterdir())


def test_a_journal_that_could_not_be_opened_at_first_recovers(tmp_path, monkeypatch):
    reader = Journal()
    with monkeypatch.context() as failing:
        (file := tmp_path / "file").touch()
        failing.setenv("KCACHE_RUNTIME_DIR", str(file))
        late = Journal()
        assert (late.read(), bool(late.problem)) == ([], True)
    late.append(write(1))
    assert (reader.read(), late.read(), late.problem) == ([write(1)], None, None)
