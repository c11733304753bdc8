"""What a credential may see."""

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
    actor: str
    organization_id: str | None
    project_id: str | None = None
    staff: bool = False

    @classmethod
    def of(cls, key: ApiKey) -> "Scope":
        return cls(f"key:{key.id}", key.organization_id, key.project_id, key.staff)

    def is_user(self, member: Member) -> bool:
        return self.actor == f"user:{member}"

    def within(self, organization: Organization) -> "Scope":
        """For looking up names in one that it can see."""
        return replace(self, organization_id=organization.pk)

    def covers(self, organization_id: str, project_id: str) -> bool:
        return self.staff or (
            self.organization_id == organization_id and self.project_id in (None, project_id)
        )

    def limit(self, rows: Rows, organization: str = "organization", project: str | None = "project") -> Rows:
        """Narrow a query, given the names of its owner columns. With no project column, rows are shared."""
        if self.staff:
            return rows
        rows = rows.filter(**{organization: self.organization_id})
        return rows.filter(**{project: self.project_id}) if project and self.project_id else rows

    def project(self, name_or_id: str | None, *, own: bool = False) -> Project:
        """A name means one in the key's own organization, as an id does too when `own` is set."""
        wanted = name_or_id or self.project_id or DEFAULT_PROJECT
        in_own = Q(organization=self.organization_id)
        matches = self.limit(Project.objects.all(), project="pk").filter(
            (Q(pk=wanted) & in_own if own else Q(pk=wanted)) | (Q(name__iexact=wanted) & in_own)
        )
        if not matches:
            raise NotFound(f"There is no project {wanted!r} in this key's organization.")
        return min(matches, key=lambda project: project.pk != wanted)


@dataclass(frozen=True)
class UserScope(Scope):
    """A person's. Unlike a key, they can be in several organizations, and are at home in none."""

    roles: Mapping[str, str] = field(default_factory=dict)
    """By the organization's id."""

    @classmethod
    def of_user(cls, user: User) -> "UserScope":
        roles = {member.organization_id: member.role for member in user.memberships.all()}
        return cls(f"user:{user.get_username()}", None, staff=user.is_staff, roles=roles)

    @property
    def is_empty(self) -> bool:
        return not (self.staff or self.roles)

    def only_as(self, roles: Collection[str]) -> "UserScope":
        """Where they have one of these roles, whether or not they are staff."""
        kept = {organization: role for organization, role in self.roles.items() if role in roles}
        return replace(self, staff=False, roles=kept)

    def covers(self, organization_id: str, project_id: str) -> bool:
        return self.staff or organization_id in self.roles

    def limit(self, rows: Rows, organization: str = "organization", project: str | None = "project") -> Rows:
        return rows if self.staff else rows.filter(**{f"{organization}__in": list(self.roles)})


def live_keys() -> QuerySet[ApiKey]:
    return ApiKey.objects.filter(Q(member=None) | Q(member__user__is_active=True), revoked_at=None)


def find_key(secret: str) -> ApiKey | None:
    return live_keys().select_related("member").filter(digest=crypto.digest(secret)).first()


def scopes_of(actors: Collection[str]) -> dict[str, Scope]:
    """The present scope of each actor ("key:<id>" or "user:<name>") that still has one."""
    named = [actor.partition(":") for actor in actors]
    keys = live_keys().filter(pk__in=[name for kind, _, name in named if kind == "key"])
    users = User.objects.filter(username__in=[name for kind, _, name in named if kind == "user"])
    people = map(UserScope.of_user, users.filter(is_active=True).prefetch_related("memberships"))
    scopes = [*map(Scope.of, keys), *(person for person in people if not person.is_empty)]
    return {scope.actor: scope for scope in scopes}
