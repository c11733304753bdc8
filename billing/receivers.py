from typing import Any

from django.dispatch import receiver

from billing import caps, lifecycle
from billing.models import Invoice
from kimo.core import mail
from kimo.core.models import Change
from kimo.core.signals import state_changed
from projects.models import Organization, Project, lock_organization
from projects.signals import organization_deleted, spend_cap_set


def _attach_invoice(invoice_id: str) -> mail.Attachment:
    from billing import documents  # It brings the API's libraries, which would take memory in every process.

    return documents.make_attachment(invoice_id)


mail.attachment_makers[Invoice.id_prefix] = _attach_invoice


@receiver(state_changed, sender=Project)
def set_up_new_project(instance: Project, change: Change, **_: Any) -> None:
    """When a project is created, give its organization a first draft if need be, and apply spend caps."""
    if change.source is None:
        lifecycle.create_first_draft(instance.organization_id)
        apply_spend_caps(instance.organization_id, change.actor)


@receiver(spend_cap_set)
def apply_spend_caps(organization_id: str, actor: str, **_: Any) -> None:
    caps.enforce_caps(lock_organization(organization_id), actor=actor)


@receiver(organization_deleted)
def finalize_last_invoices(organization: Organization, actor: str, **_: Any) -> None:
    for draft in organization.invoices.filter(state=Invoice.State.DRAFT).order_by("period_start"):
        lifecycle.finalize_invoice(draft, actor=actor, reason="Its organization has been deleted")
