"""All of a version's steps share one deadline."""

from django.conf import settings
from django.utils import timezone

from environments.catalog.models import Template


def left_s(template: Template) -> float:
    return settings.BUILD_DEADLINE_S - (timezone.now() - template.created_at).total_seconds()


def has_passed(template: Template) -> bool:
    return left_s(template) < 0


def complaint() -> str:
    return f"It was not done after {settings.BUILD_DEADLINE_S:g} s"
