"""Answers a review of the proxy's own token, by which clients such as kr8s ask who they are."""

from __future__ import annotations

import msgspec
from multidict import CIMultiDict

from kcache.clients.async_owner import SessionBackend
from kcache.objects.documents import dig
from kcache.objects.paths import parse_path
from kcache.transport.messages import Request, Response

_GROUP = "/apis/authentication.k8s.io/v1"


def is_review_of(token: str, request: Request) -> bool:
    is_review = request.method == "POST" and request.url.endswith(f"{_GROUP}/tokenreviews")
    spec = dig(request.body, "spec") if is_review else None
    return dig(spec, "token") == token and not dig(spec, "audiences")


async def review(request: Request, backend: SessionBackend) -> Response:
    """The server does not know that token, and would quote the real one. So ask in another way."""
    path = f"{_GROUP}/selfsubjectreviews"
    question = Request(
        method="POST",
        url=backend.host + path,
        target=parse_path(path),
        headers={"Accept": "application/json"},
        body={"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"},
    )
    response = await backend.engine.transport.send(question, backend)
    if not response.ok:
        return response
    user = dig(msgspec.json.decode(response.body or b""), "status", "userInfo")
    answer = {"metadata": {}, **request.body, "status": {"authenticated": True, "user": user}}
    headers = CIMultiDict({"Content-Type": "application/json"})
    return Response(201, headers, body=msgspec.json.encode(answer))
