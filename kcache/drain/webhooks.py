"""Finds out whether an admission webhook hears evictions.

Operators such as KubeVirt and Strimzi keep a budget closed, and move a pod themselves once their
webhook sees an attempt to evict it. An eviction that is sure to be refused is then worth sending.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine
from typing import Any

from kcache import Error
from kcache.drain.requests import Requests
from kcache.drain.rights import Right
from kcache.drain.volumes import Document
from kcache.util import clock

RESOURCES = (
    "validatingwebhookconfigurations.admissionregistration.k8s.io",
    "mutatingwebhookconfigurations.admissionregistration.k8s.io",
)
# A bare `*` stands for every resource, but for no subresource.
_EVICTIONS = {"pods/eviction", "pods/*", "*/eviction", "*/*"}
# First evictions wait for the answer, so a slow server must not hold it up for long.
_TIME_TO_ANSWER = 5.0
# A webhook that is installed during a drain is noticed after about this long.
_TRUSTED_FOR = 300.0


class Webhooks:
    """Looks at the webhook configurations, but only when asked, which is when a budget blocks."""

    def __init__(
        self,
        requests: Requests,
        spawn: Callable[[Coroutine[Any, Any, None], str], asyncio.Task[None]],
        on_answer: Callable[[], None],
    ) -> None:
        self.may_list: bool | None = None
        self._requests = requests
        self._spawn = spawn
        self._on_answer = on_answer
        self._task: asyncio.Task[None] | None = None
        self._may_hear = True
        self._looked_at = -math.inf

    def may_hear(self, since: float) -> bool:
        """Whether a look after the time `since` failed to rule them out.

        False until that look has ended. `on_answer` is called then.
        """
        is_known = self._looked_at >= since
        is_outdated = not self._may_hear and clock.now() > self._looked_at + _TRUSTED_FOR
        if (is_outdated or not is_known) and (self._task is None or self._task.done()):
            self._task = self._spawn(self._look(), "look for eviction webhooks")
            self._task.add_done_callback(lambda _: self._on_answer())
        return is_known and self._may_hear

    async def _look(self) -> None:
        began, may_hear = clock.now(), True
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(_TIME_TO_ANSWER):
                may_hear = await self._find_any()
        self._looked_at, self._may_hear = began, may_hear

    async def _find_any(self) -> bool:
        # Ask first: a refused read of these is the kind of thing that audit alerts look for.
        if self.may_list is None:
            answers = [await self._requests.may(Right("list", each)) for each in RESOURCES]
            self.may_list = None if None in answers else all(answers)
        if not self.may_list:
            return True
        return any(map(hears_evictions, await self._requests.list_webhook_configurations()))


def hears_evictions(configuration: Document) -> bool:
    """By the rules alone. Selectors and match conditions are taken to let every pod through."""
    return any(
        {"CREATE", "*"} & set(rule.get("operations") or ())
        and {"", "*"} & set(rule.get("apiGroups") or ())
        and _EVICTIONS & set(rule.get("resources") or ())
        and rule.get("scope") != "Cluster"
        for webhook in configuration.get("webhooks") or ()
        for rule in webhook.get("rules") or ()
    )
