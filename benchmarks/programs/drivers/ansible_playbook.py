"""A playbook on kubernetes.core, which makes, reads, keeps, changes and deletes two objects."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from harness import CONTAINERS, NAMES, NAMESPACE, begin, finish


def tasks(name):
    def apply(kind, **content):
        return {"k8s": {"kind": kind, "name": name, "definition": content}}

    yield apply("ConfigMap", data={"colour": "red"})
    yield apply("Pod", spec={"containers": CONTAINERS})
    yield {"k8s_info": {"kind": "ConfigMap", "name": name}}
    yield {"k8s_info": {"kind": "Pod", "name": name}}
    yield apply("ConfigMap", data={"colour": "red"})
    yield apply("ConfigMap", data={"colour": "blue"})
    yield {"k8s_info": {"kind": "ConfigMap", "name": name}}
    yield {"k8s": {"kind": "ConfigMap", "name": name, "state": "absent"}}


def outcome(result):
    found = result.get("resources") or [result.get("result", {})]
    return [result["changed"], *(each.get("data") for each in found)]


play = {
    "hosts": "localhost",
    "gather_facts": False,
    "collections": ["kubernetes.core"],
    "module_defaults": {"group/kubernetes.core.k8s": {"namespace": NAMESPACE}},
    "tasks": list(itertools.islice(itertools.chain(*map(tasks, NAMES)), len(NAMES))),
}
Path("playbook.json").write_text(json.dumps([play]))
begin()
output = subprocess.check_output(
    [Path(sys.executable).with_name("ansible-playbook"), "playbook.json"],
    stdin=subprocess.DEVNULL,
    env=os.environ | {"ANSIBLE_STDOUT_CALLBACK": "ansible.posix.json"},
)
done = json.loads(output)["plays"][0]["tasks"]
finish({name: outcome(each["hosts"]["localhost"]) for name, each in zip(NAMES, done, strict=True)})
