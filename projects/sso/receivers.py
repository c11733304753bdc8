from typing import Any

from django.dispatch import receiver

from projects.models import Member
from projects.signals import member_removed
from projects.sso import lifecycle


@receiver(member_removed)
def exclude_from_rules(member: Member, **_: Any) -> None:
    lifecycle.exclude_from_rules(member)
