from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Q
from django_fsm import FSMField, transition

from billing import meters
from billing.metered import Metered, Rate
from environments.runs.file_servers import FileServerOwner
from environments.runs.models import ExecTarget, exec_target_models
from environments.runtime.spec import USER_ID, Owner
from kimo.core.db.schema import due_index, newest_first_index
from kimo.core.db.state_machine import Columns
from kimo.core.scheduling.deadlines import due_soon
from projects.models import Project

ENDED_STATES = ("deleted", "error")
SESSION_KIND = "session"
NO_FILE_SERVER = {"files_wanted_until": None, "files_contact": None, "files_problem": ""}
LIVE = ~Q(state__in=ENDED_STATES)


class Volume(Metered, FileServerOwner):
    class State(models.TextChoices):
        CREATING = "creating"
        AVAILABLE = "available"
        ATTACHED = "attached"
        DELETING = "deleting"
        DELETED = "deleted"
        ERROR = "error"

    id_prefix = "vol"
    kind = "volume"
    transitional_states = (State.CREATING, State.DELETING)
    billed_states = (State.AVAILABLE, State.ATTACHED)

    project = models.ForeignKey(Project, models.PROTECT, related_name="volumes", db_index=False)
    name = models.CharField(max_length=100)
    size_gib = models.PositiveIntegerField("size (GiB)")
    state = FSMField(choices=State, default=State.CREATING, editable=False)
    session_id = models.CharField("session", max_length=32, blank=True)
    helper_user = models.PositiveIntegerField(default=USER_ID, db_default=USER_ID)
    """The user as whom a helper pod can read the files that its last session wrote."""
    files_problem = models.TextField(blank=True, default="", db_default="")
    """What keeps its file server from starting."""
    due_at = models.DateTimeField(null=True, default=due_soon)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                "project", models.functions.Upper("name"), condition=LIVE, name="volume_name"
            )
        ]
        indexes = [
            newest_first_index("organization", name="volume_by_org"),
            due_index("volume_due"),
        ]

    def __str__(self) -> str:
        return self.name

    @transition(state, source=State.CREATING, target=State.AVAILABLE)
    def finish(self) -> None: ...

    @transition(state, source=State.CREATING, target=State.ERROR)
    def fail(self) -> Columns:
        return {"due_at": due_soon()}

    @transition(state, source=State.AVAILABLE, target=State.ATTACHED)
    def attach(self, session_id: str, helper_user: int) -> Columns:
        return {"session_id": session_id, "helper_user": helper_user, **NO_FILE_SERVER}

    @transition(state, source=State.ATTACHED, target=State.AVAILABLE)
    def detach(self) -> Columns:
        return {"session_id": "", **NO_FILE_SERVER}

    @transition(state, source=State.AVAILABLE, target=State.DELETING)
    def delete_data(self) -> Columns:
        return {"due_at": due_soon()}

    @transition(state, source=State.DELETING, target=State.DELETED)
    def mark_deleted(self) -> None: ...

    @transition(state, source=State.ERROR, target=State.DELETED)
    def discard(self) -> Columns:
        """Delete a volume that was never usable. It skips DELETING, where it would hold its name again."""
        return {"due_at": due_soon()}

    def precondition(self) -> Q:
        return super().precondition() & Q(session_id=self.session_id)

    def get_rate(self) -> Rate:
        return Rate(meters.VOLUME, self.size_gib * meters.GIB)

    def event_data(self) -> dict[str, Any]:
        details = {"name": self.name, "size_gib": self.size_gib, "session_id": self.session_id or None}
        return {"organization": self.organization_id, "project": self.project_id, **details}

    def find_session(self) -> ExecTarget | None:
        """Return the session that has the volume, or None."""
        sessions = exec_target_models()[SESSION_KIND]._default_manager
        return sessions.filter(pk=self.session_id).first() if self.session_id else None

    @property
    def may_use_file_server(self) -> bool:
        """Whether no session has it, or a paused one on the local runtime, which stops even the guest."""
        session = self.find_session() if settings.RUNTIME == "local" else None
        return self.state == self.State.AVAILABLE or (session is not None and session.state == "paused")

    @property
    def counter(self) -> str:
        """Return the name of the counter of the organization's live volumes."""
        return f"volumes/{self.organization_id}"

    @property
    def owner(self) -> Owner:
        return Owner(self.kind, self.pk, self.project_id)
