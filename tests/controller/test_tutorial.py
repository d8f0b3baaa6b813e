import re
from pathlib import Path

import yaml

import kcache
from examples.greeter import greeter
from tests.controller.support import manifest, running

ROOT = Path(__file__).parents[2]


def test_the_tutorial_shows_the_whole_of_the_examples_that_are_tested():
    page = (ROOT / "docs/operator-tutorial.md").read_text()
    shown = "\n\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    files = [(ROOT / "examples" / name).read_text() for name in ("greeter.py", "test_operator.py")]
    assert shown == "\n\n".join(text.partition('"""\n\n')[2] for text in files)
    assert (ROOT / "examples/greeter.yaml").read_text() in page


async def test_the_rights_that_it_lists_suffice(fake_apiserver):
    page, objects = (ROOT / "docs/operator-tutorial.md").read_text(), fake_apiserver.objects
    rules = yaml.safe_load("\n".join(re.findall(r"^- \{apiGroups.*", page, re.M)))
    rbac = manifest("greeter", None) | {"apiVersion": "rbac.authorization.k8s.io/v1"}
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "greeter"},
        "subjects": [{"kind": "User", "name": "alice"}],
    }
    objects.create(rbac | {"kind": "ClusterRole", "rules": rules})
    objects.create(rbac | {"kind": "ClusterRoleBinding"} | binding)
    objects.load(ROOT / "examples/greeter.yaml")
    configuration = fake_apiserver.configuration_for("alice")
    async with kcache.ApiClient(configuration, discovery_cache=None) as api:
        controller = greeter(api)
        async with running(controller.run()):
            await controller.wait_idle(30)
            objects.delete("greeting", "hello")
            await controller.wait_idle(30)
    assert objects.get("greeting", "hello") is None
    assert 403 not in {request.status for request in fake_apiserver.requests}
