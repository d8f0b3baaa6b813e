"""A shell script that asks kubectl for the phase of each pod, until all have ended."""

import subprocess

from harness import NAMES, NAMESPACE, begin, finish

SCRIPT = """
namespace=$1; shift
while
    phases=$(for pod in "$@"; do
        kubectl get pod "$pod" --namespace "$namespace" -o jsonpath='{.status.phase} '
    done)
    echo "$phases" | grep -qE 'Pending|Running'
do sleep 1; done
echo "$phases"
"""

begin()
phases = subprocess.check_output(["sh", "-ec", SCRIPT, "loop", NAMESPACE, *NAMES], text=True)
finish(dict(zip(NAMES, phases.split(), strict=True)))
