"""Finalizers, which keep a deleted object until its controller has cleaned up after it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from kubernetes_asyncio.client.exceptions import ApiException

from kcache import ApiClient, ApiError
from kcache.controller.documents import MERGE_PATCH, field, path_of, required, resource_of, send
from kcache.controller.leavers import Leavers, current_leavers
from kcache.controller.reads import get_document
from kcache.controller.threads import call
from kcache.util.checks import check_function, check_text

T = TypeVar("T")

# As client-go's RetryOnConflict. Beyond this, the reconcile's own backoff takes over.
_ATTEMPTS = 5


async def finalize(api: ApiClient, item: T, finalizer: str, cleanup: Callable[[T], object]) -> bool:
    """Keep a finalizer on an object, and return whether the object is being deleted.

    Once it is, this calls `cleanup(item)` and then removes the finalizer. If either fails, the
    next call does both again, so `cleanup` must be safe to repeat. A plain function runs in a
    thread.
    """
    check_function("cleanup", cleanup)
    if not field(item, "metadata", "deletionTimestamp"):
        await add_finalizer(api, item, finalizer)
        return False
    if finalizer in _finalizers(item):
        if leavers := await _leavers_of(api, item):
            leavers.note(finalizer)
        await call(cleanup, item)
        await remove_finalizer(api, item, finalizer)
    return True


async def add_finalizer(api: ApiClient, item: Any, finalizer: str) -> None:
    """Sends nothing if the object has it. Raises if the object is gone or is being deleted."""
    check_text("a finalizer", finalizer)
    if leavers := await _leavers_of(api, item):
        is_there = await leavers.add_finalizer(item, finalizer)
    else:
        is_there = await _set_finalizer(api, item, finalizer, present=True)
    if not is_there:
        name = required(item, "name")
        raise ApiError(f"cannot add the finalizer {finalizer}: {name} is gone", status=404)


async def remove_finalizer(api: ApiClient, item: Any, finalizer: str) -> None:
    """Sends nothing if the object lacks it. An object that is gone is no error."""
    check_text("a finalizer", finalizer)
    await _set_finalizer(api, item, finalizer, present=False)


async def _set_finalizer(api: ApiClient, item: Any, finalizer: str, *, present: bool) -> bool:
    """False if the object is gone, or another of its name has replaced it."""
    uid, resource = required(item, "uid"), await resource_of(api, item)
    path = path_of(resource, required(item, "name"), field(item, "metadata", "namespace"))
    attempts = 0
    while (finalizer in _finalizers(item)) != present:
        others = [each for each in _finalizers(item) if each != finalizer]
        # The patch replaces the whole list, so its version guards other controllers' entries.
        metadata = {
            "finalizers": [*others, finalizer] if present else others,
            "resourceVersion": required(item, "resourceVersion"),
        }
        try:
            await send(api, "PATCH", path, {"metadata": metadata}, content_type=MERGE_PATCH)
            break
        except ApiException as error:
            attempts += 1
            if error.status == 404:
                return False
            if error.status != 409 or attempts == _ATTEMPTS:
                raise
        item = await get_document(api, path)
        if field(item, "metadata", "uid") != uid:
            return False
    return True


async def _leavers_of(api: ApiClient, item: Any) -> Leavers | None:
    """Those of the running controller, if the object is one of its own resource."""
    leavers = current_leavers.get()
    return leavers if leavers and leavers.follows(api, await resource_of(api, item)) else None


def _finalizers(item: Any) -> list[str]:
    return field(item, "metadata", "finalizers") or []
