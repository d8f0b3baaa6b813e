"""Edits to the kubeconfig under `kcache run` end as they would have without it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from kcache.processes.tree import TreeProxy
from kcache.proxy.access import environment_for
from kcache.testing.programs import find_programs

PROXY = TreeProxy(url="https://127.0.0.1:1", token="t", authority="", server="", token_file=None)
FILES = {
    "first": {
        "current-context": "a",
        "contexts": [{"name": "b", "context": {"cluster": "c", "user": "u"}}],
    },
    "second": {
        "contexts": [{"name": "a", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:2"}}],
        "users": [{"name": "u", "user": {"token": "real"}}],
    },
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write():
        for name, document in FILES.items():
            (tmp_path / name).write_text(json.dumps(document))

    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in FILES))
    write()
    return write


def under_the_proxy():
    return environment_for(PROXY, context="a", namespace="default", kubeconfig=None)


@pytest.mark.real  # kubectl comes with the real control plane.
@pytest.mark.parametrize(
    "edits",
    [
        "use-context b",
        "set-context --current --namespace=shop",
        "set-context b --namespace=shop",
        "set-context a --user=other",
        "set-credentials v --token=new; set-cluster d --server=https://127.0.0.1:3;"
        " set-context new --cluster=d --user=v; use-context new",
        "set-credentials u --token=new",
        "rename-context a z",
        "delete-context a",
    ],
)
def test_kubectl_config(write, tmp_path, edits):
    def kubectl(line, environment=None):
        command = [find_programs(None) / "kubectl", "config", *line.split()]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    def files():
        return [kubectl(f"view --raw --kubeconfig {tmp_path / name}") for name in FILES]

    for line in edits.split(";"):
        kubectl(line)
    expected = files()
    write()
    with under_the_proxy() as environment:
        for line in edits.split(";"):
            kubectl(line, environment)
    assert files() == expected


def test_files_are_written_only_if_an_edit_concerns_them(write, tmp_path):
    with under_the_proxy() as environment:
        private = Path(environment["KUBECONFIG"].split(os.pathsep)[0])
        private.write_text(json.dumps(json.loads(private.read_text()) | {"current-context": "b"}))
        # A client that takes KUBECONFIG for one path must not stay on the old cluster unawares.
        assert json.loads(Path(environment["KUBECONFIG"]).read_text())["current-context"] == "b"
    assert yaml.safe_load((tmp_path / "first").read_text())["current-context"] == "b"
    assert (tmp_path / "second").read_text() == json.dumps(FILES["second"])


@pytest.mark.parametrize("text", ["[", "[1]", "contexts: [1]"])
def test_a_ruined_private_file_harms_no_other(write, tmp_path, capfd, text):
    with under_the_proxy() as environment:
        Path(environment["KUBECONFIG"]).write_text(text)
    assert "edits to the kubeconfig are lost" in capfd.readouterr().err
    assert {name: json.loads((tmp_path / name).read_text()) for name in FILES} == FILES
