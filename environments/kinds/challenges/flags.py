"""Makes and checks flags. Each instance has its own, which identifies its team even after it has ended."""

import secrets
from typing import NamedTuple

from environments.catalog.models import Template
from environments.kinds.challenges.models import Instance, OldFlag
from kimo.core import crypto
from projects.models import Project

VARIABLE = "FLAG"


class FlagVerdict(NamedTuple):
    correct: bool
    shared_from: str | None


def new_secrets(template: Template) -> dict[str, str]:
    """Return the secret variables of a new instance: a random flag with the template's prefix."""
    return {VARIABLE: f"{template.definition.flag_prefix}{{{secrets.token_hex(16)}}}"}


def check(project: Project, template_name: str, team: str, flag: str) -> FlagVerdict:
    """Return whether the flag is the team's own for this challenge, and which other team's it is, if any."""
    # Instances are searched first, because an OldFlag is written before its instance is deleted.
    lookup = {"seat__project": project, "flag_digest": crypto.digest(flag)}
    matches = (model.objects.filter(**lookup).select_related("seat").first() for model in (Instance, OldFlag))
    if not (match := next(filter(None, matches), None)):
        return FlagVerdict(correct=False, shared_from=None)
    if match.seat.team != team:
        return FlagVerdict(correct=False, shared_from=match.seat.team)
    return FlagVerdict(correct=match.seat.template_name == template_name, shared_from=None)
