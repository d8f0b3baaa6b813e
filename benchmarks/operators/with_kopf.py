"""The operator of with_kcache.py on kopf's defaults: plain handlers and the official client."""

import kopf
from kubernetes import client, config

from benchmarks.operators.pages import APPLY, MERGE, PAGES, child_of, nudges, ready


@kopf.on.startup()
def start(memo, **_):
    memo.api = config.new_client_from_config()


@kopf.on.create(*PAGES)
@kopf.on.update(*PAGES)
def reconcile(body, name, namespace, patch, memo, **_):
    client.CoreV1Api(memo.api).patch_namespaced_config_map(name, namespace, child_of(body), **APPLY)
    patch.status["conditions"] = [ready(body)]


@kopf.on.event("configmaps")
def restore(type, meta, memo, **_):
    for arguments in nudges(type, meta):
        client.CustomObjectsApi(memo.api).patch_namespaced_custom_object(*arguments, **MERGE)
