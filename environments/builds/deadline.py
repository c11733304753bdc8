"""The build deadline, which all the steps of a template version share."""

from django.conf import settings
from django.utils import timezone

from environments.catalog.models import Template


def seconds_left(template: Template) -> float:
    """Return the time until the version's build deadline, which is negative once that has passed."""
    return settings.BUILD_DEADLINE_S - (timezone.now() - template.created_at).total_seconds()


def timeout_message() -> str:
    return f"It timed out after {settings.BUILD_DEADLINE_S:g} s"
