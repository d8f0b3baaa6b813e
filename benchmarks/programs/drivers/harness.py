"""How a driver talks to the benchmark. Drivers run in the programs' own environments."""

import json
import logging
import os
import sys
from collections import defaultdict

NAMESPACE, COUNT = sys.argv[1], int(sys.argv[2])
NAMES = [f"task-{number}" for number in range(COUNT)]
CONTAINERS = [{"name": "base", "image": "registry.example/task"}]


def job(name):
    template = {"spec": {"containers": CONTAINERS, "restartPolicy": "Never"}}
    return {"metadata": {"name": name}, "spec": {"template": template}}


def begin():
    """Say that the imports are done, and wait until the cluster is ready."""
    _report(None)
    sys.stdin.readline()


def finish(outcomes):
    """The benchmark requires these to be the same with and without kcache."""
    _report(outcomes)


def _report(outcomes):
    print("BENCHMARK", json.dumps([outcomes, sum(os.times()[:4])]), flush=True)


class LoggedEvents(logging.Handler):
    """The pod Events that Airflow logs, by pod."""

    def __init__(self):
        super().__init__()
        self.by_pod = defaultdict(list)

    def logger_for(self, pod):
        logger = logging.getLogger(f"benchmark.{pod}")
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.INFO)
        return logger

    def emit(self, record):
        if "Event" in record.msg or record.levelno > logging.INFO:
            self.by_pod[record.name.removeprefix("benchmark.")].append(record.getMessage())
