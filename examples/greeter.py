"""An operator that runs a web server for each Greeting. docs/operator-tutorial.md explains it."""

import asyncio

from kubernetes_asyncio.client import V1Deployment

import kcache
from kcache import controller as kc
from kcache.program import run_controllers


class Spec(kcache.Model):
    who: str


class Status(kcache.Model):
    conditions: list[kcache.Condition] | None = None


class Greeting(kcache.CustomResource, group="example.com", version="v1"):
    spec: Spec
    status: Status | None = None


def server_for(greeting: Greeting) -> dict[str, object]:
    name, labels = greeting.metadata.name, {"example.com/greeting": greeting.metadata.name}
    args = [f"-text=Hi, {greeting.spec.who}!"]
    echo = {"name": "echo", "image": "hashicorp/http-echo", "args": args}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [echo]}}
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def say_goodbye(greeting: Greeting) -> None:
    print(f"Goodbye, {greeting.spec.who}!")


def greeter(api: kcache.ApiClient) -> kc.Controller[Greeting]:
    async def reconcile(key: kc.Key) -> None:
        greeting = await controller.read(key)
        if not greeting or await kc.finalize(api, greeting, "example.com/goodbye", say_goodbye):
            return
        await kc.apply(api, server_for(greeting), field_manager="greeter", owner=greeting)
        server = await kc.read(api, V1Deployment, key.name, key.namespace)
        up = bool(server and server.status and server.status.available_replicas)
        ready = kc.make_condition(greeting, "Ready", up, "Serving" if up else "Starting")
        await kc.apply_status(api, greeting, Status(conditions=[ready]), field_manager="greeter")

    controller = kc.Controller(api, Greeting, reconcile)
    return controller.owns(V1Deployment)


async def main() -> None:
    async with kcache.ApiClient(await kcache.load_configuration()) as api:
        await run_controllers(greeter(api), election=kc.LeaderElection(api, "greeter"))


if __name__ == "__main__":
    asyncio.run(main())
