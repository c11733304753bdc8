import time
from enum import StrEnum
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Upper
from django.utils import timezone
from django_fsm import FSMField, transition

from kimo.core import money
from kimo.core.db.schema import due_index, id_field
from kimo.core.db.state_machine import StateMachine
from kimo.core.errors import Forbidden, KimoError, SpendCapReached
from kimo.core.models import ClusterTest, Resource

DEFAULT_PROJECT = "default"
SPEND_NOTICES = ("spend_warning", "spend_cap_reached")
TENANCY_EVENTS = (*SPEND_NOTICES, "limits_changed", "deletion_scheduled", "deletion_cancelled", "deleted")
STAFF_ENTERED = "environment.staff_entered"
MONEY_DIGITS: dict[str, Any] = {"max_digits": money.DIGITS, "decimal_places": money.PLACES}
POLICY_CACHE_S = 2
FIX_NETWORK_POLICIES = "Install a network plugin that enforces them, such as Calico or Cilium"


class ProjectDisabled(Forbidden):
    code = "project_disabled"

    def __init__(self) -> None:
        super().__init__("The project has been disabled by staff, so nothing in it starts.")


class ProjectClosed(Forbidden):
    code = "project_closed"

    def __init__(self, project: "Project") -> None:
        closes_at = f"{project.closes_at:%Y-%m-%d %H:%M:%S}"
        super().__init__(f"The project closed at {closes_at} UTC, so no instance starts.")


class BeingDeleted(Forbidden):
    code = "being_deleted"


class IsolationRequired(Forbidden):
    code = "isolation_required"

    def __init__(self) -> None:
        super().__init__(
            "Only the operator's own organization can run workloads, because this cluster does not enforce "
            f"NetworkPolicies. For the operator: {FIX_NETWORK_POLICIES}, and run `kimo doctor`. "
            "Or set KIMO_ISOLATION=optional, to let workloads reach each other and the cluster's network."
        )


class HaltReason(StrEnum):
    """Why nothing may run in a project. The value is recorded as the reason when a workload is stopped."""

    DISABLED = "Its project was disabled"
    DELETION = "Its project is being deleted"
    ORGANIZATION_CAP = "Its organization has reached its spend_cap for this month"
    PROJECT_CAP = "Its project has reached its spend_cap for this month"
    NO_ISOLATION = "The cluster does not enforce NetworkPolicies, so only the operator's organization runs"

    def as_error(self) -> KimoError:
        """Return the error for a request to start work in a project that is halted for this reason."""
        if self == HaltReason.DISABLED:
            return ProjectDisabled()
        if self == HaltReason.DELETION:
            return BeingDeleted("The project is being deleted, so nothing in it starts.")
        if self == HaltReason.NO_ISOLATION:
            return IsolationRequired()
        whose = "project" if self == HaltReason.PROJECT_CAP else "organization"
        return SpendCapReached(
            f"The {whose} has reached its spend_cap. Nothing starts until that is raised, or the month ends."
        )


class Tenancy(models.Model):
    """What an organization and a project both have: a quota, and a deletion with a grace period.

    The row outlasts its deletion, because usage and invoices refer to it.
    """

    quota = models.JSONField(default=dict, db_default={})
    """The limits by their names in `quotas.Use`. One that is left out does not apply."""
    delete_at = models.DateTimeField(null=True, editable=False)
    """When its grace period ends, if its deletion has been asked for. Nothing runs in it meanwhile."""
    deleted_at = models.DateTimeField(null=True, editable=False)
    due_at = models.DateTimeField(null=True, editable=False)
    """When the next step of its deletion is due."""

    class Meta:
        abstract = True

    def raise_if_being_deleted(self) -> None:
        if self.delete_at:
            raise BeingDeleted(
                f"The {self._meta.verbose_name} is {'deleted' if self.deleted_at else 'being deleted'}."
            )


class Organization(Tenancy, Resource):
    id_prefix = "org"
    extra_events = TENANCY_EVENTS

    name = models.CharField(max_length=100)
    max_sessions = models.PositiveIntegerField(null=True, blank=True)
    spend_cap = models.DecimalField(**MONEY_DIGITS, null=True, blank=True)
    billing_details = models.TextField(blank=True)
    """What invoices show under the organization's name, such as an address and a tax number."""

    class Meta:
        indexes = [due_index("organization_due")]

    def __str__(self) -> str:
        return self.name

    def event_data(self) -> dict[str, Any]:
        return {"organization": self.pk, "name": self.name}

    def get_owner_emails(self) -> list[str]:
        """Return the email addresses of the organization's active owners."""
        owners = self.members.filter(role=Member.Role.OWNER, user__is_active=True)
        return list(owners.values_list("user__email", flat=True))


