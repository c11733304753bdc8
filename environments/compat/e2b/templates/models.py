from uuid import uuid4

from django.db import models
from django.utils import timezone

from environments.catalog.models import Template
from projects.models import InOrganization


def new_uuid() -> str:
    return str(uuid4())


class TemplateBuild(InOrganization):
    """A build that the SDK has asked for. It has no version until the SDK has sent its steps."""

    id = models.CharField(primary_key=True, max_length=36, default=new_uuid)
    """A UUID, since the SDK parses it as one."""
    name = models.CharField(max_length=40)
    given_name = models.TextField()
    tags = models.JSONField(default=list)
    """The tags that it was asked to get."""
    tier = models.IntegerField(null=True)
    version = models.ForeignKey(Template, models.CASCADE, null=True, related_name="e2b_builds")
    context_digest = models.CharField(max_length=71, blank=True)
    stored_recipe = models.JSONField(null=True)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(fields=["organization", "name"], name="e2b_build_by_name")]

    def __str__(self) -> str:
        return self.pk


class TagAssignment(models.Model):
    """A tag that a version was given. A tag means the last version to get it whose build has succeeded."""

    version = models.ForeignKey(Template, models.CASCADE, related_name="e2b_tags", db_index=False)
    tag = models.CharField(max_length=128)
    build_id = models.CharField(max_length=36)
    assigned_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["version", "tag"], name="e2b_tag_once")]

    def __str__(self) -> str:
        return self.tag


class CopiedFiles(InOrganization):
    """The uploaded tar archive of one `copy` step, kept until a build puts it into its context."""

    files_hash = models.CharField(max_length=64)
    """The SDK's hash of the files. Kimo cannot check it, so it means something in one organization only."""
    size_bytes = models.BigIntegerField()
    is_stored = models.BooleanField(default=False)
    touched_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(fields=["organization", "files_hash"], name="e2b_files_by_hash")]

    def __str__(self) -> str:
        return self.files_hash

    @property
    def key(self) -> str:
        return f"e2b-files/v1/{self.organization_id}/{self.pk}"
