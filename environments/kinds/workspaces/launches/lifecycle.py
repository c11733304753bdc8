"""Creates, follows and deletes launch links."""

from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from environments.kinds.workspaces import lifecycle as environment_lifecycle
from environments.kinds.workspaces.models import LIVE, Environment, LaunchLink, environments
from kimo.core.db import counters
from kimo.core.db.ids import random_label
from kimo.core.errors import Invalid, QuotaExceeded
from projects.models import Project, lock_organization
from projects.people import People

MAX_LINKS = 1000


@transaction.atomic
def create(project: Project, template: str, **ttls: float) -> LaunchLink:
    """Create and return a link for the template's name. Raises Invalid unless that has a page to open."""
    project.raise_if_being_deleted()
    version = environment_lifecycle.resolve_template(project.organization_id, template)
    if "@" in template or not version.definition.http_ports:
        raise Invalid.field("template", "Give the name, with no digest, of a template that has an HTTP port.")
    lock_organization(project.organization_id)
    if LaunchLink.objects.filter(organization=project.organization_id).count() >= MAX_LINKS:
        raise QuotaExceeded(f"An organization can have {MAX_LINKS:,} launch links. Delete one first.")
    place = {"organization_id": project.organization_id, "project": project}
    return LaunchLink.objects.create(**place, template_name=version.name, **ttls)


def delete(link: LaunchLink, *, actor: str) -> None:
    """Delete the link. The environments that it has made stay."""
    LaunchLink.objects.filter(pk=link.pk).delete()


@transaction.atomic
def find_or_create_environment(link: LaunchLink, user: User, *, actor: str) -> Environment:
    """Return the user's oldest environment of the link's project and template, created if there is none."""
    counters.lock(f"launches/{user.pk}")  # A double click must not make two.
    in_project = environments().filter(LIVE, project=link.project_id)
    own = in_project.filter(ownership__owner=user, template__name=link.template_name)
    if environment := own.order_by("created_at").first():
        return environment
    name = f"{link.template_name}-{user.get_username()}"[:90]
    if in_project.filter(name__iexact=name).exists():
        name += f"-{random_label(6)}"
    settings: dict[str, Any] = {"name": name, "agent_ttl_s": link.agent_ttl_s, "app_ttl_s": link.app_ttl_s}
    settings["host"] = f"{link.template_name[:24].strip('-')}-{random_label(10)}"
    return environment_lifecycle.create(
        link.project, link.template_name, actor=actor, people=People(user), **settings
    )
