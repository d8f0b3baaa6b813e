"""Luigi's KubernetesJobTask, on pykube, a worker process for each Job."""

import os
from pathlib import Path

import luigi
from harness import CONTAINERS, NAMES, NAMESPACE, begin, finish
from luigi.contrib.kubernetes import KubernetesJobTask


class Job(KubernetesJobTask):
    name = luigi.Parameter()
    kubernetes_namespace = NAMESPACE
    # Luigi does not look at KUBECONFIG by itself, and would bypass `kcache run`.
    kubeconfig_path = os.environ["KUBECONFIG"]

    @property
    def spec_schema(self):
        return {"containers": CONTAINERS}

    def output(self):
        return luigi.LocalTarget(self.name)

    def signal_complete(self):
        Path(self.name).touch()


begin()
jobs = [Job(name) for name in NAMES]
luigi.build(jobs, workers=len(jobs), local_scheduler=True, log_level="WARNING")
finish({each.name: each.complete() for each in jobs})
