from functools import cache
from typing import Any, ClassVar

from django.db import models
from django.utils import timezone

from kimo.core.db.ids import new_id, random_label

FAILURE = models.Q(target__in=("failed", "Failed", "error"))


class Resource(models.Model):
    """Something that the API names by an opaque id."""

    id_prefix: ClassVar[str]

    id = models.CharField(primary_key=True, max_length=32, editable=False, db_collation="C")
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def save(self, **kwargs: Any) -> None:
        if not self.id:
            self.id = new_id(self.id_prefix)
            kwargs["force_insert"] = True
        super().save(**kwargs)


class Change(models.Model):
    """One arrow that one object took, written in the transaction that took it."""

    kind = models.CharField(max_length=32)
    subject = models.CharField(max_length=32, db_collation="C")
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
    """The first answer to a POST that carried an Idempotency-Key."""

    key_digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    fingerprint = models.CharField(max_length=64)
    sealed_answer = models.TextField()
    created_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return self.key_digest


class Counter(models.Model):
    """How many of something there are, where that has a limit."""

    name = models.TextField(primary_key=True, db_collation="C")
    used = models.PositiveIntegerField()

    def __str__(self) -> str:
        return self.name


class ThrottleCounter(models.Model):
    """How often something has been tried lately, where that has a limit."""

    digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    used = models.PositiveIntegerField()
    lapses_at = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "core_tries"

    def __str__(self) -> str:
        return self.digest


class Email(models.Model):
    """One that has yet to be sent."""

    to = models.TextField()
    subject = models.TextField()
    body = models.TextField()
    created_at = models.DateTimeField(default=timezone.now)
    due_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.subject


class Installation(models.Model):
    """One row. Its label marks this database's pods, so that two Kimos can share a namespace."""

    label = models.CharField(max_length=16)

    def __str__(self) -> str:
        return self.label


@cache
def installation_label() -> str:
    return Installation.objects.get_or_create(pk=1, defaults={"label": random_label(12)})[0].label
