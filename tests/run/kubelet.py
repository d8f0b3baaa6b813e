"""A stand-in for the kubelet, with a log that never ends and a container that echoes in capitals.

The apiserver speaks SPDY/3.1 to it, whichever protocol the client chose.
"""

import asyncio
import contextlib
import ssl
import struct
import zlib

import trustme

_SYN_STREAM, _SYN_REPLY, _PING, _FIN = 1, 2, 6, 1
_EXIT_3 = (
    b'{"status": "Failure", "reason": "NonZeroExitCode",'
    b' "details": {"causes": [{"reason": "ExitCode", "message": "3"}]}}'
)


class Kubelet:
    def __init__(self):
        self.log = asyncio.Queue()
        self._serving = set()

    @contextlib.asynccontextmanager
    async def listening(self):
        """Gives its port."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
        async with await asyncio.start_server(self._accept, "127.0.0.1", 0, ssl=tls) as server:
            try:
                yield server.sockets[0].getsockname()[1]
            finally:
                for task in self._serving:
                    task.cancel()
                await asyncio.gather(*self._serving, return_exceptions=True)

    def _accept(self, reader, writer):
        self._serving.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, reader, writer):
        action = (await reader.readuntil(b"\r\n\r\n")).split(b"/")[1]
        if action == b"containerLogs":
            writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            while line := await self.log.get():
                writer.write(b"%x\r\n%s\r\n" % (len(line), line))
            writer.write(b"0\r\n\r\n")
            await reader.read()
            return
        protocol = b"v4.channel.k8s.io" if action == b"exec" else b"portforward.k8s.io"
        writer.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
            b"X-Stream-Protocol-Version: %s\r\n\r\n" % protocol
        )
        await _echo(reader, writer, is_exec=action == b"exec")


async def _echo(reader, writer, *, is_exec):
    """Clients open streams in a fixed order, so their headers need not be read.

    For exec it is errors, stdin, stdout and stderr. For each forwarded connection, errors and data.
    """
    compressor = zlib.compressobj()

    def send(first, content, flags=0):
        writer.write(struct.pack(">II", first, flags << 24 | len(content)) + content)

    while True:
        first, second = struct.unpack(">II", await reader.readexactly(8))
        content, is_last = await reader.readexactly(second & 0xFFFFFF), second >> 24 & _FIN
        if first == 0x80030000 | _SYN_STREAM:
            no_headers = compressor.compress(bytes(4)) + compressor.flush(zlib.Z_SYNC_FLUSH)
            send(0x80030000 | _SYN_REPLY, content[:4] + no_headers)
        elif first == 0x80030000 | _PING:
            send(first, content)
        elif is_exec and first == 3:
            send(5, content.upper(), is_last)
            if is_last:
                send(7, b"", _FIN)
                send(1, _EXIT_3, _FIN)
        elif not is_exec and first < 0x80000000 and first % 4 == 3:
            send(first, content.upper(), is_last)
            if is_last:
                send(first - 2, b"", _FIN)
        await writer.drain()
