"""Resolving what the user typed (an id, a name, or kind/name) to one object."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from kimo.cli import kinds, waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import ApiResponseError, CliError
from kimo.cli.kinds import KINDS, ObjectKind
from kimo.cli.progress import ProgressBar

# The API accepts a name in place of the id for these kinds.
RESOLVED_BY_API = ("sessions", "instances", "templates", "projects", "nodes")
# For other kinds, the CLI searches the list by these fields, in order.
NAME_FIELDS = {
    "environments": ("name", "host"),
    "members": ("email",),
    **dict.fromkeys(["snapshots", "volumes", "organizations", "keys"], ("name",)),
}


class ObjectRef(NamedTuple):
    kind: ObjectKind
    id: str

    @property
    def path(self) -> str:
        return f"{self.kind.name}/{self.id}"


def resolve(api: Api, target: str, kind_names: Sequence[str], project: str | None = None) -> ObjectRef:
    """Return the object that an id, a name or kind/name refers to. The first kind that has the name wins.

    An id is not checked for existence. Raise CliError if the target is unknown, ambiguous or of another kind.
    """
    target = target.strip()
    prefix, _, name = target.partition("/")
    if name and (kind := kinds.find_by_name(prefix.lower())) and kind.name in kind_names:
        kind_names, target = [kind.name], name
    if kind := kinds.find_by_id(target.lower()):
        if kind.name not in kind_names:
            raise CliError(f"{target} is among the {kind.name}. This takes {', '.join(kind_names)}.")
        return ObjectRef(kind, quote(target.lower()))
    candidates = [KINDS[name] for name in kind_names]
    for kind in candidates:
        matches = list_by_name(api, kind, target, project)
        if len(matches) > 1:
            ids = ", ".join(each["id"] for each in matches[:5])
            raise CliError(f"{len(matches)} {kind.name} are called {target!r}. Give an id: {ids}.")
        if matches:
            return ObjectRef(kind, matches[0]["id"])
    noun = " or ".join(kind.singular for kind in candidates) if len(candidates) <= 3 else "such object"
    raise CliError(f"No {noun} has the id or name {target!r}.")


def resolve_exec_target(api: Api, target: str, project: str | None) -> str:
    """Return the API path of a workload to run commands in. A session given by name is woken first."""
    ref = resolve(api, target, ["environments", "sessions", "instances"], project)
    if ref.kind.name != "sessions" or target.strip().lower().endswith(ref.id):
        return ref.path
    with ProgressBar(f"Starting {target}") as progress:
        session = waiting.wait_until_settled(api, api.call("POST", f"{ref.path}:wake"), progress)
    return f"sessions/{session['id']}"


def list_by_name(
    api: Api, kind: ObjectKind, name: str, project: str | None, fields: Sequence[str] = ()
) -> list[Json]:
    """Return the objects of the key's own organization that have the name, in one of `fields` if given."""
    if kind.name in RESOLVED_BY_API and name.strip("."):
        try:
            return [api.get(f"{kind.name}/{quote(name, safe='', errors='replace')}", project=project)]
        except ApiResponseError as error:
            if error.status != 404:
                raise
    for field in fields or NAME_FIELDS.get(kind.name, ()):
        if matches := _list_by_field(api, kind, field, name, project):
            # A staff key sees every tenant's objects, and a name must never reach one of those by accident.
            organization = api.get("me")["organization"]
            return [each for each in matches if each.get("organization", organization) == organization]
    return []


def _list_by_field(api: Api, kind: ObjectKind, field: str, value: str, project: str | None) -> list[Json]:
    """Return the objects whose `field` equals `value` in any letter case, unless deleted or revoked."""
    try:
        items = list(api.paginate(kind.name, project=project, **{field: value} if kind.filters else {}))
    except ApiResponseError as error:
        if field in error.fields:  # The value is not valid for this field, so no object has it.
            return []
        raise
    live = [item for item in items if item.get("state") != "deleted" and not item.get("revoked_at")]
    return [item for item in live if (item[field] or "").casefold() == value.casefold()]
