"""Runs a command in a process of its own."""

import asyncio
import contextlib
import sys
from asyncio.subprocess import PIPE
from typing import NamedTuple

KCACHE = (sys.executable, "-m", "kcache")


class Finished(NamedTuple):
    code: int
    out: str
    error: str


@contextlib.asynccontextmanager
async def started(*words, stdout=PIPE, stderr=PIPE):
    process = await asyncio.create_subprocess_exec(*words, stdout=stdout, stderr=stderr)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def run(*words):
    async with started(*words) as process:
        out, error = await process.communicate()
    return Finished(process.returncode, out.decode(), error.decode())
