"""Asks the server who some credentials belong to."""

from __future__ import annotations

import json

from kcache.engine.engine import Engine
from kcache.objects.paths import parse_path
from kcache.transport.backend import Backend
from kcache.transport.messages import Request
from kcache.transport.timeouts import Timeouts

Subject = str
"""All that authorization may depend on. Credentials with equal subjects have equal rights."""

TIMEOUT = 10.0
_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
# It names the token, not the user, and so differs for each token of one service account.
_CREDENTIAL_ID = "authentication.kubernetes.io/credential-id"


async def review(engine: Engine, backend: Backend) -> Subject | None:
    """The subject of a backend's credentials; None if this server never tells.

    Raises if it might tell later, or has rejected them.
    """
    request = Request(
        method="POST",
        url=backend.host + _PATH,
        target=parse_path(_PATH),
        headers={"Accept": "application/json", "Content-Type": "application/json"}
        | dict(await backend.credentials()),
        body={"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"},
        timeouts=Timeouts(TIMEOUT),
        own_credentials=False,
        throttled=False,
        retries=0,
    )
    response = await engine.handle(request, backend)
    if response.status in (403, 404, 405):
        return None
    if not response.ok:
        raise response.refusal("review credentials")
    user = json.loads(response.body or b"")["status"]["userInfo"]
    extra = {key: value for key, value in user.get("extra", {}).items() if key != _CREDENTIAL_ID}
    identity = [user["username"], user.get("uid"), sorted(user.get("groups", ())), extra]
    return json.dumps(identity, sort_keys=True)
