"""The operations on organizations, projects, API keys and members."""

import secrets
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.dispatch import Signal
from django.utils import timezone

from kimo.core import crypto
from kimo.core.db.connections import translate_unique_violations
from kimo.core.errors import Invalid
from kimo.core.scheduling import notifications
from projects import passwords, signals
from projects.models import DEFAULT_PROJECT, ApiKey, Member, Organization, Project, lock_organization

KEY_PREFIX = "kimo_"
NAME_TAKEN = {"project_name": Invalid.field("name", "The organization has a project of this name.")}
ALREADY_MEMBER = {"member_once": Invalid.field("email", "This person is a member already.")}


@transaction.atomic
def create_organization(name: str, *, actor: str, **limits: Any) -> Organization:
    organization = Organization.objects.create(name=name, **limits)
    create_project(organization, DEFAULT_PROJECT, actor=actor)
    return organization


@transaction.atomic
def update_organization(organization: Organization, *, actor: str, **settings: Any) -> None:
    """Save the given columns, and signal a new spend cap or session quota so that it takes effect."""
    for column, value in settings.items():
        setattr(organization, column, value)
    organization.save(update_fields=list(settings))
    if "spend_cap" in settings:
        signals.spend_cap_set.send(Organization, organization_id=organization.pk, actor=actor)
    if "max_sessions" in settings:
        _send_on_commit(signals.quota_changed, Organization, organization_id=organization.pk, actor=actor)


def create_project(
    organization: Organization, name: str, *, actor: str, template: str = "", **limits: Any
) -> Project:
    """Create a project and, given a `template`, its first environment. Raises Invalid for a name in use."""
    with translate_unique_violations(NAME_TAKEN):
        lock_organization(organization.pk)
        project = Project(organization=organization, name=name, **limits)
        project.save_new(reason="Created", actor=actor)
        project.refresh_from_db()  # Billing may have marked the new project as capped.
        if template:
            signals.template_requested.send(Project, project=project, template=template, actor=actor)
    return project


def update_project(project: Project, *, actor: str, **settings: Any) -> None:
    """Save the given columns, and signal a new spend cap, session quota or closing time.

    Raises Invalid for a name that is in use, or for renaming the default project.
    """
    if project.name == DEFAULT_PROJECT and settings.get("name", DEFAULT_PROJECT) != DEFAULT_PROJECT:
        raise Invalid.field("name", "The default project keeps its name.")
    organization_id = project.organization_id
    with translate_unique_violations(NAME_TAKEN):
        lock_organization(organization_id)
        if settings:
            project.retry_on_conflict(lambda: project.update_if_current(**settings))
        if "spend_cap" in settings:
            signals.spend_cap_set.send(Project, organization_id=organization_id, actor=actor)
            project.refresh_from_db()
    if "max_sessions" in settings:
        _send_on_commit(signals.quota_changed, Organization, organization_id=organization_id, actor=actor)
    if "closes_at" in settings:
        _send_on_commit(signals.closing_time_moved, Project, project=project, actor=actor)


def disable_project(project: Project, *, actor: str, reason: str = "") -> None:
    """Disable the project unless it is disabled already, and have its workloads stopped."""
    reason = reason or "Disabled by staff"
    project.retry_on_conflict(
        lambda: not project.enabled or project.transition_to(Project.disable, reason=reason, actor=actor)
    )
    announce_halt(project, actor=actor)


def announce_halt(project: Project, *, actor: str) -> None:
    """Tell each kind of workload, once the transaction commits, to stop what runs in the project."""
    _send_on_commit(signals.project_halted, Project, project=project, actor=actor)


def enable_project(project: Project, *, actor: str, reason: str = "") -> None:
    reason = reason or "Enabled by staff"
    project.retry_on_conflict(
        lambda: project.enabled or project.transition_to(Project.enable, reason=reason, actor=actor)
    )


def create_key(key: ApiKey, secret: str = "") -> str:
    """Validate and save a new key, and return its secret: the given or a random one. Only a hash is kept."""
    if key.staff and (key.project or key.member):
        raise Invalid.field("staff", "A staff key cannot be limited to a project or a member.")
    for field in ("project", "member"):
        if (owner := getattr(key, field)) and owner.organization_id != key.organization_id:
            raise Invalid.field(field, "It must belong to the same organization as the key.")
    if not secret:
        secret = KEY_PREFIX + secrets.token_hex(24)
        key.hint = secret[: len(KEY_PREFIX) + 4]
    key.digest = crypto.digest(secret)
    key.save()
    return secret


def revoke_keys(keys: QuerySet[ApiKey]) -> None:
    """Revoke those of the keys that are not revoked yet, and tell other processes to stop trusting them."""
    ids = list(keys.filter(revoked_at=None).values_list("pk", flat=True))
    ApiKey.objects.filter(pk__in=ids, revoked_at=None).update(revoked_at=timezone.now())
    for key_id in ids:
        notifications.publish_change(f"key:{key_id}")


def add_member(organization: Organization, email: str, role: str) -> Member:
    """Add and invite the user with this address, who is created if need be. Raises Invalid for a member."""
    with translate_unique_violations(ALREADY_MEMBER):
        email = email.lower()
        user, _ = User.objects.get_or_create(username=email, defaults={"email": email, "password": "!"})
        member = Member.objects.create(organization=organization, user=user, role=role)
        passwords.send_invitation(member)
    return member


@transaction.atomic
def change_role(member: Member, role: str) -> None:
    """Set the member's role. Raises Invalid if that would leave the organization without an owner."""
    if role != Member.Role.OWNER:
        _require_another_owner(member)
    member.role = role
    Member.objects.filter(pk=member.pk).update(role=role)


@transaction.atomic
def remove_member(member: Member) -> None:
    """Delete the membership and revoke its keys. Raises Invalid for the organization's last owner."""
    _require_another_owner(member)
    # The lock stops a key from being created for the member between the next two statements.
    leaving = Member.objects.select_for_update().filter(pk=member.pk)
    revoke_keys(ApiKey.objects.filter(member__in=list(leaving)))
    leaving.delete()
    notifications.publish_change(f"user:{member}")


def _send_on_commit(signal: Signal, sender: type, **arguments: Any) -> None:
    """Send the signal once the transaction commits. A receiver's exception is logged, and not raised."""
    transaction.on_commit(lambda: signal.send_robust(sender, **arguments))


def _require_another_owner(leaving: Member) -> None:
    """Lock the organization's owners, and raise Invalid if `leaving` is the only one."""
    owners = Member.objects.filter(organization=leaving.organization_id, role=Member.Role.OWNER)
    if list(owners.select_for_update().order_by("pk")) == [leaving]:
        raise Invalid("This is the organization's last owner. Make another member an owner first.")
