"""Splits the body of a watch into its events, one to a line."""

from __future__ import annotations

import io

from kcache.errors import EventTooLargeError

# etcd takes 1.5 MiB by default and 10 MiB at the most that is advised; JSON can be six times that.
MAX_EVENT_BYTES = 64 * 1024 * 1024


class LineSplitter:
    """Cuts chunks into whole lines, in linear time. `source` names the watch in errors."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._pieces: list[bytes] = []
        self.pending = 0
        """Bytes of an unfinished line."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes, each with its newline."""
        # `split` looks at one byte at a time, which took a tenth of an informer's CPU.
        lines = io.BytesIO(chunk).readlines()
        rest = lines.pop() if lines and not chunk.endswith(b"\n") else b""
        if self.pending + len(lines[0] if lines else rest) > MAX_EVENT_BYTES:
            raise EventTooLargeError(
                f"an event of {self._source} is larger than the limit of {MAX_EVENT_BYTES} bytes"
            )
        if lines and self._pieces:
            lines[0] = b"".join([*self._pieces, lines[0]])
            self._pieces, self.pending = [], 0
        if rest:
            self._pieces.append(rest)
            self.pending += len(rest)
        return lines
