"""The operator of with_kcache.py on kopf, set up to cost little: async, quiet and no Events."""

import datetime
import os

import kopf
from kubernetes_asyncio import client, config

PAGES = ("example.com", "v1", "pages")


@kopf.on.startup()
async def start(settings, memo, **_):
    settings.posting.enabled = False
    memo.api = await config.new_client_from_config(os.environ["KUBECONFIG"])


@kopf.on.cleanup()
async def stop(memo, **_):
    await memo.api.close()


@kopf.on.login()
def login(**options):
    return kopf.login_with_kubeconfig(**options)


@kopf.on.create(*PAGES)
@kopf.on.update(*PAGES)
async def reconcile(body, name, namespace, patch, memo, **_):
    child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}
    child["data"] = {"text": body.spec["text"]}
    kopf.append_owner_reference(child)
    reply = await client.CoreV1Api(memo.api).patch_namespaced_config_map(
        name,
        namespace,
        child,
        field_manager="pages",
        force=True,
        _content_type="application/apply-patch+yaml",
        _preload_content=False,
    )
    await reply.read()
    reply.raise_for_status()
    ready = {"type": "Ready", "status": "True", "reason": "Stored", "message": ""}
    ready |= {"lastTransitionTime": now(), "observedGeneration": body.meta["generation"]}
    patch.status["conditions"] = [ready]


@kopf.on.event("configmaps")
async def restore(type, meta, namespace, memo, **_):
    """What `owns` does: a child that is changed or deleted has its Page reconciled."""
    for owner in meta.get("ownerReferences", ()) if type in ("MODIFIED", "DELETED") else ():
        nudge = {"metadata": {"annotations": {"example.com/child-changed": now()}}}
        await client.CustomObjectsApi(memo.api).patch_namespaced_custom_object(
            *PAGES[:2],
            namespace,
            PAGES[2],
            owner["name"],
            nudge,
            _content_type="application/merge-patch+json",
        )


def now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
