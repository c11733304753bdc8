from functools import cached_property
from typing import Any

import msgspec
from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils import timezone
from django_fsm import FSMField, transition
from msgspec import Struct

from environments.catalog.definition import Definition
from kimo.core.db.schema import due_index, newest_first_index
from kimo.core.db.state_machine import Columns
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.scheduling.leases import Leased
from projects.models import InOrganization, Organization

# The `given` name of an image that Kimo has built from a Containerfile.
BUILT_IMAGE = ""
STEP_NAMES = ("build", "resolve", "sbom", "scan", "sign", "unpack", "setup", "boot")


class BuildStep(Struct, frozen=True):
    class State(models.TextChoices):
        PENDING = "pending"
        RUNNING = "running"
        PASSED = "passed"
        FAILED = "failed"
        SKIPPED = "skipped"

    name: str
    state: str = "pending"
    detail: str = ""

    @property
    def is_unfinished(self) -> bool:
        return self.state in (self.State.PENDING, self.State.RUNNING)


class PinnedImage(Struct, frozen=True):
    """An image of a template version whose digest is known."""

    given: str
    """The name that the definition has for the image, or BUILT_IMAGE."""
    pinned: str
    """The name that pods run, as `repository@digest`."""
    sbom: str = ""
    """The key of its SBOM in object storage."""
    scanned: bool = False
    payload: str = ""
    signature: str = ""
    """cosign's signature of `payload`. Both are in base64."""
    passwd: str = ""
    """Its /etc/passwd, as read at the boot step on Kubernetes."""
    account: tuple[int, int] | None = None
    """The user and group ids of its USER, if that step has run it as that user."""
    volumes: tuple[str, ...] | None = None
    """Its VOLUME folders, or None unless the build or resolve step has read them, on Kubernetes."""

    @property
    def signed(self) -> bool:
        return bool(self.signature)


class Template(Leased):
    """One version of a template. Its definition never changes, nor do its images once it is ready."""

    class State(models.TextChoices):
        BUILDING = "building"
        READY = "ready"
        FAILED = "failed"
        DEPRECATED = "deprecated"

    id_prefix = "tpl"
    kind = "template"
    sealed_by = "organization"
    transitional_states = (State.BUILDING,)

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="templates")
    name = models.CharField(max_length=40)
    state = FSMField(choices=State, default=State.BUILDING, editable=False)
    due_at = models.DateTimeField(null=True)
    digest = models.CharField(max_length=71)
    definition_digest = models.CharField(max_length=71, default="")
    stored_definition = models.JSONField()
    sealed_registry_auth = models.TextField(blank=True)
    by_staff = models.BooleanField(default=False)
    is_outdated = models.BooleanField(default=False)
    """Whether a later version became ready while this one was building."""

    stored_steps = models.JSONField(default=list)
    stored_images = models.JSONField(default=list)
    found_volumes = models.JSONField(default=dict, db_default={})
    """The VOLUME folders that pods have found in images whose config Kimo has not read, by program."""
    starting_snapshot_id = models.CharField(max_length=32, blank=True)
    progress = models.JSONField(default=dict)
    """The saved state from which the running build step resumes."""
    log_bytes = models.IntegerField(default=0)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["organization", "name"],
                condition=Q(state="ready", is_outdated=False),
                name="one_ready",
            )
        ]
        indexes = [
            models.Index(fields=["organization", "name", "digest"], name="template_version"),
            newest_first_index("organization", name="template_list"),
            due_index("template_due"),
        ]

    def __str__(self) -> str:
        return f"{self.name}@{self.digest[:19]}"

    @transition(state, source=State.BUILDING, target=State.READY)
    def finish(self) -> None: ...

    @transition(state, source=State.BUILDING, target=State.FAILED)
    def fail(self, cause: str = "") -> Columns:
        """Mark the current build step as failed with `cause`, skip the later ones, and revoke the lease."""
        current_step, steps = self.next_step, self.steps
        for index, step in enumerate(steps):
            if step == current_step:
                steps[index] = BuildStep(step.name, BuildStep.State.FAILED, cause)
            elif step.is_unfinished:
                steps[index] = BuildStep(step.name, BuildStep.State.SKIPPED, "An earlier step failed")
        return {"stored_steps": msgspec.to_builtins(steps), "due_at": due_soon(), **self.revoked_lease()}

    @transition(state, source=State.READY, target=State.DEPRECATED)
    def deprecate(self) -> None: ...

    def event_data(self) -> dict[str, Any]:
        return {"organization": self.organization_id, "name": self.name, "digest": self.digest}

    @cached_property
    def definition(self) -> Definition:
        return msgspec.convert(self.stored_definition, Definition)

    def has_same_files_as(self, other: "Template") -> bool:
        """Return whether the workspaces of both versions begin with the same files."""

        def file_sources(template: Template) -> tuple[object, ...]:
            definition = template.definition
            setup_snapshot_id = template.starting_snapshot_id if definition.setup else None
            return definition.files, definition.archive, setup_snapshot_id

        return file_sources(self) == file_sources(other)

    @property
    def steps(self) -> list[BuildStep]:
        return msgspec.convert(self.stored_steps, list[BuildStep])

    @property
    def next_step(self) -> BuildStep | None:
        return next((step for step in self.steps if step.is_unfinished), None)

    @property
    def images(self) -> dict[str, PinnedImage]:
        """Return the images whose digest is known, keyed by their names in the definition."""
        return {image.given: image for image in self.image_list}

    @property
    def main_image(self) -> PinnedImage | None:
        """Return the main command's image, or None if it is the default one or its digest is not known."""
        return self.images.get(self.definition.image or BUILT_IMAGE)

    @property
    def image_list(self) -> list[PinnedImage]:
        return msgspec.convert(self.stored_images, list[PinnedImage])


class LogPiece(models.Model):
    template = models.ForeignKey(Template, models.CASCADE, related_name="log_pieces")
    data = models.BinaryField()
    written_at = models.DateTimeField(db_default=Now())

    def __str__(self) -> str:
        return f"Log of {self.template_id}"


class Finding(models.Model):
    """A vulnerability that the scan step has found in a package of a version's image."""

    class Severity(models.TextChoices):
        """Ordered from the most severe to the least."""

        CRITICAL = "critical"
        HIGH = "high"
        MEDIUM = "medium"
        LOW = "low"
        UNKNOWN = "unknown"

    template = models.ForeignKey(Template, models.CASCADE, related_name="findings")
    image = models.TextField()
    ecosystem = models.TextField()
    package = models.TextField()
    version = models.TextField()
    advisory = models.TextField()
    severity = models.CharField(max_length=8, choices=Severity)
    fixed_in = models.TextField(blank=True)
    summary = models.TextField(blank=True)
    blocks = models.BooleanField()

    def __str__(self) -> str:
        return f"{self.package} {self.version} ({self.advisory}, {self.severity})"


class Context(InOrganization):
    """An archive that a Containerfile copies from, or that a template's workspaces begin as."""

    digest = models.CharField(max_length=71)
    size_bytes = models.BigIntegerField()
    is_stored = models.BooleanField(default=False)
    touched_at = models.DateTimeField(default=timezone.now)
    """When the archive was last uploaded, or named by a new version."""

    class Meta:
        indexes = [models.Index(fields=["organization", "digest"], name="context_by_digest")]

    def __str__(self) -> str:
        return self.digest

    @property
    def key(self) -> str:
        return f"contexts/v1/{self.organization_id}/{self.pk}"
