"""The deletion of an organization's sign-in rules."""

from kimo.ops.retention import delete_all
from projects.models import Organization
from projects.sso.models import SignInRule


def purge_organization(organization: Organization, actor: str) -> bool:
    return delete_all(SignInRule, organization=organization)
