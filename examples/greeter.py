"""A small operator: it keeps a ConfigMap with the message of each Greeting.

test_operator.py tests it, and greeter.yaml defines the Greeting resource.
"""

import asyncio
import logging
from typing import Any

from kubernetes_asyncio import client

import kcache

GROUP, VERSION, PLURAL = "example.com", "v1", "greetings"
log = logging.getLogger("greeter")


async def reconcile(api: kcache.ApiClient, greeting: dict[str, Any]) -> None:
    metadata = greeting["metadata"]
    name, namespace = metadata["name"], metadata["namespace"]
    owner = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Greeting", "name": name}
    wanted = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "ownerReferences": [owner | {"uid": metadata["uid"]}]},
        "data": {"message": f"Hello, {greeting['spec']['who']}!"},
    }
    await client.CoreV1Api(api).patch_namespaced_config_map(
        name,
        namespace,
        wanted,
        field_manager="greeter",
        force=True,
        _content_type="application/apply-patch+yaml",
    )
    await client.CustomObjectsApi(api).patch_namespaced_custom_object_status(
        GROUP,
        VERSION,
        namespace,
        PLURAL,
        name,
        {"status": {"observedGeneration": metadata["generation"]}},
        _content_type="application/merge-patch+json",
    )


async def run(api: kcache.ApiClient, *, retry_delay: float = 5) -> None:
    """Reconcile every Greeting whose spec is new, until cancelled."""
    greetings = await api.lister(f"{PLURAL}.{GROUP}")
    informer = api.informer(f"{PLURAL}.{GROUP}")
    queue: asyncio.Queue[tuple[str, str]] = asyncio.Queue()

    def enqueue(greeting: Any) -> None:
        queue.put_nowait((greeting["metadata"]["name"], greeting["metadata"]["namespace"]))

    informer.add_handler(on_add=enqueue, on_update=enqueue)
    try:
        while True:
            key = await queue.get()
            greeting = greetings.get(*key)
            if greeting is None or _is_current(greeting):
                continue
            try:
                await reconcile(api, greeting)
            except client.ApiException as error:
                log.warning("will try %s again: %s", key, error.reason)
                asyncio.get_running_loop().call_later(retry_delay, queue.put_nowait, key)
    finally:
        await informer.close()
        await greetings.close()


def _is_current(greeting: dict[str, Any]) -> bool:
    observed = greeting.get("status", {}).get("observedGeneration")
    return bool(observed == greeting["metadata"]["generation"])


async def main() -> None:
    async with kcache.ApiClient(await kcache.load_configuration()) as api:
        await run(api)


if __name__ == "__main__":
    asyncio.run(main())
