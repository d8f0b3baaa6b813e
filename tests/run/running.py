"""A `kcache run` whose command only waits, so that others can act as its descendants."""

import contextlib
import http.client
import json
import os
import ssl
import subprocess
import sys
from pathlib import Path

_WAIT = "import json, os; print(json.dumps(dict(os.environ)), flush=True); os.read(0, 1)"
_MAIN = "\nimport runpy; runpy.run_module('kcache', run_name='__main__')"


class Tree:
    def __init__(self, process):
        self.process = process
        self.environment = json.loads(process.stdout.readline())
        found = json.loads(Path(self.environment["KCACHE_PROXY_FILE"]).read_text())
        self.url, self.authority = found["url"], found["authority"]
        self.authorization = f"Bearer {found['token']}"

    def connect(self):
        tls = ssl.create_default_context(cadata=self.authority)
        address = self.url.removeprefix("https://")
        return contextlib.closing(http.client.HTTPSConnection(address, context=tls, timeout=60))

    def send(self, connection, path):
        connection.request("GET", path, headers={"Authorization": self.authorization})
        return connection.getresponse()

    def get(self, path):
        with self.connect() as connection, self.send(connection, path) as reply:
            reply.read()
            return reply

    def is_hit(self, path):
        return self.get(path).getheader("X-Kcache-Source") is not None


@contextlib.contextmanager
def running(kubeconfig, *, prelude="", **variables):
    """`prelude` is code that runs first in the proxy's process."""
    command = [sys.executable, "-c", prelude + _MAIN, "run", "--", sys.executable, "-Sc", _WAIT]
    environment = os.environ | {"KUBECONFIG": str(kubeconfig)} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        yield Tree(process)
