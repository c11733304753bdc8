"""Schedules, cancels and finishes the deletion of a project or an organization."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.template.loader import render_to_string
from django.utils import timezone

from kimo.core import console_urls, mail
from kimo.core.errors import Invalid, InvalidTransition
from kimo.core.scheduling import notifications
from projects import signals
from projects.keys import get_usable_keys
from projects.lifecycle import announce_halt, audit, end_membership, revoke_keys, send_on_commit
from projects.models import DEFAULT_PROJECT, Member, Organization, Project, lock_organization

NOT_SCHEDULED = {"delete_at": None, "due_at": None}


@transaction.atomic
def schedule(tenancy: Organization | Project, *, actor: str, confirm: str = "") -> None:
    """Stop all that runs in it, and have it deleted after KIMO_DELETION_GRACE_S, unless that is scheduled.

    Raises Invalid unless `confirm` is its name, and InvalidTransition if it cannot be deleted.
    """
    organization = _lock(tenancy)
    if confirm.casefold() != tenancy.name.casefold():
        raise Invalid.field("confirm", f"Give its name, {tenancy.name!r}, to delete it with all its data.")
    if tenancy.delete_at:
        return
    if isinstance(tenancy, Project) and tenancy.name == DEFAULT_PROJECT:
        raise InvalidTransition("The default project is deleted only with its organization.")
    if tenancy == organization and get_usable_keys().filter(organization=organization, staff=True).exists():
        raise InvalidTransition(
            "This organization has staff keys, which would end with it. Revoke them first."
        )
    delete_at = timezone.now() + timedelta(seconds=settings.DELETION_GRACE_S)
    for each in _with_projects(tenancy, delete_at=None):
        _save(each, delete_at=delete_at, due_at=delete_at)
        audit(each, "deletion_scheduled", actor=actor, delete_at=delete_at)
        if isinstance(each, Project):
            announce_halt(each, actor=actor)
    send_on_commit(signals.quota_changed, Organization, organization_id=organization.pk, actor=actor)
    context = {"tenancy": tenancy, "kind": tenancy._meta.model_name, "actor": actor}
    context["url"] = console_urls.object_url(tenancy)
    subject = f"The {tenancy._meta.model_name} {tenancy.name} will be deleted"
    mail.queue_mail(organization.get_owner_emails(), subject, render_to_string("email/deletion.txt", context))


@transaction.atomic
def cancel(tenancy: Organization | Project, *, actor: str) -> None:
    """Cancel the deletion, with that of the projects it included. Raises InvalidTransition if too late."""
    organization = _lock(tenancy)
    if not tenancy.delete_at:
        return
    if tenancy.delete_at <= timezone.now():
        raise InvalidTransition("Its grace period is over, so its data is being removed.")
    if tenancy != organization and organization.delete_at:
        raise InvalidTransition("Its organization is being deleted. Cancel that first.")
    for each in _with_projects(tenancy, delete_at=tenancy.delete_at):
        _save(each, **NOT_SCHEDULED)
        audit(each, "deletion_cancelled", actor=actor)


@transaction.atomic
def is_grace_over(tenancy: Organization | Project) -> bool:
    """Return whether its data must be removed now. If so, no cancellation can still commit."""
    _lock(tenancy)
    return not tenancy.deleted_at and tenancy.delete_at is not None and tenancy.delete_at <= timezone.now()


@transaction.atomic
def finish(tenancy: Organization | Project, *, actor: str) -> None:
    """Mark it as deleted once its data is gone, and revoke its keys. Owners stay, to read the invoices."""
    if not is_grace_over(tenancy):
        return
    _save(tenancy, deleted_at=timezone.now(), due_at=None)
    revoke_keys(tenancy.keys.all())
    audit(tenancy, "deleted", actor=actor)
    if isinstance(tenancy, Organization):
        for member in tenancy.members.exclude(role=Member.Role.OWNER):
            end_membership(member, actor=actor)
        signals.organization_deleted.send(Organization, organization=tenancy, actor=actor)


def _lock(tenancy: Organization | Project) -> Organization:
    """Lock and return the organization, and reload `tenancy`."""
    organization = lock_organization(tenancy.event_data()["organization"])
    tenancy.refresh_from_db()
    return organization


def _with_projects(tenancy: Organization | Project, **filters: Any) -> list[Organization | Project]:
    """Return a project alone, or an organization with those of its projects that match the filters."""
    return [tenancy] if isinstance(tenancy, Project) else [tenancy, *tenancy.projects.filter(**filters)]


def _save(tenancy: Organization | Project, **columns: Any) -> None:
    for name, value in columns.items():
        setattr(tenancy, name, value)
    tenancy.save(update_fields=list(columns))
    notifications.publish_change(tenancy.pk)
