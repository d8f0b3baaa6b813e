"""As with_kopf.py, set up to cost little: async, with no Events and no decoding of replies."""

import kopf
from kubernetes_asyncio import client, config

from benchmarks.operators.pages import APPLY, MERGE, PAGES, child_of, nudges, ready


@kopf.on.startup()
async def start(settings, memo, **_):
    settings.posting.enabled = False
    memo.api = await config.new_client_from_config()


@kopf.on.login()
def login(**options):
    return kopf.login_with_kubeconfig(**options)


@kopf.on.create(*PAGES)
@kopf.on.update(*PAGES)
async def reconcile(body, name, namespace, patch, memo, **_):
    reply = await client.CoreV1Api(memo.api).patch_namespaced_config_map(
        name, namespace, child_of(body), _preload_content=False, **APPLY
    )
    await reply.read()
    reply.raise_for_status()
    patch.status["conditions"] = [ready(body)]


@kopf.on.event("configmaps")
async def restore(type, meta, memo, **_):
    for arguments in nudges(type, meta):
        await client.CustomObjectsApi(memo.api).patch_namespaced_custom_object(*arguments, **MERGE)
