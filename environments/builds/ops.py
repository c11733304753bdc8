"""The end of a deleted organization's builds, and the removal of the images built on this machine."""

import shutil
from contextlib import suppress

from environments.catalog import lifecycle, registries
from environments.catalog.models import Template
from kimo.core.errors import InvalidTransition
from projects.models import Organization


def purge_organization(organization: Organization, actor: str) -> bool:
    templates = organization.templates.all()
    for template in templates.filter(state=Template.State.BUILDING):
        with suppress(InvalidTransition):
            lifecycle.cancel(template, actor=actor)
    if templates.filter(due_at__isnull=False).exists():
        return False
    for template in templates.only("pk"):
        shutil.rmtree(registries.layout_path(template), ignore_errors=True)
    return True
