from enum import StrEnum
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Upper
from django.utils import timezone
from django_fsm import FSMField, transition

from kimo.core import money
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import Forbidden, KimoError, SpendCapReached
from kimo.core.models import Resource

DEFAULT_PROJECT = "default"
SPEND_NOTICES = ("spend_warning", "spend_cap_reached")
MONEY_DIGITS: dict[str, Any] = {"max_digits": money.DIGITS, "decimal_places": money.PLACES}


class ProjectDisabled(Forbidden):
    code = "project_disabled"

    def __init__(self) -> None:
        super().__init__("The project has been disabled by staff, so nothing in it starts.")


class ProjectClosed(Forbidden):
    code = "project_closed"

    def __init__(self, project: "Project") -> None:
        closes_at = f"{project.closes_at:%Y-%m-%d %H:%M:%S}"
        super().__init__(f"The project closed at {closes_at} UTC, so no instance starts.")


class HaltReason(StrEnum):
    """Why nothing may run in a project. The value is recorded as the reason when a workload is stopped."""

    DISABLED = "Its project was disabled"
    ORGANIZATION_CAP = "Its organization has reached its spend_cap for this month"
    PROJECT_CAP = "Its project has reached its spend_cap for this month"

    def as_error(self) -> KimoError:
        """Return the error for a request to start work in a project that is halted for this reason."""
        if self == HaltReason.DISABLED:
            return ProjectDisabled()
        whose = "project" if self == HaltReason.PROJECT_CAP else "organization"
        return SpendCapReached(
            f"The {whose} has reached its spend_cap. Nothing starts until that is raised, or the month ends."
        )


class Organization(Resource):
    id_prefix = "org"
    extra_events = SPEND_NOTICES

    name = models.CharField(max_length=100)
    max_sessions = models.PositiveIntegerField(null=True, blank=True)
    spend_cap = models.DecimalField(**MONEY_DIGITS, null=True, blank=True)
    billing_details = models.TextField(blank=True)
    """What invoices show under the organization's name, such as an address and a tax number."""

    def __str__(self) -> str:
        return self.name

    def get_owner_emails(self) -> list[str]:
        """Return the email addresses of the organization's active owners."""
        owners = self.members.filter(role=Member.Role.OWNER, user__is_active=True)
        return list(owners.values_list("user__email", flat=True))


def lock_organization(organization_id: str) -> Organization:
    """Lock and return the organization. Whatever changes what it owes or may spend must do this first."""
    return Organization.objects.select_for_update(no_key=True).get(pk=organization_id)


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
    extra_events = SPEND_NOTICES

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="projects")
    name = models.CharField(max_length=100)
    state = FSMField(choices=State, default=State.ENABLED, editable=False)
    max_instances_per_team = models.PositiveIntegerField(null=True, blank=True)
    max_sessions = models.PositiveIntegerField(null=True, blank=True)
    closes_at = models.DateTimeField(null=True, blank=True)
    """The time by which all of the project's instances end."""
    spend_cap = models.DecimalField(**MONEY_DIGITS, null=True, blank=True)
    capped_by = models.CharField(max_length=16, blank=True, editable=False)
    """Whose cap has been reached: "organization" or "project". Billing writes this and `capped_until`."""
    capped_until = models.DateTimeField(null=True, editable=False)

    class Meta:
        constraints = [models.UniqueConstraint("organization", Upper("name"), name="project_name")]

    def __str__(self) -> str:
        return self.name

    @transition(state, source=State.ENABLED, target=State.DISABLED)
    def disable(self) -> None: ...

    @transition(state, source=State.DISABLED, target=State.ENABLED)
    def enable(self) -> None: ...

    def event_data(self) -> dict[str, Any]:
        owners = {"organization": self.organization_id, "project": self.pk}
        return {**owners, "name": self.name, "enabled": self.enabled}

    @property
    def closed(self) -> bool:
        return self.closes_at is not None and self.closes_at <= timezone.now()

    @property
    def enabled(self) -> bool:
        return self.state == self.State.ENABLED

    @property
    def capped(self) -> bool:
        return self.capped_until is not None and self.capped_until > timezone.now()

    @property
    def halt_reason(self) -> HaltReason | None:
        """Return why nothing may run in the project, or None if work may run."""
        if not self.enabled:
            return HaltReason.DISABLED
        return HaltReason[f"{self.capped_by.upper()}_CAP"] if self.capped else None

    def raise_if_halted(self) -> None:
        """Raise ProjectDisabled or SpendCapReached unless work may start in the project."""
        if halt := self.halt_reason:
            raise halt.as_error()


class InOrganization(models.Model):
    """Adds the row's organization. It has no index: a subclass declares those that its queries need."""

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="+", db_index=False)

    class Meta:
        abstract = True


class InProject(InOrganization):
    """Adds the row's organization and project, without indexes."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)

    class Meta:
        abstract = True


def project_is_not_halted() -> Exists:
    """Return a condition for rows that have a `project`: that it is enabled and not at a spend cap."""
    enabled = Project.objects.filter(pk=OuterRef("project_id"), state=Project.State.ENABLED)
    return Exists(enabled.exclude(capped_until__gt=timezone.now()))


class ApiKey(Resource):
    class Only(models.TextChoices):
        INSTANCES = "instances"

    id_prefix = "key"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="keys")
    project = models.ForeignKey(Project, models.PROTECT, null=True, blank=True, related_name="keys")
    member = models.ForeignKey(Member, models.SET_NULL, null=True, blank=True, related_name="keys")
    name = models.CharField(max_length=100)
    staff = models.BooleanField(default=False)
    only = models.CharField(max_length=16, choices=Only, blank=True)
    """If set, the only kind of resource in its project that the key may use."""
    digest = models.CharField(max_length=64, unique=True, editable=False, db_collation="C")
    hint = models.CharField(max_length=16, blank=True, editable=False)
    """The first characters of a generated secret. Empty if the operator chose the secret."""
    revoked_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        verbose_name = "API key"
        constraints = [
            models.CheckConstraint(
                condition=Q(staff=False) | Q(project=None), name="staff_key_has_no_project"
            ),
            models.CheckConstraint(condition=Q(only="") | ~Q(project=None), name="limited_key_has_project"),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def role(self) -> str:
        """Return the key's role: member if it is for one project, else its member's role, else owner."""
        if self.project_id:
            return Member.Role.MEMBER
        return self.member.role if self.member else Member.Role.OWNER
