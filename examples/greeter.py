"""An operator that runs a web server for each Greeting. docs/operator-tutorial.md explains it."""

import asyncio
import logging

import kcache
from kcache.controller import (
    Controller,
    EventRecorder,
    LeaderElection,
    apply,
    apply_status,
    finalize,
    find_condition,
    make_condition,
)
from kcache.program import run_controllers


def server_for(greeting):
    name, spec = greeting["metadata"]["name"], greeting["spec"]
    labels = {"example.com/greeting": name}
    echo = {"name": "echo", "image": "hashicorp/http-echo", "args": [f"-text=Hi, {spec['who']}!"]}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [echo]}}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": pod},
    }


def greeter(api):
    events = EventRecorder(api, "greeter")

    async def say_goodbye(greeting):
        await events.record(greeting, "Goodbye", f"Goodbye, {greeting['spec']['who']}!")

    async def reconcile(key):
        greeting = await controller.read(key)
        if greeting is None or await finalize(api, greeting, "example.com/goodbye", say_goodbye):
            return
        server = await apply(api, server_for(greeting), field_manager="greeter", owner=greeting)
        status = server.get("status", {})
        current = status.get("observedGeneration") == server["metadata"]["generation"]
        up = current and status.get("availableReplicas", 0) > 0
        ready = make_condition(greeting, "Ready", up, "Serving" if up else "Starting")
        await apply_status(api, greeting, {"conditions": [ready]}, field_manager="greeter")
        if ready != find_condition(greeting, "Ready"):
            await events.record(greeting, ready["reason"], f"Ready is {ready['status']}")

    controller = Controller(api, "greetings.example.com", reconcile, resync=600)
    return controller.owns("deployments.apps")


async def main(port=8080, host="127.0.0.1"):
    async with kcache.ApiClient(await kcache.load_configuration()) as api:
        election = LeaderElection(api, "greeter")
        await run_controllers(greeter(api), election=election, port=port, host=host)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    asyncio.run(main())
