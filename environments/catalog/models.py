from functools import cached_property
from typing import Any

import msgspec
from django.db import models
from django.db.models import Q
from django_fsm import FSMField, transition

from environments.catalog.definition import Definition
from kimo.core.machine import StateMachine
from projects.models import Organization


class Template(StateMachine):
    """One version. Its definition never changes."""

    class State(models.TextChoices):
        BUILDING = "building"
        READY = "ready"
        FAILED = "failed"
        DEPRECATED = "deprecated"

    id_prefix = "tpl"
    passing_states = (State.BUILDING,)

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="templates")
    name = models.CharField(max_length=40)
    state = FSMField(choices=State, default=State.BUILDING, editable=False)
    digest = models.CharField(max_length=71)
    stored_definition = models.JSONField()
    sealed_registry_auth = models.TextField(blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["organization", "name"], condition=Q(state="ready"), name="one_ready"
            )
        ]
        indexes = [
            models.Index(fields=["organization", "name", "digest"], name="template_version"),
            models.Index(fields=["organization", "-created_at", "-id"], name="template_list"),
        ]

    def __str__(self) -> str:
        return f"{self.name}@{self.digest[:19]}"

    @transition(state, source=State.BUILDING, target=State.READY)
    def finish(self) -> None: ...

    @transition(state, source=State.BUILDING, target=State.FAILED)
    def fail(self) -> None: ...

    @transition(state, source=State.READY, target=State.DEPRECATED)
    def deprecate(self) -> None: ...

    def summary(self) -> dict[str, Any]:
        return {"organization": self.organization_id, "name": self.name, "digest": self.digest}

    @cached_property
    def definition(self) -> Definition:
        return msgspec.convert(self.stored_definition, Definition)
