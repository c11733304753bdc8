"""Chooses the name that a team's instances of a challenge share."""

import re
import unicodedata
from collections.abc import Iterator

from environments.kinds.challenges.models import Instance, Seat
from kimo.core import crypto
from projects.models import Project

MAX_SLUG = 40
INSTANCE_ID = re.compile(rf"{Instance.id_prefix}-[a-z0-9]{{20}}")


def get_or_create(project: Project, template_name: str, team: str) -> Seat:
    """Return the team's seat at the challenge, creating it under the first free name if there is none.

    Teams are compared exactly, because two that a scoreboard tells apart must not share a flag.
    """
    lookup = {"project": project, "template_name": template_name, "team": team}
    for name in _candidate_names(template_name, team):
        if seat := Seat.objects.filter(**lookup).first():
            return seat
        Seat.objects.bulk_create([Seat(**lookup, name=name)], ignore_conflicts=True)
    return Seat.objects.get(**lookup)


def _candidate_names(template_name: str, team: str) -> Iterator[str]:
    """Yield names for a seat, best first: the template and the team's slug, then with a hash appended."""
    decomposed = unicodedata.normalize("NFKD", team.casefold())
    letters = "".join(char for char in decomposed if not unicodedata.combining(char))
    slug = "-".join(re.findall(r"[a-z0-9]+", letters))[:MAX_SLUG].rstrip("-")
    stem, suffix = f"{template_name}-{slug or 'team'}", crypto.digest(f"{template_name}/{team}")
    if slug and not INSTANCE_ID.fullmatch(stem):
        yield stem
    # A slug never has two hyphens in a row, so no other team can take these names first.
    yield f"{stem}--{suffix[:6]}"
    yield f"{stem}--{suffix[:16]}"
