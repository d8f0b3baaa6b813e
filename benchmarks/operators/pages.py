"""What the two operators on kopf share."""

import datetime

import kopf

PAGES = ("example.com", "v1", "pages")
APPLY = {"field_manager": "pages", "force": True, "_content_type": "application/apply-patch+yaml"}
MERGE = {"_content_type": "application/merge-patch+json"}


def child_of(page):
    child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": page.meta.name}}
    kopf.append_owner_reference(child, owner=page)
    return child | {"data": {"text": page.spec["text"]}}


def ready(page):
    condition = {"type": "Ready", "status": "True", "reason": "Stored", "message": ""}
    return condition | {"lastTransitionTime": now(), "observedGeneration": page.meta["generation"]}


def nudges(type, meta):
    """What `owns` does: a child that is changed or deleted has its Page reconciled."""
    for owner in meta.get("ownerReferences", ()) if type in ("MODIFIED", "DELETED") else ():
        body = {"metadata": {"annotations": {"example.com/child-changed": now()}}}
        yield *PAGES[:2], meta.namespace, PAGES[2], owner["name"], body


def now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
