"""Creates and deletes sign-in rules, and keeps the memberships that they give up to date."""

from collections.abc import Sequence
from contextlib import suppress

from allauth.socialaccount.models import SocialAccount
from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction

from kimo.core.db import counters
from kimo.core.errors import Forbidden
from projects import lifecycle as tenants
from projects.access import MinRole
from projects.models import Member, Organization
from projects.sso.identities import PROVIDER_ID, Identity, read_identity
from projects.sso.models import SignInRule

ACTOR = "sign-in"
NO_ORGANIZATION = "{} is in no organization. Ask an owner to add you."


def create_rule(
    organization: Organization, role: str, projects: Sequence[str] | None = None, **match: str
) -> SignInRule:
    """Create and return a rule. It applies to each person at their next sign-in."""
    organization.raise_if_being_deleted()
    project_ids = tenants.resolve_project_limit(organization.pk, role, projects)
    return SignInRule.objects.create(organization=organization, role=role, project_ids=project_ids, **match)


@transaction.atomic
def delete_rule(rule: SignInRule, *, actor: str) -> None:
    """Delete the rule, and at once take away what no other rule gives, by each member's last sign-in."""
    SignInRule.objects.filter(pk=rule.pk).delete()
    members = Member.objects.filter(organization=rule.organization_id, is_from_rule=True).order_by("user")
    for member in members.select_related("user"):
        account, rules = SocialAccount.objects.filter(user=member.user, provider=PROVIDER_ID).first(), []
        with suppress(Forbidden):
            rules = (
                _find_rules(read_identity(account.extra_data), member.user)
                if account and settings.OIDC
                else []
            )
        _apply(member.user, rule.organization_id, rules, actor)


@transaction.atomic
def admit(identity: Identity, user: User | None) -> User:
    """Return the user who signs in, with their memberships brought into line with the rules.

    Without `user`, this is their first time, and they are found or created by their address. Raises Forbidden
    if another account at the provider has that user, or if a new user would be in no organization.
    """
    is_first_time, user = user is None, user or tenants.get_or_create_user(identity.email)
    rules = _find_rules(identity, user)
    if is_first_time:
        if SocialAccount.objects.filter(user=user, provider=PROVIDER_ID).exists():
            raise Forbidden(f"{identity.email} belongs to another account at the provider. Ask Kimo's staff.")
        if not (rules or user.is_staff or user.memberships.exists()):
            raise Forbidden(NO_ORGANIZATION.format(identity.email))
    managed = user.memberships.filter(is_from_rule=True).values_list("organization", flat=True)
    for organization_id in sorted({*managed, *(rule.organization_id for rule in rules)}):
        _apply(user, organization_id, rules, ACTOR)
    return user


def exclude_from_rules(member: Member) -> None:
    """Keep the organization's present rules from adding this person again."""
    for rule in SignInRule.objects.filter(organization=member.organization_id):
        rule.excluded.add(member.user_id)


def _find_rules(identity: Identity, user: User) -> list[SignInRule]:
    rules = SignInRule.objects.filter(organization__deleted_at=None, domain__in=["", identity.domain])
    return [rule for rule in rules.exclude(excluded=user) if not rule.group or rule.group in identity.groups]


def _apply(user: User, organization_id: str, rules: list[SignInRule], actor: str) -> None:
    """Give the user the highest role of the organization's rules among `rules`, or remove them with none.

    The membership has the projects of the rules with that role. One that was made by hand is left alone.
    """
    counters.lock(f"sign-ins/{user.pk}")
    member = (
        Member.objects.select_for_update(no_key=True).filter(organization=organization_id, user=user).first()
    )
    if member and not member.is_from_rule:
        return
    rules = [rule for rule in rules if rule.organization_id == organization_id]
    if not rules:
        if member:
            tenants.end_membership(member, actor=actor)
        return
    role = max((rule.role for rule in rules), key=lambda role: MinRole[role.upper()])
    limits = [rule.project_ids for rule in rules if rule.role == role]
    project_ids = None if None in limits else sorted(set().union(*limits))
    if not (member and (member.role, member.project_ids) == (role, project_ids)):
        member = member or Member(organization_id=organization_id, user=user, is_from_rule=True)
        member.role, member.project_ids = role, project_ids
        member.save()
        tenants.announce_access_change(user, actor=actor)
