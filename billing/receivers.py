from typing import Any

from django.dispatch import receiver

from billing import caps, lifecycle
from kimo.core.models import Change
from kimo.core.signals import state_changed
from projects.models import Project, hold_organization
from projects.signals import spend_cap_set


@receiver(state_changed, sender=Project)
def take_in_project(instance: Project, change: Change, **_: Any) -> None:
    if change.source is None:
        lifecycle.open_books(instance.organization_id)
        review_caps(instance.organization_id, change.actor)


@receiver(spend_cap_set)
def review_caps(organization_id: str, actor: str, **_: Any) -> None:
    caps.review(hold_organization(organization_id), actor=actor)