def lock_organization(organization_id: str) -> Organization:
    """Lock and return the organization. Whatever changes what it owes or may spend must do this first."""
    return Organization.objects.select_for_update(no_key=True).get(pk=organization_id)


def operator_organization_id() -> str:
    """Return the id of the first organization, which setup makes. No other takes over if it is deleted."""
    return Organization.objects.order_by("created_at").values_list("pk", flat=True).first() or ""


def sole_organization_id() -> str:
    """Return the only organization that may run workloads on an unprotected network, or "" if all may.

    The answer may be a moment old, since it is asked for each of many workloads in turn.
    """
    if settings.RUNTIME != "kubernetes" or settings.ISOLATION_IS_OPTIONAL:
        return ""
    return _find_sole_organization_id(time.monotonic() // POLICY_CACHE_S)


@lru_cache(maxsize=1)
def _find_sole_organization_id(period: float) -> str:
    """Return the operator's organization if the test of policies has failed. `period` expires the cache."""
    has_failed = ClusterTest.objects.filter(name=ClusterTest.Name.POLICIES, passed=False).exists()
    return operator_organization_id() if has_failed else ""


def lacks_isolation(organization_id: str) -> bool:
    """Return whether the organization may run nothing, because the cluster enforces no NetworkPolicies."""
    return sole_organization_id() not in ("", organization_id)


class Member(Resource):
    class Role(models.TextChoices):
        OWNER = "owner"
        MEMBER = "member"
        USER = "user"

    id_prefix = "mem"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="members")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role)
    project_ids: Any = models.JSONField(null=True)
    """The ids of the projects that the member is limited to, or None for all. An owner has no limit."""
    is_from_rule = models.BooleanField(default=False, db_default=False)
    """Whether a sign-in rule made the membership, so that the rules also change and remove it."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["organization", "user"], name="member_once")]

    def __str__(self) -> str:
        return self.user.get_username()


class Project(Tenancy, StateMachine):
    class State(models.TextChoices):
        ENABLED = "enabled"
        DISABLED = "disabled"

    id_prefix = "prj"
    extra_events = TENANCY_EVENTS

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
        constraints = [
            models.UniqueConstraint(
                "organization", Upper("name"), condition=Q(deleted_at=None), name="project_name"
            )
        ]
        indexes = [due_index("project_due")]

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
        if self.delete_at:
            return HaltReason.DELETION
        if not self.enabled:
            return HaltReason.DISABLED
        if lacks_isolation(self.organization_id):
            return HaltReason.NO_ISOLATION
        return HaltReason[f"{self.capped_by.upper()}_CAP"] if self.capped else None

    def raise_if_halted(self) -> None:
        """Raise the error of the project's `halt_reason`, if it has one."""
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
    """Return a condition for rows that have a `project`: that it has no `halt_reason`."""
    enabled = Project.objects.filter(pk=OuterRef("project_id"), state=Project.State.ENABLED, delete_at=None)
    if sole := sole_organization_id():
        enabled = enabled.filter(organization=sole)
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
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField("last used", null=True, editable=False)
    created_by = models.TextField(blank=True, default="", db_default="", editable=False)
    """The actor who created it, if that is known."""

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
        """Return the key's role: its member's, or else owner. A key for one project is a member at most."""
        role = self.member.role if self.member else Member.Role.OWNER
        return Member.Role.MEMBER if self.project_id and role == Member.Role.OWNER else role

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"


class Ownership(models.Model):
    """Makes a workload personal, together with its runs, snapshots and events, which can outlive it.

    It names users and not members, so that someone who leaves and comes back finds their work again.
    """

    workload_id = id_field(primary_key=True)
    project = models.ForeignKey(Project, models.PROTECT, related_name="+")
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    shared_with = models.ManyToManyField(settings.AUTH_USER_MODEL, related_name="shared_workloads")

    def __str__(self) -> str:
        return self.owner.get_username() if self.owner else "a deleted user"

    @property
    def user_ids(self) -> frozenset[int]:
        """The ids of its owner and of those that it is shared with."""
        return frozenset(filter(None, [self.owner_id, *(user.pk for user in self.shared_with.all())]))

    @property
    def shared_names(self) -> list[str]:
        return sorted(user.get_username() for user in self.shared_with.all())


def find_user_by_email(email: str) -> User | None:
    """Return the user who has this address as their name, or else the only one who has it as their email."""
    matches = User.objects.filter(username=email.lower()) or User.objects.filter(email__iexact=email)[:2]
    return matches[0] if len(matches) == 1 else None
