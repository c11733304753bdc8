"""Retention for the uploads of `copy` steps, and for builds that never began."""

from datetime import timedelta

from environments.compat.e2b.templates import upload_lifecycle
from environments.compat.e2b.templates.models import CopiedFiles, TemplateBuild
from kimo.ops.retention import Rule, delete_all, older_than
from projects.models import Organization

RETENTION_RULES = [
    Rule(
        CopiedFiles,
        older_than("touched_at"),
        upload_lifecycle.RETENTION,
        before_delete=upload_lifecycle.delete_expired,
    ),
    Rule(TemplateBuild, older_than("created_at", version=None), timedelta(days=1)),
]


def purge_organization(organization: Organization, actor: str) -> bool:
    has_no_files = delete_all(CopiedFiles, upload_lifecycle.delete_archives, organization=organization)
    return has_no_files and delete_all(TemplateBuild, organization=organization)
