"""Keeps a ConfigMap for each Page, and marks the Page as Ready."""

import asyncio

import kcache
from kcache.controller import Controller, apply, apply_status, generation_changed, make_condition
from kcache.program import run_controllers


class Spec(kcache.Model):
    text: str


class Status(kcache.Model):
    conditions: list[kcache.Condition] | None = None


class Page(kcache.CustomResource, group="example.com", version="v1"):
    spec: Spec
    status: Status | None = None


async def main():
    async def reconcile(key):
        if page := await controller.read(key):
            child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": key.name}}
            child["data"] = {"text": page.spec.text}
            await apply(api, child, field_manager="pages", owner=page)
            ready = make_condition(page, "Ready", True, "Stored")
            await apply_status(api, page, Status(conditions=[ready]), field_manager="pages")

    async with kcache.ApiClient(await kcache.load_configuration()) as api:
        # Like kopf, it takes no notice of changes to the status.
        controller = Controller(api, Page, reconcile, workers=20, update_filter=generation_changed)
        await run_controllers(controller.owns("configmaps"))


if __name__ == "__main__":
    asyncio.run(main())
