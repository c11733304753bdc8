from typing import Any

from django.db import models
from django.db.models import Q
from django_fsm import FSMField, transition

from billing import meters
from billing.metered import Metered, Rate
from environments.runtime.spec import Owner
from kimo.core.db.schema import due_index, newest_first_index
from kimo.core.db.state_machine import Columns
from kimo.core.scheduling.deadlines import due_soon
from projects.models import Project

ENDED_STATES = ("deleted", "error")
LIVE = ~Q(state__in=ENDED_STATES)


class Volume(Metered):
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
    def attach(self, session_id: str) -> Columns:
        return {"session_id": session_id}

    @transition(state, source=State.ATTACHED, target=State.AVAILABLE)
    def detach(self) -> Columns:
        return {"session_id": ""}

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

    @property
    def counter(self) -> str:
        """Return the name of the counter of the organization's live volumes."""
        return f"volumes/{self.organization_id}"

    @property
    def owner(self) -> Owner:
        return Owner(self.kind, self.pk, self.project_id)
