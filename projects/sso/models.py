from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Q

from kimo.core.models import Resource
from projects.models import InOrganization, Member

TWO_FACTOR_CONTEXT = "two-factor"


class SignInRule(InOrganization, Resource):
    """Gives a role in an organization to whoever signs in with a group, an email domain, or both."""

    id_prefix = "rul"

    group = models.CharField(max_length=255, blank=True)
    domain = models.CharField("email domain", max_length=255, blank=True)
    role = models.CharField(max_length=16, choices=Member.Role)
    project_ids: Any = models.JSONField(null=True)
    """The ids of the projects that the membership is limited to, or None for all."""
    excluded = models.ManyToManyField(settings.AUTH_USER_MODEL, related_name="+")
    """Those who have been removed from the organization, and whom it must not add again."""

    class Meta:
        verbose_name = "sign-in rule"
        constraints = [
            models.CheckConstraint(condition=~Q(group="", domain=""), name="rule_matches_something")
        ]

    def __str__(self) -> str:
        return " ".join(filter(None, [self.group, self.domain and f"@{self.domain}"]))
