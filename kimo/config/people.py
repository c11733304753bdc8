"""The settings for signing in, and for what a new organization may use."""

import re
from typing import NamedTuple

from kimo import config

DEFAULT_QUOTA = "workloads=200, cpu=200, memory_mib=409600, storage_gib=500"
QUOTA_TYPES = {"workloads": int, "cpu": float, "memory_mib": int, "storage_gib": float}


class OpenIdProvider(NamedTuple):
    issuer: str
    client_id: str
    client_secret: str
    name: str
    scopes: list[str]
    groups_claim: str
    trusts_email: bool
    """Whether an address counts as verified when the provider does not say either way."""


def openid_provider() -> OpenIdProvider | None:
    """Return the provider in the KIMO_OIDC_ variables, or None if there is no single sign-on."""
    if bool(config.text("KIMO_OIDC_ISSUER")) != bool(config.text("KIMO_OIDC_CLIENT_ID")):
        raise config.BadSetting("Set both KIMO_OIDC_ISSUER and KIMO_OIDC_CLIENT_ID, or neither.")
    if not config.text("KIMO_OIDC_ISSUER"):
        return None
    return OpenIdProvider(
        config.url("KIMO_OIDC_ISSUER", "", "https", "http"),
        config.text("KIMO_OIDC_CLIENT_ID"),
        config.text("KIMO_OIDC_CLIENT_SECRET"),
        config.text("KIMO_OIDC_NAME", "single sign-on"),
        list(
            dict.fromkeys(
                ["openid", "email", "profile", *config.text("KIMO_OIDC_SCOPES").replace(",", " ").split()]
            )
        ),
        config.text("KIMO_OIDC_GROUPS_CLAIM", "groups"),
        config.choice("KIMO_OIDC_EMAILS", "verified", "trusted") == "trusted",
    )


def default_quota() -> dict[str, float]:
    """Return KIMO_DEFAULT_QUOTA. A limit left out keeps its default, and `none` removes one or all."""

    def parse(value: str) -> dict[str, float]:
        if value.lower() == "none":
            return {}
        pairs = re.sub(
            r"\s*[=:]\s*", "=", re.sub(r"[,{}\"]", " ", f"{DEFAULT_QUOTA} {value}".lower())
        ).split()
        given = dict(pair.split("=") for pair in pairs)
        if given.keys() - QUOTA_TYPES.keys():
            raise ValueError
        quota = {
            name: QUOTA_TYPES[name](text) for name, text in given.items() if text not in ("none", "null")
        }
        if not all(0 <= limit <= 10**12 for limit in quota.values()):
            raise ValueError
        return quota

    return config.parse_setting("KIMO_DEFAULT_QUOTA", DEFAULT_QUOTA, parse, f"limits as in {DEFAULT_QUOTA}")
