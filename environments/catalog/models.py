from functools import cached_property
from typing import Any

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition
from msgspec import Struct
from msgspec.structs import replace

from environments.catalog.definition import Definition
from kimo.core.db.state_machine import Columns
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.scheduling.leases import Leased
from projects.models import Organization

# In place of a name, for the image that Kimo built.
BUILT = ""
STEPS = ("build", "resolve", "sbom", "scan", "sign", "unpack", "setup", "boot")


class Step(Struct, frozen=True):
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
    def is_open(self) -> bool:
        return self.state in (self.State.PENDING, self.State.RUNNING)


class Image(Struct, frozen=True):
    given: str
    pinned: str
    """`repository@digest`."""
    sbom: str = ""
    """Its key in object storage."""
    scanned: bool = False
    payload: str = ""
    signature: str = ""
    """These two are cosign's, in base64."""
    passwd: str = ""
    """Its /etc/passwd, as read at the boot step on Kubernetes."""

    @property
    def signed(self) -> bool:
        return bool(self.signature)


class Template(Leased):
    """One version. Its definition never changes, and once it is ready, nor do its images."""

    class State(models.TextChoices):
        BUILDING = "building"
        READY = "ready"
        FAILED = "failed"
        DEPRECATED = "deprecated"

    id_prefix = "tpl"
    kind = "template"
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
    """A later version became ready while this one was building."""

    stored_steps = models.JSONField(default=list)
    stored_images = models.JSONField(default=list)
    starting_snapshot_id = models.CharField(max_length=32, blank=True)
    progress = models.JSONField(default=dict)
    """What the step that is running needs in order to go on."""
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
            models.Index(fields=["organization", "-created_at", "-id"], name="template_list"),
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="template_due"),
        ]

    def __str__(self) -> str:
        return f"{self.name}@{self.digest[:19]}"

    @transition(state, source=State.BUILDING, target=State.READY)
    def finish(self) -> None: ...

    @transition(state, source=State.BUILDING, target=State.FAILED)
    def fail(self, cause: str = "") -> Columns:
        failed = self.next_step

        def closed(step: Step) -> Step:
            if step == failed:
                return replace(step, state=Step.State.FAILED, detail=cause)
            return (
                replace(step, state=Step.State.SKIPPED, detail="An earlier step failed")
                if step.is_open
                else step
            )

        steps = msgspec.to_builtins([closed(step) for step in self.steps])
        return {"stored_steps": steps, "due_at": due_soon(), **self.revoked_lease()}

    @transition(state, source=State.READY, target=State.DEPRECATED)
    def deprecate(self) -> None: ...

    def event_data(self) -> dict[str, Any]:
        return {"organization": self.organization_id, "name": self.name, "digest": self.digest}

    @cached_property
    def definition(self) -> Definition:
        return msgspec.convert(self.stored_definition, Definition)

    def has_files_of(self, other: "Template") -> bool:
        """Return whether the workspaces of both versions begin with the same files."""

        def files(template: Template) -> tuple[object, ...]:
            definition = template.definition
            return definition.files, definition.archive, definition.setup and template.starting_snapshot_id

        return files(self) == files(other)

    @property
    def steps(self) -> list[Step]:
        return msgspec.convert(self.stored_steps, list[Step])

    @property
    def next_step(self) -> Step | None:
        return next((step for step in self.steps if step.is_open), None)

    @property
    def images(self) -> dict[str, Image]:
        """Those whose digest is known, by the name that the definition has for each."""
        return {image.given: image for image in self.image_list}

    @property
    def image_list(self) -> list[Image]:
        return msgspec.convert(self.stored_images, list[Image])


class LogPiece(models.Model):
    template = models.ForeignKey(Template, models.CASCADE, related_name="log_pieces")
    data = models.BinaryField()

    def __str__(self) -> str:
        return f"Log of {self.template_id}"


class Finding(models.Model):
    class Severity(models.TextChoices):
        """The worst first."""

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


class Context(models.Model):
    """An archive that a Containerfile copies from, or that a template's workspaces begin as."""

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="+", db_index=False)
    digest = models.CharField(max_length=71)
    size_bytes = models.BigIntegerField()
    is_stored = models.BooleanField(default=False)
    touched_at = models.DateTimeField(default=timezone.now)
    """When it was last sent, or named by a new version."""

    class Meta:
        indexes = [models.Index(fields=["organization", "digest"], name="context_by_digest")]

    def __str__(self) -> str:
        return self.digest

    @property
    def key(self) -> str:
        return f"contexts/v1/{self.organization_id}/{self.pk}"
