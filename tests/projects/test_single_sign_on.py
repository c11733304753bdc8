"""Signing in through a real OpenID provider, and the memberships that sign-in rules give."""

import pytest
from django.contrib.auth.models import User
from django.test import Client

from kimo.config import people
from tests.support.people import openid_provider
from tests.support.waiting import free_port

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def provider(organization, settings, monkeypatch):
    with openid_provider(monkeypatch) as running:
        for name, value in running.environ.items():
            monkeypatch.setenv(name, value)
        settings.OIDC = people.openid_provider()
        yield running


@pytest.fixture
def sign_in(provider):
    def follow(name, next_url="", **claims):
        provider.set_user(name, **claims)
        client = Client(headers={"Host": "localhost"})
        to_provider = client.post("/accounts/oidc/sso/login/", {"next": next_url})
        return client.get(provider.authorize(to_provider.url, name))

    return follow


def memberships(api):
    return {each["email"].partition("@")[0]: (each["role"], each["projects"]) for each in api.all("members")}


def test_groups_and_domains_give_roles_and_the_highest_wins(sign_in, staff, api):
    lab = api.create("projects", name="lab")["id"]
    staff.create("sign-in-rules", domain="@Example.com", projects=["lab"])
    staff.create("sign-in-rules", group="teachers", role="owner")

    assert sign_in("ann", "/admin/workspaces/environment/?q=a").url == "/admin/workspaces/environment/?q=a"
    assert sign_in("bob", "https://elsewhere.example/", groups=["teachers"]).url == "/admin/"
    refused = sign_in("eve", email="eve@sub.example.com")

    assert (refused.status_code, "is in no organization" in refused.text) == (403, True)
    assert memberships(api) == {"ann": ("user", [lab]), "bob": ("owner", None)}
    assert not User.objects.filter(username__startswith="eve")


def test_a_membership_follows_the_provider_unless_it_was_set_by_hand(sign_in, staff, api):
    rule = staff.create("sign-in-rules", group="lab", role="member")
    for name in ("ann", "bob", "cai"):
        sign_in(name, groups=["lab"])
    ids = {each["email"][:3]: each["id"] for each in api.all("members")}
    key = api.with_new_key(member=ids["ann"])
    api.patch(f"members/{ids['bob']}", json={"role": "user"})

    assert [sign_in(name, groups=[]).status_code for name in ("ann", "bob")] == [403, 302]
    assert (sorted(memberships(api)), key.get("me").status_code) == (["bob", "cai"], 401)
    api.delete(f"sign-in-rules/{rule['id']}")
    assert memberships(api) == {"bob": ("user", None)}


def test_only_a_verified_address_opens_the_account_that_has_it(sign_in, api, settings):
    api.create("members", email="ann@example.com")
    for claim in (False, None):
        assert "has not verified" in sign_in("eve", email="ann@example.com", email_verified=claim).text
    assert "no email address" in sign_in("eve", email="").text
    assert sign_in("ann", email="Ann@Example.com").status_code == 302
    assert "belongs to another account" in sign_in("eve", email="ann@example.com").text
    User.objects.update(is_active=False)
    assert "deactivated" in sign_in("ann").text

    api.create("members", email="bob@example.com")
    settings.OIDC = settings.OIDC._replace(trusts_email=True)
    assert [sign_in("bob", email_verified=claim).status_code for claim in (False, None)] == [403, 302]


def test_a_failed_sign_in_is_explained(provider, client, settings):
    assert client.get("/accounts/oidc/sso/login/callback/?code=a&state=b").status_code == 401
    settings.OIDC = settings.OIDC._replace(issuer=f"http://127.0.0.1:{free_port()}")
    assert client.post("/accounts/oidc/sso/login/").status_code == 503
    settings.OIDC = None
    assert client.post("/accounts/oidc/sso/login/").status_code == 404
    assert "Sign in with" not in client.get("/admin/login/").text


def test_only_staff_create_a_rule_and_it_must_match_something(api, staff):
    assert api.post("sign-in-rules", json={"domain": "example.com"}).status_code == 403
    for body in ({}, {"domain": "com"}, {"group": "a", "projects": ["none"]}, {"group": "a", "role": "king"}):
        assert staff.post("sign-in-rules", json=body).status_code == 400, body


def test_a_removed_member_is_not_added_again_and_a_password_does_not_keep_a_rules_role(
    sign_in, staff, api, client
):
    staff.create("sign-in-rules", domain="example.com")
    sign_in("ann")
    (user := User.objects.get()).set_password("correct horse"), user.save()
    assert (
        "sign in with that"
        in client.post("/admin/login/", {"username": user, "password": "correct horse"}).text
    )

    api.delete(f"members/{api.all('members')[0]['id']}")
    assert (sign_in("ann").status_code, memberships(api)) == (403, {})
    api.create("members", email="ann@example.com")
    assert sign_in("ann").status_code == 302
