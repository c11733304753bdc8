from datetime import datetime

from django.db import models
from django.db.models import Q
from django.utils import timezone

from environments.kinds.challenges.models import LIVE_STATES, Instance
from projects.models import Project

MAX_ID_LENGTH = 64


class Challenge(models.Model):
    """A challenge's settings, as CTFd sent them. `number` is CTFd's id, so a project serves only one CTFd."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    number = models.CharField(max_length=MAX_ID_LENGTH, db_collation="C")
    scenario = models.CharField(max_length=200)
    """The name or id of a template. It is resolved again at each launch."""
    timeout = models.FloatField(null=True)
    until = models.DateTimeField(null=True)
    min = models.PositiveIntegerField(default=0)
    max = models.PositiveIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "number"], name="ctfd_challenge_once")]

    def __str__(self) -> str:
        return self.number


class LaunchQuerySet(models.QuerySet["Launch"]):
    def with_instances(self) -> "LaunchQuerySet":
        return self.select_related("challenge", "instance__project").prefetch_related("instance__template")

    def live(self) -> "LaunchQuerySet":
        has_time_left = Q(instance__expires_at=None) | Q(instance__expires_at__gt=timezone.now())
        return self.filter(has_time_left, instance__state__in=LIVE_STATES)


class Launch(models.Model):
    """The latest instance that a source, which is a team or a player, has had of a challenge."""

    challenge = models.ForeignKey(Challenge, models.CASCADE, related_name="launches", db_index=False)
    source = models.CharField(max_length=MAX_ID_LENGTH, db_collation="C", db_index=True)
    instance = models.OneToOneField(Instance, models.CASCADE, related_name="+")
    renewed_at = models.DateTimeField(null=True)

    objects = LaunchQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["challenge", "source"], name="ctfd_launch_once")]

    def __str__(self) -> str:
        return f"{self.challenge}/{self.source}"

    @property
    def started_at(self) -> datetime:
        return self.instance.started_at or self.instance.created_at

    @property
    def last_renewal(self) -> datetime:
        return self.renewed_at or self.started_at

    def total_ttl(self, timeout: float | None) -> float:
        """Return the TTL from the start that ends `timeout` after the last renewal, at most max_ttl."""
        max_ttl = self.instance.template.definition.max_ttl
        elapsed_s = (self.last_renewal - self.started_at).total_seconds()
        return min(elapsed_s + timeout, max_ttl) if timeout else max_ttl
