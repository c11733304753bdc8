"""Decides who owns a personal workload and who it is shared with, from what a caller has asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db.models import Q

from kimo.core.errors import Forbidden, Invalid
from projects.access import Grant, MinRole, Scope
from projects.models import Member, Ownership, Project

SELF = "me"


class People(NamedTuple):
    owner: User | None
    """None once the owner's account has been deleted."""
    shared_with: Sequence[User] = ()

    def save(self, workload_id: str, project: Project) -> Ownership:
        """Make these the people of the workload, and return its ownership. Call it in a transaction."""
        columns = {"project": project, "owner": self.owner}
        ownership, _ = Ownership.objects.update_or_create(columns, workload_id=workload_id)
        ownership.shared_with.set(user for user in self.shared_with if user != self.owner)
        return ownership


def choose_for_new(
    scope: Scope, project: Project, owner: str | None, shared_with: Sequence[str]
) -> People | None:
    """Return the people of a new workload, or None if it has no owner. Raises Invalid or Forbidden."""
    user = find_user(scope, project, owner, "owner") if owner else None
    if user and user.pk != scope.user_id:
        _require_organization_owner(scope, project, "create it for someone else")
    return _share(scope, project, People(user) if user else None, shared_with)


def choose_for_existing(
    scope: Scope, project: Project, present: Ownership | None, **fields: Any
) -> People | None:
    """Return a workload's people with `owner` or `shared_with` changed. Raises Invalid or Forbidden."""
    require_control(scope, project.organization_id, present)
    people = People(present.owner, list(present.shared_with.all())) if present else None
    if "owner" in fields:
        user = find_user(scope, project, fields["owner"], "owner") if fields["owner"] else None
        if user is None or people is None or user != people.owner:
            # Otherwise a member could take for themselves what the whole project shares.
            _require_organization_owner(scope, project, "change its owner")
        people = People(user, people.shared_with if people else ()) if user else None
    return _share(scope, project, people, fields["shared_with"]) if "shared_with" in fields else people


def choose_for_copy(
    scope: Scope, project: Project, source_id: str, shared_with: Sequence[str]
) -> People | None:
    """Return the people of a workload's copy, or None if the original is not personal. Raises Invalid.

    The copy belongs to the caller, or to the original's owner if the caller is a key that is nobody's.
    """
    people = None
    if source := find_ownership(source_id):
        people = People(User.objects.filter(pk=scope.user_id).first() if scope.user_id else source.owner)
    return _share(scope, project, people, shared_with)


def check_not_personal(source_id: str) -> None:
    """Raise Invalid if the workload is personal. Call it before a whole project gets its snapshot's files."""
    if find_ownership(source_id):
        raise Invalid.field(
            "snapshot_id",
            "It is personal, and the whole project would see its files there. To share them, create an "
            'environment from it with `"owner": null`, and use a snapshot of that.',
        )


def find_ownership(workload_id: str) -> Ownership | None:
    return Ownership.objects.filter(pk=workload_id).first()


def require_control(scope: Scope, organization_id: str, ownership: Ownership | None) -> None:
    """Raise Forbidden if the workload is personal, and the caller is only someone that it is shared with."""
    if not has_control(scope, organization_id, ownership):
        raise Forbidden("It is only shared with you. Its owner can do this.")


def has_control(scope: Scope, organization_id: str, ownership: Ownership | None) -> bool:
    """Return whether a caller who may use a workload may also change, share and delete it."""
    if ownership is None or scope.has_role(MinRole.OWNER, organization_id):
        return True
    return scope.user_id is not None and ownership.owner_id == scope.user_id


def find_user(scope: Scope, project: Project, reference: str, field: str) -> User:
    """Return the user that an email, a member's id or "me" names. Raises Invalid if not in the project."""
    members = Member.objects.filter(organization=project.organization_id).select_related("user")
    if reference.lower() == SELF:
        if not (member := members.filter(user=scope.user_id).first() if scope.user_id else None):
            raise Invalid.field(field, "The caller is not a member. Give a member's email address.")
    else:
        by_name = members.filter(Q(pk=reference) | Q(user__username__iexact=reference))
        if not (member := by_name.first() or members.filter(user__email__iexact=reference).first()):
            raise Invalid.field(field, f"{reference} is not a member, or has not signed in yet.")
    if not Grant.for_member(member).includes(project.pk):
        raise Invalid.field(field, f"{member} has no access to the project {project.name!r}.")
    return member.user


def _share(scope: Scope, project: Project, people: People | None, names: Sequence[str]) -> People | None:
    """Return the people, shared with exactly the named members. Raises Invalid if there is no owner."""
    if people:
        return People(people.owner, [find_user(scope, project, name, "shared_with") for name in names])
    if names:
        raise Invalid.field("shared_with", "It needs an `owner`. Without one, the whole project has access.")
    return None


def _require_organization_owner(scope: Scope, project: Project, action: str) -> None:
    if not scope.has_role(MinRole.OWNER, project.organization_id):
        raise Forbidden(f"Only an owner of the organization may {action}.")
