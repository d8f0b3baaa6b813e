import os
import subprocess
import sys
from pathlib import Path

POLLER = Path(__file__).with_name("poller.py")


def test_most_of_its_lists_never_reach_the_server(fake_apiserver):
    program = f"import kcache, runpy; kcache.install(); runpy.run_path({str(POLLER)!r})"
    environment = os.environ | {"KUBECONFIG": str(fake_apiserver.kubeconfig)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "default" in printed.split()
    assert len(fake_apiserver.requests.matching(verb="list", resource="namespaces")) < 50
