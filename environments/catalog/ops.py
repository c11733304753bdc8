"""Retention and set-up for templates."""

from environments.catalog import contexts, lifecycle
from environments.catalog.models import Context, LogPiece, Template
from kimo.core.storage import objects
from kimo.ops.retention import Rule, delete_all, in_states, older_than
from projects.models import Organization


def _delete_sboms(ids: list[str]) -> None:
    for template in Template.objects.filter(pk__in=ids):
        for image in filter(lambda image: image.sbom, template.image_list):
            objects.delete(image.sbom)


RETENTION_RULES = [
    Rule(Template, in_states("failed", due_at=None), before_delete=_delete_sboms),
    Rule(LogPiece, older_than("template__changed_at", template__state="deprecated")),
    Rule(Context, contexts.unused_since, contexts.RETENTION, before_delete=contexts.delete_archives),
]


def set_up(demo_organization: Organization | None) -> None:
    """Give the `base` template to each organization that lacks it."""
    for organization in Organization.objects.filter(delete_at=None).exclude(templates__name=lifecycle.BASE):
        lifecycle.ensure_base(organization.pk)


def purge_organization(organization: Organization, actor: str) -> bool:
    for context in Context.objects.filter(organization=organization):
        objects.delete(context.key)
    return delete_all(Template, _delete_sboms, organization=organization) and delete_all(
        Context, organization=organization
    )
