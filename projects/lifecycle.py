"""The operations on organizations, projects, API keys and members."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings as django_settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.dispatch import Signal
from django.utils import timezone

from kimo.core import crypto, money
from kimo.core.db import throttle
from kimo.core.db.connections import translate_unique_violations
from kimo.core.errors import Invalid
from kimo.core.scheduling import notifications
from projects import passwords, quotas, signals
from projects.access import Scope, get_workload_id
from projects.models import (
    DEFAULT_PROJECT,
    STAFF_ENTERED,
    ApiKey,
    Member,
    Organization,
    Ownership,
    Project,
    find_user_by_email,
    lock_organization,
)
from projects.quotas import Quota

KEY_PREFIX = "kimo_"
NAME_TAKEN = {"project_name": Invalid.field("name", "The organization has a project of this name.")}
LIMITS = ("spend_cap", "quota", "max_sessions", "max_instances_per_team")
STAFF_ENTRY_INTERVAL = timedelta(hours=1)
KEY_TAKEN = {"projects_apikey_digest_key": Invalid("This key exists already.")}
ALREADY_MEMBER = {"member_once": Invalid.field("email", "This person is a member already.")}


@transaction.atomic
def create_organization(name: str, *, actor: str, quota: Quota | None = None, **limits: Any) -> Organization:
    """Create an organization with its default project. `quota` changes parts of KIMO_DEFAULT_QUOTA."""
    quota = quotas.merge(django_settings.DEFAULT_QUOTA, quota or {})
    organization = Organization.objects.create(name=name, quota=quota, **limits)
    create_project(organization, DEFAULT_PROJECT, actor=actor)
    return organization


@transaction.atomic
def update_organization(organization: Organization, *, actor: str, **settings: Any) -> None:
    """Save the given columns. A change of limits is recorded, and takes effect."""
    lock_organization(organization.pk)
    organization.refresh_from_db()
    _update(organization, settings, actor)


def create_project(
    organization: Organization, name: str, *, actor: str, template: str = "", **settings: Any
) -> Project:
    """Create a project and, given a `template`, its first environment. Raises Invalid for a name in use."""
    with translate_unique_violations(NAME_TAKEN):
        lock_organization(organization.pk).raise_if_being_deleted()
        project = Project(organization=organization, name=name).save_new(reason="Created", actor=actor)
        project.refresh_from_db()  # Billing may have marked the new project as capped.
        _update(project, settings, actor)
        if template:
            signals.template_requested.send(Project, project=project, template=template, actor=actor)
    return project


def update_project(project: Project, *, actor: str, **settings: Any) -> None:
    """Save the given columns. A change of limits is recorded, and takes effect, as does a new closing time.

    Raises Invalid for a name that is in use, or for renaming the default project.
    """
    if project.name == DEFAULT_PROJECT and settings.get("name", DEFAULT_PROJECT) != DEFAULT_PROJECT:
        raise Invalid.field("name", "The default project keeps its name.")
    with translate_unique_violations(NAME_TAKEN):
        lock_organization(project.organization_id)
        project.refresh_from_db()
        _update(project, settings, actor)
    if "closes_at" in settings:
        send_on_commit(signals.closing_time_moved, Project, project=project, actor=actor)


def _update(tenancy: Organization | Project, settings: dict[str, Any], actor: str) -> None:
    """Save the columns, and record and signal the limits that change. The organization must be locked."""
    if "quota" in settings:
        settings = settings | {"quota": quotas.merge(tenancy.quota, settings["quota"])}
    changes = {
        name: {"from": _to_json(getattr(tenancy, name)), "to": _to_json(settings[name])}
        for name in LIMITS
        if name in settings and settings[name] != getattr(tenancy, name)
    }
    for column, value in settings.items():
        setattr(tenancy, column, value)
    if settings:
        type(tenancy).objects.filter(pk=tenancy.pk).update(**settings)
        notifications.publish_change(tenancy.pk)
    organization_id = tenancy.event_data()["organization"]
    if changes:
        audit(tenancy, "limits_changed", actor=actor, changes=changes)
    if "spend_cap" in settings:
        signals.spend_cap_set.send(Organization, organization_id=organization_id, actor=actor)
        tenancy.refresh_from_db()
    if changes.keys() & {"quota", "max_sessions"}:
        send_on_commit(signals.quota_changed, Organization, organization_id=organization_id, actor=actor)


def _to_json(limit: Any) -> Any:
    return money.format_amount(limit) if isinstance(limit, Decimal) else limit


def audit(instance: Any, action: str, *, actor: str, **details: Any) -> None:
    """Record who did `action` to the object, as an event that is kept for long. Call it in a transaction."""
    event_type = f"{instance._meta.model_name}.{action}"
    data = instance.event_data() | details | {"actor": actor}
    signals.audited.send(
        type(instance),
        event_type=event_type,
        subject=instance.pk,
        data=data,
        workload_id=get_workload_id(instance),
    )


def record_staff_entry(scope: Scope, workload_id: str) -> None:
    """Record the caller's entry if the workload is personal and only staff rights let them in.

    One record stands for all that the caller does there in the next STAFF_ENTRY_INTERVAL.
    """
    if not (scope.staff and workload_id):
        return
    for ownership in Ownership.objects.filter(pk=workload_id).select_related("project"):
        project = ownership.project
        if scope.enters_as_staff(project.organization_id, project.pk, ownership.user_ids):
            data = {"organization": project.organization_id, "project": project.pk, "actor": scope.actor}
            with suppress(throttle.Throttled), transaction.atomic():
                throttle.count_attempt(
                    [throttle.Limit(f"entry/{scope.actor}/{workload_id}", 1, STAFF_ENTRY_INTERVAL)]
                )
                signals.audited.send(
                    Ownership,
                    event_type=STAFF_ENTERED,
                    subject=workload_id,
                    data=data,
                    workload_id=workload_id,
                )


def disable_project(project: Project, *, actor: str, reason: str = "") -> None:
    """Disable the project unless it is disabled already, and have its workloads stopped."""
    reason = reason or "Disabled by staff"
    project.retry_on_conflict(
        lambda: not project.enabled or project.transition_to(Project.disable, reason=reason, actor=actor)
    )
    announce_halt(project, actor=actor)


def announce_halt(project: Project, *, actor: str) -> None:
    """Tell each kind of workload, once the transaction commits, to stop what runs in the project."""
    send_on_commit(signals.project_halted, Project, project=project, actor=actor)


def enable_project(project: Project, *, actor: str, reason: str = "") -> None:
    reason = reason or "Enabled by staff"
    project.retry_on_conflict(
        lambda: project.enabled or project.transition_to(Project.enable, reason=reason, actor=actor)
    )


def create_key(key: ApiKey, secret: str = "") -> str:
    """Validate and save a new key, and return its secret: the given or a random one. Only a hash is kept."""
    if not secret:
        secret = KEY_PREFIX + secrets.token_hex(24)
        key.hint = secret[: len(KEY_PREFIX) + 4]
    key.digest = crypto.digest(secret)
    save_key(key)
    return secret


def save_key(key: ApiKey) -> None:
    """Validate and save a new key that has the `digest` of its secret. Raises Invalid or BeingDeleted."""
    if key.staff and (key.project or key.member):
        raise Invalid.field("staff", "A staff key cannot be limited to a project or a member.")
    for field in ("project", "member"):
        if (owner := getattr(key, field)) and owner.organization_id != key.organization_id:
            raise Invalid.field(field, "It must belong to the same organization as the key.")
    with translate_unique_violations(KEY_TAKEN):
        if (organization := lock_organization(key.organization_id)).deleted_at or key.staff:
            organization.raise_if_being_deleted()
        key.save()


def revoke_keys(keys: QuerySet[ApiKey]) -> None:
    """Revoke those of the keys that are not revoked yet, and tell other processes to stop trusting them."""
    ids = list(keys.filter(revoked_at=None).values_list("pk", flat=True))
    ApiKey.objects.filter(pk__in=ids, revoked_at=None).update(revoked_at=timezone.now())
    for key_id in ids:
        notifications.publish_change(f"key:{key_id}")


def add_member(
    organization: Organization, email: str, role: str, projects: Sequence[str] | None = None
) -> Member:
    """Add and invite the user with this address, who is created if need be. Raises Invalid for a member."""
    organization.raise_if_being_deleted()
    project_ids = resolve_project_limit(organization.pk, role, projects)
    with translate_unique_violations(ALREADY_MEMBER):
        user = get_or_create_user(email)
        member = Member.objects.create(
            organization=organization, user=user, role=role, project_ids=project_ids
        )
        passwords.send_invitation(member)
    return member


def get_or_create_user(email: str) -> User:
    """Return the user whom `find_user_by_email` finds, or else a new one that has no password."""
    email = email.lower()
    return (
        find_user_by_email(email)
        or User.objects.get_or_create(username=email, defaults={"email": email, "password": "!"})[0]
    )


@transaction.atomic
def update_member(member: Member, *, actor: str, role: str = "", **fields: Any) -> None:
    """Set the member's role or `projects`, which sign-in rules then leave alone.

    Raises Invalid if that would leave the organization without an active owner.
    """
    if role and role != Member.Role.OWNER:
        _require_another_owner(member)
    member.refresh_from_db(from_queryset=Member.objects.select_for_update(no_key=True))
    member.role, member.is_from_rule = role or member.role, False
    if "projects" in fields or member.role == Member.Role.OWNER:
        member.project_ids = resolve_project_limit(
            member.organization_id, member.role, fields.get("projects")
        )
    member.save()
    announce_access_change(member.user, actor=actor)


@transaction.atomic
def remove_member(member: Member, *, actor: str) -> None:
    """Delete the membership as `end_membership` does. Raises Invalid for the last active owner."""
    _require_another_owner(member)
    signals.member_removed.send(Member, member=member)
    end_membership(member, actor=actor)


@transaction.atomic
def end_membership(member: Member, *, actor: str) -> None:
    """Delete the membership, revoke its keys, and unshare others' workloads. The member's own are kept."""
    # The lock stops a key from being created for the member between the next two statements.
    leaving = Member.objects.select_for_update().filter(pk=member.pk)
    revoke_keys(ApiKey.objects.filter(member__in=list(leaving)))
    leaving.delete()
    shares = Ownership.shared_with.through.objects.filter(user=member.user_id)
    shares.filter(ownership__project__organization=member.organization_id).delete()
    announce_access_change(member.user, actor=actor)


def announce_access_change(user: User, *, actor: str) -> None:
    """Have whatever acts for the user checked again, now that their memberships or account have changed."""
    signals.access_changed.send(User, user=user, actor=actor)
    notifications.publish_change(f"user:{user.get_username()}")


def resolve_project_limit(
    organization_id: str, role: str, projects: Sequence[str] | None
) -> list[str] | None:
    """Return the ids of the organization's projects with these names or ids, or None for no limit.

    Raises Invalid for an unknown project, and for a limit on an owner.
    """
    if projects is None:
        return None
    if role == Member.Role.OWNER:
        raise Invalid.field("projects", "An owner has all projects.")
    live, ids = Project.objects.filter(organization=organization_id, deleted_at=None), set()
    for name in projects:
        if not (project := live.filter(pk=name).first() or live.filter(name__iexact=name).first()):
            raise Invalid.field("projects", f"The organization has no project {name!r}.")
        ids.add(project.pk)
    return sorted(ids)


def send_on_commit(signal: Signal, sender: type, **arguments: Any) -> None:
    """Send the signal once the transaction commits. A receiver's exception is logged, and not raised."""
    transaction.on_commit(lambda: signal.send_robust(sender, **arguments))


def _require_another_owner(leaving: Member) -> None:
    """Lock the organization's owners, and raise Invalid if `leaving` is one, and no other is active."""
    owners = Member.objects.filter(organization=leaving.organization_id, role=Member.Role.OWNER)
    locked = list(owners.select_related("user").select_for_update(of=["self"]).order_by("pk"))
    if leaving in locked and not any(owner.user.is_active for owner in locked if owner != leaving):
        raise Invalid(
            "This is the organization's last owner who can log in. Make another member an owner first."
        )
