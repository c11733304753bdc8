from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Upper
from django.utils import timezone
from django_fsm import FSMField, transition

from kimo.core.errors import Forbidden
from kimo.core.machine import StateMachine
from kimo.core.models import Resource

DEFAULT_PROJECT = "default"


class ProjectDisabled(Forbidden):
    code = "project_disabled"

    def __init__(self) -> None:
        super().__init__("The project has been disabled by staff, so nothing in it starts.")


class ProjectClosed(Forbidden):
    code = "project_closed"

    def __init__(self, project: "Project") -> None:
        super().__init__(
            f"The project closed at {project.closes_at:%Y-%m-%d %H:%M:%S} UTC, so no instance starts."
        )


class Organization(Resource):
    id_prefix = "org"

    name = models.CharField(max_length=100)
    max_sessions = models.PositiveIntegerField(null=True, blank=True)

    def __str__(self) -> str:
        return self.name


class Member(Resource):
    class Role(models.TextChoices):
        OWNER = "owner"
        MEMBER = "member"

    id_prefix = "mem"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="members")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["organization", "user"], name="member_once")]

    def __str__(self) -> str:
        return self.user.get_username()


class Project(StateMachine):
    class State(models.TextChoices):
        ENABLED = "enabled"
        DISABLED = "disabled"

    id_prefix = "prj"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="projects")
    name = models.CharField(max_length=100)
    state = FSMField(choices=State, default=State.ENABLED, editable=False)
    max_instances_per_team = models.PositiveIntegerField(null=True, blank=True)
    max_sessions = models.PositiveIntegerField(null=True, blank=True)
    closes_at = models.DateTimeField(null=True, blank=True)
    """When its instances end, at the latest."""

    class Meta:
        constraints = [models.UniqueConstraint("organization", Upper("name"), name="project_name")]

    def __str__(self) -> str:
        return self.name

    @transition(state, source=State.ENABLED, target=State.DISABLED)
    def disable(self) -> None: ...

    @transition(state, source=State.DISABLED, target=State.ENABLED)
    def enable(self) -> None: ...

    def summary(self) -> dict[str, Any]:
        return {
            "organization": self.organization_id,
            "project": self.pk,
            "name": self.name,
            "enabled": self.enabled,
        }

    @property
    def closed(self) -> bool:
        return self.closes_at is not None and self.closes_at <= timezone.now()

    @property
    def enabled(self) -> bool:
        return self.state == self.State.ENABLED

    def admit(self) -> None:
        """Raise unless work may start here."""
        if not self.enabled:
            raise ProjectDisabled


def project_is_enabled() -> Exists:
    """For the WHERE of an update to anything that has a `project`."""
    return Exists(Project.objects.filter(pk=OuterRef("project_id"), state=Project.State.ENABLED))


class ApiKey(Resource):
    id_prefix = "key"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="keys")
    project = models.ForeignKey(Project, models.PROTECT, null=True, blank=True, related_name="keys")
    member = models.ForeignKey(Member, models.SET_NULL, null=True, blank=True, related_name="keys")
    name = models.CharField(max_length=100)
    staff = models.BooleanField(default=False)
    digest = models.CharField(max_length=64, unique=True, editable=False, db_collation="C")
    hint = models.CharField(max_length=16, blank=True, editable=False)
    """How a generated secret begins. Empty if the operator chose the secret."""
    revoked_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        verbose_name = "API key"
        constraints = [
            models.CheckConstraint(
                condition=Q(staff=False) | Q(project=None), name="staff_key_has_no_project"
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def role(self) -> str:
        if self.project_id:
            return Member.Role.MEMBER
        return self.member.role if self.member else Member.Role.OWNER
