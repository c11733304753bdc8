"""Removes the data of a project or an organization whose grace period is over. Each step can be repeated."""

from kimo.ops import hooks
from projects.deletion import lifecycle as deletion
from projects.models import Organization, Project


def purge_project(project_id: str, actor: str) -> None:
    _purge(Project.objects.get(pk=project_id), "purge_project", actor)


def purge_organization(organization_id: str, actor: str) -> None:
    """Remove what the organization's projects share, once all of those are deleted."""
    organization = Organization.objects.get(pk=organization_id)
    if not organization.projects.filter(deleted_at=None).exists():
        _purge(organization, "purge_organization", actor)


def _purge(tenancy: Organization | Project, hook: str, actor: str) -> None:
    """Run the apps' hooks until one has to wait. The deletion stays due until none has to."""
    if deletion.is_grace_over(tenancy) and all(step(tenancy, actor) for step in reversed(hooks.find(hook))):
        deletion.finish(tenancy, actor=actor)
