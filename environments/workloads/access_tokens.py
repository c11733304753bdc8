"""Tokens that give an API key's access to one workload, for one purpose. They lapse with the key."""

from enum import StrEnum

from django.conf import settings
from django.utils.crypto import constant_time_compare, salted_hmac


class TokenPurpose(StrEnum):
    """What a token opens. The value is the salt of its HMAC."""

    GUEST = "kimo.e2b"
    """The workload's commands and files."""
    TRAFFIC = "kimo.traffic"
    """The workload's ports."""
    VOLUME = "kimo.volume"
    """The files of a volume, whose id then stands for the workload's."""


def make(purpose: TokenPurpose, workload_id: str, key_id: str, secret_key: str | None = None) -> str:
    """Return the token for a workload and an API key: the key's id, a dot, and an HMAC of both ids."""
    proof = salted_hmac(purpose, repr([workload_id, key_id]), secret_key, algorithm="sha256")
    return f"{key_id}.{proof.hexdigest()}"


def make_all(purpose: TokenPurpose, workload_id: str, key_id: str) -> list[str]:
    """Return each token that is valid: that of KIMO_SECRET_KEY, and those of the keys that it replaced."""
    return [make(purpose, workload_id, key_id, each) for each in (None, *settings.SECRET_KEY_FALLBACKS)]


def verify(purpose: TokenPurpose, workload_id: str, token: str) -> str | None:
    """Return the id of the API key that the token was made for, or None if it is not for this workload."""
    key_id = token.partition(".")[0]
    is_valid = any(constant_time_compare(token, each) for each in make_all(purpose, workload_id, key_id))
    return key_id if is_valid else None
