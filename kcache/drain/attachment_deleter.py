"""Deletes the VolumeAttachments of a stuck drain's node, so that its volumes can move."""

from __future__ import annotations

from kcache import Error
from kcache.drain.options import Options
from kcache.drain.progress import Progress
from kcache.drain.requests import Requests
from kcache.drain.volumes import VolumeIndex
from kcache.drain.wakeup import RetryDelay


class AttachmentDeleter:
    """Deletes each VolumeAttachment of one node once."""

    def __init__(
        self,
        node: str,
        requests: Requests,
        volumes: VolumeIndex,
        options: Options,
        progress: Progress,
    ) -> None:
        self.deleted: list[str] = []
        self._node = node
        self._requests = requests
        self._volumes = volumes
        self._options = options
        self._progress = progress
        self._gone: set[str] = set()
        """By UID, since the cache shows them for a moment longer."""

    async def delete(self, kept: set[str], retry: RetryDelay) -> bool:
        """Delete all but those of the `kept` volumes. Returns whether that is done."""
        if self._options.pod_selector:
            kept = kept | {""}  # A disk with no PersistentVolume may belong to a pod that stays.
        for each in self._volumes.attachments(self._node):
            if each.deleting or each.volume in kept or each.uid in self._gone:
                continue
            if not retry.is_due():
                return False
            outcome = await self._requests.delete_attachment(each.name, each.uid)
            if outcome.kind == "accepted":
                self.deleted.append(each.name)
                self._progress.emit("attachment_deleted", f"deleted VolumeAttachment {each.name}")
            elif outcome.kind != "gone":
                raise Error(outcome.message)
            self._gone.add(each.uid)
        return True
