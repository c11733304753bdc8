"""From what was typed to one object: an id, a name, or kind/name."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from kimo.cli import kinds, waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure, Refusal
from kimo.cli.kinds import KINDS, Kind
from kimo.cli.progress import Progress

WORKPLACES = [KINDS["environments"], KINDS["sessions"]]
FOUND_BY_THE_API = ("sessions", "instances", "templates", "projects", "nodes")
# For the others, the fields that can stand for an id.
NAMED_BY = {
    "environments": ("name", "host"),
    "snapshots": ("name",),
    "volumes": ("name",),
    "organizations": ("name",),
    "keys": ("name",),
    "members": ("email",),
}


class Target(NamedTuple):
    kind: Kind
    id: str

    @property
    def path(self) -> str:
        return f"{self.kind.name}/{self.id}"


def find(api: Api, typed: str, among: Sequence[Kind], project: str | None = None) -> Target:
    """Where kinds share a name, the first of them has it."""
    word, _, name = (typed := typed.strip()).partition("/")
    if name and (kind := kinds.named(word.lower())) and kind in among:
        among, typed = [kind], name
    wanted = " or ".join(kind.singular for kind in among) if len(among) <= 3 else "such object"
    if kind := kinds.of_id(typed.lower()):
        if kind not in among:
            raise Failure(f"{typed} is among the {kind.name}. This takes {', '.join(k.name for k in among)}.")
        return Target(kind, quote(typed.lower()))
    for kind in among:
        found = named(api, kind, typed, project)
        if len(found) > 1:
            ids = ", ".join(each["id"] for each in found[:5])
            raise Failure(f"{len(found)} {kind.name} are called {typed!r}. Give an id: {ids}.")
        if found:
            return Target(kind, found[0]["id"])
    raise Failure(f"No {wanted} has the id or name {typed!r}.")


def enter(api: Api, typed: str, project: str | None) -> Target:
    """Return the session or environment to work in. A named session that sleeps is started first."""
    target = find(api, typed, WORKPLACES, project)
    if target.kind.name != "sessions" or typed.strip().lower().endswith(target.id):
        return target
    with Progress(f"Starting {typed}") as progress:
        return Target(
            target.kind, waiting.settle(api, api.call("POST", f"{target.path}:wake"), progress)["id"]
        )


def named(api: Api, kind: Kind, name: str, project: str | None, fields: Sequence[str] = ()) -> list[Json]:
    """Return the objects of the key's own organization that have the name, in one of `fields` if given."""
    if kind.name in FOUND_BY_THE_API and name.strip("."):
        try:
            return [api.get(f"{kind.name}/{quote(name, safe='', errors='replace')}", project=project)]
        except Refusal as refusal:
            if refusal.status != 404:
                raise
    for field in fields or NAMED_BY.get(kind.name, ()):
        if found := [
            each for each in _candidates(api, kind, field, name, project) if _has(each, field, name)
        ]:
            # A staff key sees every tenant's, and a name must never reach one of those by accident.
            own = api.get("me")["organization"]
            return [each for each in found if each.get("organization", own) == own]
    return []


def _candidates(api: Api, kind: Kind, field: str, name: str, project: str | None) -> list[Json]:
    try:
        return list(api.each(kind.name, project=project, **{field: name} if kind.filters else {}))
    except Refusal as refusal:
        if field in refusal.fields:  # It could be no name of that sort.
            return []
        raise


def _has(item: Json, field: str, name: str) -> bool:
    is_gone = item.get("state") == "deleted" or item.get("revoked_at")
    return not is_gone and (item[field] or "").casefold() == name.casefold()
