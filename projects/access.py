"""Scopes: what an API key or a signed-in person may access, in the API, the console and the gateway."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import reduce
from operator import or_
from typing import Any, TypeVar

from django.contrib.auth.models import User
from django.db.models import Exists, OuterRef, Q, QuerySet

from kimo.core.errors import NotFound
from projects.models import DEFAULT_PROJECT, ApiKey, Member, Organization, Ownership, Project

Rows = TypeVar("Rows", bound=QuerySet)
Role = Member.Role


class MinRole(IntEnum):
    """The least access that a route, a page or an action requires. Each level includes those before it."""

    USER = auto()
    PROJECT_MEMBER = auto()
    """A member, or a key, that is limited to some projects."""
    MEMBER = auto()
    OWNER = auto()
    STAFF = auto()


@dataclass(frozen=True)
class Grant:
    """A role in one organization."""

    organization_id: str
    role: str
    project_ids: frozenset[str] | None = None
    """The projects that it is limited to, or None for all."""

    @classmethod
    def for_member(cls, member: Member) -> "Grant":
        project_ids = None if member.project_ids is None else frozenset(member.project_ids)
        return cls(member.organization_id, member.role, project_ids)

    @property
    def level(self) -> MinRole:
        if self.role == Role.MEMBER and self.project_ids is not None:
            return MinRole.PROJECT_MEMBER
        return MinRole[self.role.upper()]

    def includes(self, project_id: str) -> bool:
        return self.project_ids is None or project_id in self.project_ids


@dataclass(frozen=True)
class Scope:
    """Who is calling, and their grants. `covers` applies the rules to one object, and `restrict` to a query.

    A model whose rows belong to a workload names that workload's id in `ownership_column`. If the workload
    is personal, those rows are then hidden along with it.
    """

    actor: str
    grants: tuple[Grant, ...] = ()
    staff: bool = False
    user_id: int | None = None
    """The person, unless the caller is a key that belongs to nobody."""
    username: str = ""
    session_key: str | None = None
    """The person's console session, if they call from one."""
    organization_id: str | None = None
    """The organization in which names are looked up and objects are created."""
    is_delegated: bool = False
    """Whether the caller has a person's key that someone else has made, and so may not be that person."""

    @classmethod
    def for_key(cls, key: ApiKey) -> "Scope":
        """Return the key's scope: its member's grant or else an owner's, narrowed to its project if any."""
        member = key.member
        grant = Grant.for_member(member) if member else Grant(key.organization_id, Role.OWNER)
        if key.project_id:
            grant = Grant(key.organization_id, key.role, frozenset(filter(grant.includes, [key.project_id])))
        person: dict[str, Any] = {"user_id": member.user_id, "username": str(member)} if member else {}
        person["is_delegated"] = key.created_by != f"user:{member}"
        return cls(f"key:{key.id}", (grant,), key.staff, organization_id=key.organization_id, **person)

    @classmethod
    def for_user(cls, user: User, session_key: str | None = None) -> "Scope":
        """Return the scope of all of the user's memberships. An inactive user's is empty."""
        if not user.is_active:
            return cls("")
        grants, name = tuple(map(Grant.for_member, user.memberships.all())), user.get_username()
        return cls(f"user:{name}", grants, user.is_staff, user.pk, name, session_key)

    @property
    def key_id(self) -> str | None:
        return self.actor.removeprefix("key:") if self.actor.startswith("key:") else None

    @property
    def proven_name(self) -> str:
        """The person's username if the caller is known to be them, and otherwise the actor."""
        return self.actor if self.is_delegated else self.username

    @property
    def is_empty(self) -> bool:
        return not (self.staff or self.grants)

    @property
    def organization_ids(self) -> list[str]:
        return [grant.organization_id for grant in self.grants]

    def has_role(self, role: MinRole, organization_id: str | None = None) -> bool:
        """Return whether the caller is staff, or has at least `role` in that organization or their own."""
        organization_id = organization_id or self.organization_id
        return self.staff or organization_id in self.with_role(role).organization_ids

    def with_role(self, role: MinRole) -> "Scope":
        """Return a copy without staff rights, for the organizations where the caller has at least `role`."""
        return replace(self, staff=False, grants=tuple(each for each in self.grants if each.level >= role))

    def in_organization(self, organization_id: str) -> "Scope":
        """Return a copy that looks names up in that organization. This grants no access to it."""
        return replace(self, organization_id=organization_id)

    def covers(self, organization_id: str, project_id: str, people: Collection[int] | None = None) -> bool:
        """Return whether the caller may access a workload. `people` are the user ids of a personal one."""
        if self.staff:
            return True
        for grant in self.grants:
            if grant.organization_id == organization_id and grant.includes(project_id):
                if people is None:
                    return grant.role != Role.USER
                return grant.role == Role.OWNER or self.user_id in people
        return False

    def enters_as_staff(self, organization_id: str, project_id: str, people: Collection[int]) -> bool:
        """Return whether only staff rights let the caller into a personal workload."""
        as_member = replace(self, staff=False)
        return self.staff and not (self.user_id and as_member.covers(organization_id, project_id, people))

    def restrict(self, rows: Rows, organization_column: str = "organization") -> Rows:
        """Filter `rows` to those that the caller may access. All projects share a model without `project`."""
        if self.staff:
            return rows
        conditions = [self._match(grant, rows.model, organization_column) for grant in self.grants]
        return rows.filter(reduce(or_, conditions)) if conditions else rows.none()

    def _match(self, grant: Grant, model: Any, organization_column: str) -> Q:
        """Return the condition for the rows of `model` that one grant covers."""
        if model is Organization:
            return Q(pk=grant.organization_id)
        condition = Q(**{organization_column: grant.organization_id})
        if grant.project_ids is not None and (model is Project or hasattr(model, "project")):
            condition &= Q(**{"pk__in" if model is Project else "project__in": grant.project_ids})
        if grant.role == Role.OWNER or model is Project:
            return condition
        if not (column := getattr(model, "ownership_column", "")):
            return Q(pk__in=[]) if grant.role == Role.USER else condition
        personal = Ownership.objects.filter(pk=OuterRef(column))
        own = Exists(personal.filter(self._is_own))
        return condition & Q(own if grant.role == Role.USER else own | ~Exists(personal))

    @property
    def _is_own(self) -> Q:
        """The condition for the ownerships that name the caller."""
        return Q(owner=self.user_id) | Q(shared_with=self.user_id) if self.user_id else Q(pk__in=[])

    def find_hidden_ids(self) -> set[str]:
        """Return the ids of the personal workloads in the caller's organizations that are others' alone."""
        if self.staff:
            return set()
        not_owned = [grant.organization_id for grant in self.grants if grant.role != Role.OWNER]
        personal = Ownership.objects.filter(project__organization__in=not_owned)
        return set(personal.exclude(self._is_own).values_list("pk", flat=True))

    def get_project(self, name_or_id: str | None, *, own: bool = False) -> Project:
        """Return the accessible project with this id or name, or raise NotFound. None means the default.

        A name is looked up in the scope's own organization. With `own`, so is an id, even for staff.
        """
        name_or_id = name_or_id or self._only_project_id or DEFAULT_PROJECT
        is_own = Q(organization=self.organization_id)
        by_id = Q(pk=name_or_id) & is_own if own else Q(pk=name_or_id)
        by_name = Q(name__iexact=name_or_id) & is_own
        matches = self.restrict(Project.objects.filter(by_id | by_name, deleted_at=None))
        if not matches:
            raise NotFound(f"There is no project {name_or_id!r} in this key's organization.")
        return min(matches, key=lambda project: project.pk != name_or_id)

    @property
    def _only_project_id(self) -> str | None:
        """The id of the one project of their own organization that the caller is limited to, or None."""
        for grant in self.grants:
            if grant.organization_id == self.organization_id and len(grant.project_ids or ()) == 1:
                return min(grant.project_ids or ())
        return None


def get_workload_id(instance: Any) -> str:
    """Return the id of the workload whose ownership applies to the object, or "" if it has none."""
    return getattr(instance, getattr(instance, "ownership_column", ""), "")


def find_people(workload_id: str) -> frozenset[int] | None:
    """Return the user ids of a personal workload's owner and of those it is shared with, or else None."""
    ownership = Ownership.objects.filter(pk=workload_id).first()
    return ownership.user_ids if ownership else None
