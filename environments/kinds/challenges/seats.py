"""Which name a team's instances of a challenge go by."""

import re
import unicodedata
from collections.abc import Iterator

from environments.kinds.challenges.models import Instance, Seat
from kimo.core import crypto
from projects.models import Project

MAX_SLUG = 40
LIKE_AN_ID = re.compile(rf"{Instance.id_prefix}-[a-z0-9]{{20}}")


def seat_for(project: Project, template_name: str, team: str) -> Seat:
    """Teams are compared exactly: two that a scoreboard tells apart must not share a flag."""
    pair = {"project": project, "template_name": template_name, "team": team}
    for name in _names(template_name, team):
        if seat := Seat.objects.filter(**pair).first():
            return seat
        Seat.objects.bulk_create([Seat(**pair, name=name)], ignore_conflicts=True)
    return Seat.objects.get(**pair)


def _names(template_name: str, team: str) -> Iterator[str]:
    letters = "".join(
        c for c in unicodedata.normalize("NFKD", team.casefold()) if not unicodedata.combining(c)
    )
    slug = "-".join(re.findall(r"[a-z0-9]+", letters))[:MAX_SLUG].rstrip("-")
    stem, suffix = f"{template_name}-{slug or 'team'}", crypto.digest(f"{template_name}/{team}")
    if slug and not LIKE_AN_ID.fullmatch(stem):
        yield stem
    # A team's own name cannot put two hyphens in a row, so nobody can take these first.
    yield f"{stem}--{suffix[:6]}"
    yield f"{stem}--{suffix[:16]}"
