"""JupyterHub's KubeSpawner, which has reflectors of its own: start, poll and stop each server."""

import asyncio
from types import SimpleNamespace

from harness import NAMES, NAMESPACE, begin, finish
from jupyterhub.objects import Hub
from kubespawner import KubeSpawner


async def run(number, name):
    user = SimpleNamespace(name=name, escaped_name=name, id=number, url=f"/user/{name}/")
    spawner = KubeSpawner(
        _mock=True, hub=Hub(), user=user, namespace=NAMESPACE, api_token="a", oauth_client_id="b"
    )
    await spawner.start()
    while (code := await spawner.poll()) is None:  # noqa: ASYNC110 (as the hub does)
        await asyncio.sleep(1)
    events = [event["message"] for event in spawner.events]
    await spawner.stop()
    return name, [code, await spawner.poll(), *events]


async def main():
    return dict(await asyncio.gather(*(run(*each) for each in enumerate(NAMES))))


begin()
finish(asyncio.run(main()))
