"""Reads who someone is from the claims of an OpenID provider."""

from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import validate_email

from kimo.core.errors import Forbidden

PROVIDER_ID = "sso"
MAX_EMAIL_LENGTH = 150


class Identity(NamedTuple):
    email: str
    groups: frozenset[str]

    @property
    def domain(self) -> str:
        return self.email.rpartition("@")[2]


def read_identity(extra_data: dict[str, Any]) -> Identity:
    """Return the identity in a social account's data. Raises Forbidden without a verified email address."""
    assert settings.OIDC
    # Each source vouches only for the address that it gives itself.
    token, userinfo = extra_data.get("id_token") or {}, extra_data.get("userinfo") or {}
    email = str(userinfo.get("email") or token.get("email") or "").strip().lower()
    try:
        validate_email(email if len(email) <= MAX_EMAIL_LENGTH else "")
    except ValidationError:
        raise Forbidden("The provider has given no email address for you, and Kimo needs one.") from None
    sources = (each for each in (userinfo, token) if str(each.get("email")).strip().lower() == email)
    verdicts = [
        str(each["email_verified"]).lower() for each in sources if each.get("email_verified") is not None
    ]
    if not (verdicts[0] == "true" if verdicts else settings.OIDC.trusts_email):
        hint = (
            ""
            if verdicts
            else " If it checks all addresses, Kimo's operator can set KIMO_OIDC_EMAILS=trusted."
        )
        raise Forbidden(f"The provider has not verified {email}.{hint}")
    groups = _find_claim(token | userinfo, settings.OIDC.groups_claim)
    return Identity(
        email, frozenset(map(str, groups if isinstance(groups, list) else filter(None, [groups])))
    )


def _find_claim(claims: Any, name: str) -> Any:
    """Return the claim of this name, or else the one at that dotted path, or None."""
    if name in claims:
        return claims[name]
    for key in name.split("."):
        claims = claims.get(key) if isinstance(claims, dict) else None
    return claims
