"""Splitting a watch into lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kcache
from kcache.transport.lines import LineSplitter


@given(st.lists(st.text(st.characters(exclude_characters="\n", codec="utf-8"))), st.integers(1, 9))
def test_lines_survive_any_chunking(lines, size):
    text, splitter = (
        "".join(f"{line}\n" for line in lines).encode() + b"cut",
        LineSplitter(""),
    )
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert [line.decode()[:-1] for each in chunks for line in splitter.feed(each)] == lines
    assert splitter.pending == 3


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr("kcache.transport.lines.MAX_EVENT_BYTES", 10)
    splitter = LineSplitter("pods")
    assert splitter.feed(b"012345678\n01234") == [b"012345678\n"]
    with pytest.raises(kcache.EventTooLargeError, match="pods is larger than the limit of 10 "):
        splitter.feed(b"567890")
