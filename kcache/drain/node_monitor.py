"""Cordons a node, and notices if it is then uncordoned, deleted or unhealthy."""

from __future__ import annotations

import math

from kcache.drain.caches import SharedCaches
from kcache.drain.nodes import Node
from kcache.drain.options import Options
from kcache.drain.reports import Failure
from kcache.drain.requests import Requests
from kcache.drain.wakeup import Wakeup
from kcache.util import clock

# Without the right to watch nodes, an uncordon is noticed within this time.
_POLL = 5.0


class NodeMonitor:
    """Follows the node of one drain in the cache, and has the server confirm any bad news."""

    def __init__(
        self,
        name: str,
        requests: Requests,
        caches: SharedCaches,
        options: Options,
        wakeup: Wakeup,
    ) -> None:
        self._name = name
        self._requests = requests
        self._caches = caches
        self._cached = caches.nodes
        self._options = options
        self._wakeup = wakeup
        self._uid: str | None = None
        self._read_at = -math.inf
        self._checked: tuple[Node | None, bool] | None = None
        """The cached node, and whether it was unhealthy, when the server was last asked."""

    async def cordon(self) -> tuple[Node | None, bool]:
        """The node if it exists, and whether it had to be cordoned."""
        self._checked = (self._cached.get(self._name), False)
        node, changed = await self._requests.find_node(self._name, patient=True), False
        if node is not None and not node.cordoned:
            changed = True
            if self._options.dry_run is not True:
                node = await self._requests.set_cordon(self._name, node, patient=True)
        self._note(node)
        self._uid = node.uid if node else None
        return node, changed

    def needs_check(self, *, ignore_health: bool) -> bool:
        """Whether the cache shows something wrong that the server has not been asked about."""
        if not self._caches.watches_nodes:
            return self._wakeup.reached(self._read_at + _POLL)
        node, is_unhealthy = self._cached_state()
        is_as_expected = node is not None and node.uid == self._uid and node.cordoned
        if is_as_expected and (ignore_health or not is_unhealthy):
            self._checked = None
            return False
        # By identity: a node that was cordoned and uncordoned again equals its earlier self.
        checked = self._checked
        return checked is None or checked[0] is not node or checked[1] != is_unhealthy

    async def check(self) -> Node | None:
        """The node as the server has it."""
        state = self._cached_state()
        node = await self._requests.find_node(self._name)
        self._checked = state
        self._note(node)
        return node

    def close(self) -> None:
        self._note(None)

    def require_cordoned(self, node: Node) -> None:
        if node.uid != self._uid:
            raise Failure("node_not_found", "the node was deleted, and a new one has its name")
        if not node.cordoned:
            raise Failure("uncordoned", "the node was uncordoned during the drain")

    def why_unhealthy(self, node: Node | None) -> str | None:
        """Health matters only to `delete_when_stuck`."""
        if node is None or not self._options.delete_when_stuck:
            return None
        return node.unhealthy_for(self._options.unhealthy_after, self._wakeup)

    def _note(self, node: Node | None) -> None:
        """Without a watch, what was read stands in for it, as the waits for volumes need that."""
        self._read_at = clock.now()
        if not self._caches.watches_nodes:
            self._cached.pop(self._name, None)
            self._cached.update({self._name: node} if node else {})
            self._wakeup.set()

    def _cached_state(self) -> tuple[Node | None, bool]:
        node = self._cached.get(self._name)
        return node, self.why_unhealthy(node) is not None
