"""What can be done to organizations, members, keys and projects."""

import secrets
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from kimo.core import crypto
from kimo.core.db.connections import translate_unique_violations
from kimo.core.errors import Invalid
from kimo.core.scheduling import notifications
from projects import passwords, signals
from projects.models import DEFAULT_PROJECT, ApiKey, Member, Organization, Project, hold_organization

KEY_PREFIX = "kimo_"
NAME_TAKEN = {"project_name": Invalid.field("name", "The organization has a project of this name.")}


@transaction.atomic
def create_organization(name: str, *, actor: str, **limits: Any) -> Organization:
    organization = Organization.objects.create(name=name, **limits)
    create_project(organization, DEFAULT_PROJECT, actor=actor)
    return organization


@transaction.atomic
def update_organization(organization: Organization, *, actor: str, **settings: Any) -> None:
    for column, value in settings.items():
        setattr(organization, column, value)
    organization.save(update_fields=list(settings))
    if "spend_cap" in settings:
        signals.spend_cap_set.send(Organization, organization_id=organization.pk, actor=actor)
    if "max_sessions" in settings:
        _announce_quota(organization.pk, actor)


def create_project(
    organization: Organization, name: str, *, actor: str, template: str = "", **limits: Any
) -> Project:
    with translate_unique_violations(NAME_TAKEN):
        hold_organization(organization.pk)
        project = Project(organization=organization, name=name, **limits).save_new(
            reason="Created", actor=actor
        )
        project.refresh_from_db()  # It may be over a cap from the start.
        if template:
            signals.template_requested.send(Project, project=project, template=template, actor=actor)
    return project


def update_project(project: Project, *, actor: str, **settings: Any) -> None:
    if project.name == DEFAULT_PROJECT != settings.get("name", DEFAULT_PROJECT):
        raise Invalid.field("name", "The default project keeps its name.")
    with translate_unique_violations(NAME_TAKEN):
        hold_organization(project.organization_id)
        project.retry_on_conflict(lambda: not settings or project.update_if_current(**settings))
        if "spend_cap" in settings:
            signals.spend_cap_set.send(Project, organization_id=project.organization_id, actor=actor)
            project.refresh_from_db()
    if "max_sessions" in settings:
        _announce_quota(project.organization_id, actor)
    if "closes_at" in settings:
        transaction.on_commit(
            lambda: signals.closing_time_moved.send_robust(Project, project=project, actor=actor)
        )


def disable_project(project: Project, *, actor: str, reason: str = "") -> None:
    reason = reason or "Disabled by staff"
    project.retry_on_conflict(
        lambda: not project.enabled or project.transition_to(Project.disable, reason=reason, actor=actor)
    )
    announce_halt(project, actor=actor)


def announce_halt(project: Project, *, actor: str) -> None:
    transaction.on_commit(lambda: signals.project_halted.send_robust(Project, project=project, actor=actor))


def enable_project(project: Project, *, actor: str, reason: str = "") -> None:
    reason = reason or "Enabled by staff"
    project.retry_on_conflict(
        lambda: project.enabled or project.transition_to(Project.enable, reason=reason, actor=actor)
    )


def create_key(key: ApiKey, secret: str = "") -> str:
    """Save the key and return its secret, which is not kept."""
    if key.staff and (key.project or key.member):
        raise Invalid.field("staff", "A staff key cannot be limited to a project or a member.")
    for field in ("project", "member"):
        if (owner := getattr(key, field)) and owner.organization_id != key.organization_id:
            raise Invalid.field(field, "It belongs to another organization than the key.")
    if not secret:
        secret = KEY_PREFIX + secrets.token_hex(24)
        key.hint = secret[: len(KEY_PREFIX) + 4]
    key.digest = crypto.digest(secret)
    key.save()
    return secret


def revoke_keys(keys: QuerySet[ApiKey]) -> None:
    ids = list(keys.filter(revoked_at=None).values_list("pk", flat=True))
    ApiKey.objects.filter(pk__in=ids, revoked_at=None).update(revoked_at=timezone.now())
    for key_id in ids:
        notifications.publish_change(f"key:{key_id}")


def add_member(organization: Organization, email: str, role: str) -> Member:
    with translate_unique_violations(
        {"member_once": Invalid.field("email", "This person is a member already.")}
    ):
        email = email.lower()
        user, _ = User.objects.get_or_create(username=email, defaults={"email": email, "password": "!"})
        member = Member.objects.create(organization=organization, user=user, role=role)
        passwords.invite(member)
    return member


@transaction.atomic
def change_role(member: Member, role: str) -> None:
    if role != Member.Role.OWNER:
        _keep_an_owner(member)
    member.role = role
    Member.objects.filter(pk=member.pk).update(role=role)


@transaction.atomic
def remove_member(member: Member) -> None:
    _keep_an_owner(member)
    # Locked, so that no key can be made for the member between the next two statements.
    leaving = Member.objects.select_for_update().filter(pk=member.pk)
    revoke_keys(ApiKey.objects.filter(member__in=list(leaving)))
    leaving.delete()
    notifications.publish_change(f"user:{member}")


def _announce_quota(organization_id: str, actor: str) -> None:
    transaction.on_commit(
        lambda: signals.quota_changed.send_robust(Organization, organization_id=organization_id, actor=actor)
    )


def _keep_an_owner(leaving: Member) -> None:
    owners = Member.objects.filter(organization=leaving.organization_id, role=Member.Role.OWNER)
    if list(owners.select_for_update().order_by("pk")) == [leaving]:
        raise Invalid("This is the organization's last owner. Make another member an owner first.")
