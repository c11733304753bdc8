"""Reaches a volume's files: through the guest of the session that has it, or else through a file server."""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress

from environments.controller.guests import is_listening
from environments.guest.client import Guest, Location
from environments.guest.program.files import DRAFT_PREFIX
from environments.guest.volume_client import FileAttributes, VolumeEntry, VolumeGuest
from environments.runs import files
from environments.runs.connections import threads
from environments.runs.models import ExecTarget
from environments.runtime import storage
from environments.volumes.models import Volume
from kimo.core.api.waiting import MAX_WAIT_S
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid, InvalidTransition, NotReady, Unavailable
from kimo.core.scheduling.notifications import notifier

RENEW_S = 4
# The guest of a paused pod has a hundredth of a processor.
GUEST_TIMEOUT_S = 15
State = Volume.State


class VolumeFiles:
    """The files of one volume, which the functions of `runs.files` take in place of a workload."""

    def __init__(self, volume: Volume) -> None:
        """Raises if the volume's project is halted, or it has no disk and will get none."""
        volume.project.raise_if_halted()
        _check_has_disk(volume)
        self.volume, self.disk_limit_bytes = volume, volume.size_gib * 2**30
        self.organization_id, self.project_id = volume.organization_id, volume.project_id

    def locate(self, path: bytes) -> Location:
        """Return the location of a path in the volume. Raises Invalid if it is absolute, or has `..`."""
        return files.locate("volume", path)._replace(root=storage.volume(self.volume.pk).variable)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[VolumeGuest]:
        """Yield the guest that has the volume, and keep its pod up. Raises NotReady if none comes in time."""
        guest, session = await self._wait_for_guest()
        renewal = asyncio.create_task(self._keep_up(session))
        try:
            yield VolumeGuest(**vars(guest.with_timeout(GUEST_TIMEOUT_S)))
        finally:
            renewal.cancel()

    async def write(
        self,
        at: Location,
        content: AsyncIterable[bytes],
        size: int,
        attributes: FileAttributes,
        *,
        replace: bool,
    ) -> VolumeEntry:
        """Upload a file, which appears whole and with its attributes, and return its status.

        Without `replace`, raises InvalidTransition if the path exists.
        """
        if not at.path:
            raise Invalid.field("path", "The path is a folder.")
        if replace and attributes.uid is attributes.gid is None:
            await files.upload(self, at, content, size, attributes.mode)
            async with self.connect() as guest:
                return await guest.inspect_in_volume(at)
        name = DRAFT_PREFIX.decode() + secrets.token_hex(8)
        draft = at._replace(path=f"{at.path.rpartition('/')[0]}/{name}".lstrip("/"))
        await files.upload(self, draft, content, size)
        async with self.connect() as guest:
            return await guest.publish_in_volume(draft, at, attributes, replace=replace)

    async def _wait_for_guest(self) -> tuple[Guest, ExecTarget | None]:
        """Return the session's guest with the session, or else a file server that listens, with None."""
        async for _ in notifier.changes(self.volume.pk, timeout_s=MAX_WAIT_S, poll_s=0.25):
            guest, session = await in_thread(threads, self._find_guest)
            if guest and (session or await is_listening(guest, timeout_s=0.5)):
                return guest, session
        cause = self.volume.files_problem or self.volume.reason
        raise NotReady(f"The volume's files cannot be reached yet. {cause}.")

    def _find_guest(self) -> tuple[Guest | None, ExecTarget | None]:
        """Return the guest to use, or None if the caller must wait, and the session that it belongs to."""
        (volume := self.volume).refresh_from_db()
        _check_has_disk(volume)
        if volume.may_use_file_server:
            volume.request_file_server()
            return volume.file_server, None
        session = volume.find_session()
        return (session.guest if session else None), session

    async def _keep_up(self, session: ExecTarget | None) -> None:
        """Mark the session as used, or else renew the request for the file server, for ever."""
        while True:
            await asyncio.sleep(min(RENEW_S, session.idle_s / 3) if session else RENEW_S)
            with suppress(Unavailable):
                await in_thread(threads, session.touch if session else self._renew_request)

    def _renew_request(self) -> None:
        self.volume.refresh_from_db()
        self.volume.request_file_server()


def _check_has_disk(volume: Volume) -> None:
    if volume.state not in (State.CREATING, *Volume.billed_states):
        raise InvalidTransition(f"This volume is {volume.state}, so it has no files.")
