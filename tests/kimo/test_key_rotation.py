"""Rotating KIMO_SECRET_KEY loses nothing."""

import pytest
from allauth.mfa.totp.internal.auth import TOTP
from django.core.management import CommandError, call_command

from environments.kinds.workspaces.models import Environment
from kimo.console.accounts import TwoFactorAdapter
from projects.webhooks.models import Webhook
from tests.support.console import logged_in_client
from tests.support.runtimes import row_of

NEW_KEY = "n" * 50


def test_secrets_and_sessions_outlast_the_old_key(api, organization, settings):
    environment = api.environment(secret_env={"TOKEN": "first value"})
    environment.patch(secret_env={"TOKEN": "second value"})
    instance, session = api.instance(), api.session(secret_env={"TOKEN": "third value"})
    webhook = api.create("webhooks", url="http://127.0.0.1:9/")
    console = logged_in_client(organization)
    factor = TOTP.activate(console.user, "JBSWY3DPEHPK3PXP").instance

    def read_secrets():
        factor.refresh_from_db()
        return (
            sorted(Environment.objects.get().secrets),
            list(row_of(session).secrets),
            instance["flag"],
            Webhook.objects.get().signing_secrets,
            TwoFactorAdapter().decrypt(factor.data["secret"]),
            console.get("/admin/").status_code,
        )

    before = read_secrets()
    assert (before[0], before[3]) == (["first value", "second value"], [webhook["secret"]])
    old_key, settings.SECRET_KEY = settings.SECRET_KEY, NEW_KEY
    with pytest.raises(CommandError, match=environment.id):
        call_command("reseal")

    settings.SECRET_KEY_FALLBACKS = [old_key]
    assert read_secrets() == before
    call_command("reseal")
    settings.SECRET_KEY_FALLBACKS = []
    assert read_secrets() == before
