"""Flask under gunicorn with four workers: does each GET show the POST before it?

python -m benchmarks.web_app --python .venv-programs/patterns/bin/python [--rounds 2000]
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from kcache.testing import ControlPlane

APP = """
from flask import Flask
from kubernetes import client, config

config.load_kube_config()
app, v1 = Flask(__name__), client.CoreV1Api()

@app.get("/")
def read():
    return v1.read_namespaced_config_map("counter", "default").data["n"]

@app.post("/")
def increment():
    counter = v1.read_namespaced_config_map("counter", "default")
    counter.data["n"] = str(int(counter.data["n"]) + 1)
    try:
        return v1.replace_namespaced_config_map("counter", "default", counter).data["n"]
    except client.ApiException as error:
        return str(-error.status)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, required=True, help="one with gunicorn and Flask")
    parser.add_argument("--rounds", type=int, default=2000)
    options = parser.parse_args()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        ControlPlane() as plane,
        tempfile.TemporaryDirectory() as home,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        Path(home, "app.py").write_text(APP)
        environment = {"HOME": home, "KCACHE_RUNTIME_DIR": home, "KCACHE": "auto"}
        environment |= {"KUBECONFIG": str(plane.kubeconfig), "PATH": os.defpath}
        create = [plane.kubectl, "create", "configmap", "counter", "--from-literal=n=0"]
        subprocess.run(create, env=environment, check=True, capture_output=True)
        flags = "--workers=4", f"--bind=fd://{listener.fileno()}", "--log-level=warning", "app:app"
        command = [options.python.absolute(), "-m", "gunicorn", *flags]
        with subprocess.Popen(
            command, env=environment, cwd=home, pass_fds=[listener.fileno()]
        ) as server:
            url, stale, conflicts = f"http://127.0.0.1:{listener.getsockname()[1]}", 0, 0
            try:
                for _ in range(options.rounds):
                    written = int(opener.open(url, b"", timeout=60).read())
                    conflicts += written < 0
                    stale += written > int(opener.open(url, timeout=60).read())
            finally:
                server.terminate()
        status = [sys.executable, "-m", "kcache", "status", "-o", "json"]
        totals = json.loads(subprocess.check_output(status, env=environment))["totals"]
    print(f"{options.rounds} rounds: {stale} stale reads, {conflicts} conflicts")
    print(f"{totals['hits']} of {2 * options.rounds} reads from caches; live: {totals['live']}")
    return bool(stale or conflicts)


if __name__ == "__main__":
    sys.exit(main())
