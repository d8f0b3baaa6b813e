"""Sends manifests to the fake and to a real apiserver, and reports where their verdicts differ.

python -m tests.conformance.compare FOLDER...
"""

import argparse
import contextlib
import json
import logging
from collections import Counter
from pathlib import Path

from kcache.testing import ControlPlane, FakeApiServer, ManifestError, load_manifests
from tests.conformance.wire import Wire, eventually

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def read(folder):
    """The distinct objects of every file that holds any. A project has other YAML files too."""
    found = {}
    for file in sorted(Path(folder).rglob("*.y*ml")):
        with contextlib.suppress(ManifestError):
            for each in load_manifests(file):
                found.setdefault(json.dumps(each, sort_keys=True), (file, each))
    return list(found.values())


def collection(real, document):
    """Where an object is created, or None if the real server lacks its kind."""
    version = document["apiVersion"]
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    reply = real.get(root)
    for each in reply["resources"] if reply.status == 200 else ():
        if each["kind"] == document["kind"] and "/" not in each["name"]:
            return f"{root}{'/namespaces/default' * each['namespaced']}/{each['name']}"
    return None


def dry_run(server, path, document):
    document = document | {"metadata": document["metadata"] | {"namespace": "default"}}
    return server.post(path, document, dryRun="All", fieldValidation="Strict")


def define(servers, definition):
    spec = definition["spec"] | {"conversion": None}  # A webhook must never be called.
    served = [version["name"] for version in spec["versions"] if version["served"]]
    for server in servers:
        if server.post(DEFINITIONS, definition | {"spec": spec}).status == 201 and served:
            path = f"/apis/{spec['group']}/{served[0]}/{spec['names']['plural']}"
            eventually(lambda server=server, path=path: server.get(path).status == 200)


def compare(fake, real, objects):
    """Counts the pairs of verdicts. Definitions go first, so that their objects can be judged."""
    counts, definitions = Counter(), []
    kinds = {document["kind"] for _, document in objects}
    for first in (True, False):
        for file, document in objects:
            is_definition = document["kind"] == "CustomResourceDefinition"
            if is_definition != first or not (path := collection(real, document)):
                continue
            replies = [dry_run(server, path, document) for server in (fake, real)]
            verdicts = tuple(reply.status < 300 for reply in replies)
            counts[verdicts] += 1
            if is_definition and verdicts[1] and document["spec"]["names"]["kind"] in kinds:
                definitions.append(document)
            if verdicts[0] != verdicts[1]:
                who = "the real server" if verdicts[0] else "the fake"
                refusal = replies[verdicts[0]].data[:500].decode(errors="replace")
                print(f"{file}: only {who} refuses {document['kind']}: {refusal}")
        while definitions:
            define((fake, real), definitions.pop(0))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    folders = parser.parse_args().folders
    logging.getLogger("kcache.testing").setLevel(logging.ERROR)
    with FakeApiServer() as fake, ControlPlane() as real:
        servers = [Wire(each.configuration, "default") for each in (fake, real)]
        for folder in folders:
            counts = compare(*servers, read(folder))
            accepted, refused = counts[True, True], counts[False, False]
            print(f"{folder}: both accept {accepted} and refuse {refused} of {counts.total()}")
        print("Stored and not enforced:", *fake.unenforced, sep="\n")


if __name__ == "__main__":
    main()
