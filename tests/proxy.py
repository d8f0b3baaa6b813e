"""kcache.testing's request log and faults, for only those clients that go through a proxy.

A test then has a client that suffers faults, and another that reaches the same server directly.
"""

import copy

import pytest

from kcache.testing import FakeApiServer
from kcache.testing.proxy import ForwardingBackend


class Proxy(FakeApiServer):
    """Stands in front of the server of a configuration, be it the fake or a real one."""

    def __init__(self, upstream):
        self.upstream = upstream
        super().__init__()

    @property
    def configuration(self):
        return self.route(self.upstream)

    def route(self, configuration):
        """A copy of a configuration that goes through the proxy."""
        routed = copy.deepcopy(configuration)
        routed.host = self.url
        return routed

    def turn_to(self, upstream):
        self._backend.upstream = self.upstream = upstream

    def seen(self, verb, plural):
        """Requests for a resource or its objects. `get` includes lists."""
        return self.requests.matching(
            verb=("get", "list") if verb == "get" else verb,
            where=lambda request: request.resource == plural,
        )

    def _make_backend(self):
        return ForwardingBackend(self._settings, self._loop, self.upstream, pytest.fail)
