"""Scopes: which organizations and projects an API key or a console user may access."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from django.contrib.auth.models import User
from django.db.models import Q, QuerySet

from kimo.core import crypto
from kimo.core.errors import NotFound
from projects.models import DEFAULT_PROJECT, ApiKey, Member, Organization, Project

Rows = TypeVar("Rows", bound=QuerySet)


@dataclass(frozen=True)
class Scope:
    """What an API key may access: one project, one organization or, for staff, everything."""

    actor: str
    organization_id: str | None
    project_id: str | None = None
    staff: bool = False

    @classmethod
    def for_key(cls, key: ApiKey) -> "Scope":
        return cls(f"key:{key.id}", key.organization_id, key.project_id, key.staff)

    def is_user(self, member: Member) -> bool:
        """Return whether this scope is that of the member, logged in to the console."""
        return self.actor == f"user:{member}"

    def in_organization(self, organization: Organization) -> "Scope":
        """Return a copy that looks names up in `organization`. The caller must have checked access to it."""
        return replace(self, organization_id=organization.pk)

    def covers(self, organization_id: str, project_id: str) -> bool:
        """Return whether the scope may access this project of this organization."""
        is_own = self.organization_id == organization_id and self.project_id in (None, project_id)
        return self.staff or is_own

    def restrict(
        self, rows: Rows, organization: str = "organization", project: str | None = "project"
    ) -> Rows:
        """Filter `rows` to those that the scope may access, given the columns that name their owners.

        Pass None as `project` for rows that all of an organization's projects share.
        """
        if self.staff:
            return rows
        rows = rows.filter(**{organization: self.organization_id})
        return rows.filter(**{project: self.project_id}) if project and self.project_id else rows

    def get_project(self, name_or_id: str | None, *, own: bool = False) -> Project:
        """Return the accessible project with this id or name, or raise NotFound. None means the default.

        A name is looked up in the scope's own organization. With `own`, so is an id, even for staff.
        """
        name_or_id = name_or_id or self.project_id or DEFAULT_PROJECT
        is_own = Q(organization=self.organization_id)
        by_id = Q(pk=name_or_id) & is_own if own else Q(pk=name_or_id)
        by_name = Q(name__iexact=name_or_id) & is_own
        matches = self.restrict(Project.objects.all(), project="pk").filter(by_id | by_name)
        if not matches:
            raise NotFound(f"There is no project {name_or_id!r} in this key's organization.")
        return min(matches, key=lambda project: project.pk != name_or_id)


@dataclass(frozen=True)
class UserScope(Scope):
    """What a console user may access. A user can be in several organizations, so none is their own."""

    roles: Mapping[str, str] = field(default_factory=dict)
    """The user's role in each of their organizations, by the organization's id."""

    @classmethod
    def for_user(cls, user: User) -> "UserScope":
        roles = {member.organization_id: member.role for member in user.memberships.all()}
        return cls(f"user:{user.get_username()}", None, staff=user.is_staff, roles=roles)

    @property
    def is_empty(self) -> bool:
        return not (self.staff or self.roles)

    def restrict_to_roles(self, roles: Collection[str]) -> "UserScope":
        """Return a copy without staff rights, for the organizations where the user has one of `roles`."""
        kept = {organization: role for organization, role in self.roles.items() if role in roles}
        return replace(self, staff=False, roles=kept)

    def covers(self, organization_id: str, project_id: str) -> bool:
        return self.staff or organization_id in self.roles

    def restrict(
        self, rows: Rows, organization: str = "organization", project: str | None = "project"
    ) -> Rows:
        return rows if self.staff else rows.filter(**{f"{organization}__in": list(self.roles)})


def get_usable_keys() -> QuerySet[ApiKey]:
    """Return the API keys that are not revoked and do not belong to a deactivated user."""
    return ApiKey.objects.filter(Q(member=None) | Q(member__user__is_active=True), revoked_at=None)


def find_key(secret: str) -> ApiKey | None:
    """Return the usable API key that has this secret, or None."""
    return get_usable_keys().select_related("member").filter(digest=crypto.digest(secret)).first()


def get_scopes(actors: Collection[str]) -> dict[str, Scope]:
    """Return the current scope of each actor ("key:<id>" or "user:<name>") that still has any access."""
    named = [actor.partition(":") for actor in actors]
    keys = get_usable_keys().filter(pk__in=[name for kind, _, name in named if kind == "key"])
    users = User.objects.filter(username__in=[name for kind, _, name in named if kind == "user"])
    people = map(UserScope.for_user, users.filter(is_active=True).prefetch_related("memberships"))
    scopes = [*map(Scope.for_key, keys), *(person for person in people if not person.is_empty)]
    return {scope.actor: scope for scope in scopes}
