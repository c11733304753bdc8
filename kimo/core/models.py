from functools import cache
from typing import Any, ClassVar

from django.db import models
from django.utils import timezone

from kimo.core.db.ids import new_id, random_label
from kimo.core.db.schema import id_field

FAILURE = models.Q(target__in=("failed", "Failed", "error"))


class Resource(models.Model):
    """An object that the API names by an opaque id, which is generated on the first save."""

    id_prefix: ClassVar[str]

    id = models.CharField(primary_key=True, max_length=32, editable=False, db_collation="C")
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.pk

    def save(self, **kwargs: Any) -> None:
        if not self.id:
            self.id = new_id(self.id_prefix)
            kwargs["force_insert"] = True
        super().save(**kwargs)


class Change(models.Model):
    """One transition of one object, written in the transaction that made it."""

    kind = models.CharField(max_length=32)
    subject = id_field()
    source = models.CharField(max_length=32, null=True)  # noqa: DJ001 (a new object comes from no state)
    target = models.CharField(max_length=32)
    at = models.DateTimeField()
    reason = models.TextField()
    actor = models.TextField()

    class Meta:
        indexes = [
            models.Index(fields=["subject", "id"], name="change_trace"),
            models.Index(fields=["kind", "-at"], condition=FAILURE, name="change_failures"),
        ]

    def __str__(self) -> str:
        return f"{self.subject}: {self.source} to {self.target}"


class IdempotentRequest(models.Model):
    """The first response to a POST that carried an Idempotency-Key, or to a form of the console."""

    sealed_by = None  # The caller's own key is part of the context.

    key_digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    fingerprint = models.CharField(max_length=64)
    sealed_answer = models.TextField()
    created_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return self.key_digest


class Counter(models.Model):
    """A named count, such as a project's live workloads, that can be checked against a limit."""

    name = models.TextField(primary_key=True, db_collation="C")
    used = models.PositiveIntegerField()

    def __str__(self) -> str:
        return self.name


class ThrottleCounter(models.Model):
    """The number of attempts at something, such as a login, in the window that ends at `lapses_at`."""

    digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    used = models.PositiveIntegerField()
    lapses_at = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "core_tries"

    def __str__(self) -> str:
        return self.digest


class Email(models.Model):
    """A message that has yet to be sent."""

    to = models.TextField()
    subject = models.TextField()
    body = models.TextField()
    attached_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """The id of the object, such as an invoice, whose file is made and attached when this is sent."""
    created_at = models.DateTimeField(default=timezone.now)
    due_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.subject


class Installation(models.Model):
    """One row. Its label marks this database's pods, so that two Kimos can share a namespace."""

    label = models.CharField(max_length=16)

    def __str__(self) -> str:
        return self.label


def new_run_id() -> str:
    return new_id("tst")


class ClusterTest(models.Model):
    """A test that Kimo runs on its Kubernetes cluster with helper pods: its result, and its next run."""

    class Name(models.TextChoices):
        POLICIES = "policies"
        USERS = "users"
        CLAIM = "claim"
        BUILDS = "builds"

    name = models.CharField(primary_key=True, max_length=32, choices=Name, db_collation="C")
    runtime_class = models.TextField(blank=True, default="", db_default="")
    """The RuntimeClass that the test of builds is about. Its result says nothing of another class."""
    passed = models.BooleanField(null=True)
    """None until a run has had a clear result. A run with no clear result leaves it as it is."""
    has_ever_passed = models.BooleanField(default=False)
    problem = models.TextField(blank=True)
    """Why the test has failed."""
    concluded_at = models.DateTimeField(null=True)

    run_id = models.CharField(max_length=32, default=new_run_id, db_collation="C")
    """The owner of the pods of the run that is under way or comes next. No two runs share a pod's name."""
    is_running = models.BooleanField(default=False)
    obstacle = models.TextField(blank=True)
    """What holds that run up, or why the last one had no clear result."""
    due_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name


@cache
def installation_label() -> str:
    """Return the random label that marks this installation's pods, creating it on first use."""
    return Installation.objects.get_or_create(pk=1, defaults={"label": random_label(12)})[0].label
