"""Each instance has its own flag, which tells whose it was for good."""

import secrets
from typing import NamedTuple

from environments.catalog.models import Template
from environments.kinds.challenges.models import Instance, OldFlag
from kimo.core import crypto
from projects.models import Project

VARIABLE = "FLAG"


class Verdict(NamedTuple):
    correct: bool
    shared_from: str | None


def new_secrets(template: Template) -> dict[str, str]:
    return {VARIABLE: f"{template.definition.flag_prefix}{{{secrets.token_hex(16)}}}"}


def check(project: Project, template_name: str, team: str, flag: str) -> Verdict:
    # In this order, since an OldFlag is written before its instance is removed.
    which = {"seat__project": project, "flag_digest": crypto.digest(flag)}
    holders = (model.objects.filter(**which).select_related("seat").first() for model in (Instance, OldFlag))
    if not (holder := next(filter(None, holders), None)):
        return Verdict(correct=False, shared_from=None)
    if holder.seat.team != team:
        return Verdict(correct=False, shared_from=holder.seat.team)
    return Verdict(correct=holder.seat.template_name == template_name, shared_from=None)
