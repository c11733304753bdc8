"""The columns with which callers ask for a file server: a helper pod for files that no other pod serves."""

from datetime import timedelta
from typing import Any

from django.db import models
from django.utils import timezone

from environments.controller import guests
from environments.guest.client import Guest
from environments.runtime.spec import FILE_SERVER, Owner, PodRef
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon

FILE_SERVER_LIFETIME = timedelta(seconds=15)


class FileServerOwner(models.Model):
    """A workload or a volume, whose reconciler runs a file server while one is requested."""

    update_if_current: Any
    """A subclass has this from `StateMachine`."""

    files_wanted_until = models.DateTimeField(null=True)
    """Until when a helper pod should serve its files."""
    files_contact: Any = models.JSONField(null=True)
    """The host, port and generation of that helper pod."""

    class Meta:
        abstract = True

    def request_file_server(self) -> None:
        """Ask the reconciler to keep a helper pod serving the files, unless a recent request covers that."""
        now, until = timezone.now(), self.files_wanted_until
        if until and until - now > FILE_SERVER_LIFETIME / 2:
            return
        if self.update_if_current(files_wanted_until=now + FILE_SERVER_LIFETIME, due_at=due_soon()):
            enqueue_reconcile(self.owner.kind, self.pk)

    @property
    def owner(self) -> Owner:
        raise NotImplementedError

    @property
    def file_server(self) -> Guest | None:
        """The client for the helper pod that serves its files, if one is known to run."""
        if not (contact := self.files_contact):
            return None
        return guests.get_client(PodRef(self.owner, FILE_SERVER, contact["generation"]), contact)

    @property
    def is_file_server_requested(self) -> bool:
        return self.files_wanted_until is not None and self.files_wanted_until > timezone.now()

    @property
    def may_use_file_server(self) -> bool:
        """Whether its files are stored, and a helper pod may change them now."""
        return False
