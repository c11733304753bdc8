"""Console logins, their rate limits, and password links."""

import html
import re
import runpy
import time
from functools import partial

import pytest
from allauth.mfa.models import Authenticator
from allauth.mfa.totp.internal import auth as totp
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from django.utils import timezone

import kimo.settings
from kimo.console import auth_views
from kimo.core.models import Email, ThrottleCounter
from projects.models import Member
from tests.support.console import logged_in_client, post_action
from tests.support.waiting import later, run_concurrently

NAME, PASSWORD = "one@example.com", "correct horse"


@pytest.fixture
def member(organization, monkeypatch):
    for limit, maximum in {
        "ACCOUNT_AND_ADDRESS": 2,
        "ACCOUNT": 4,
        "ADDRESS": 6,
    }.items():
        monkeypatch.setattr(auth_views, f"MAX_LOGINS_PER_{limit}", maximum)
    return organization.members.create(user=User.objects.create_user(NAME, NAME, PASSWORD), role="member")


def log_in(name=NAME, password="wrong", address="192.0.2.1"):
    fields = {"username": name, "password": password}
    return Client().post("/admin/login/", fields, headers={"X-Forwarded-For": address})


def statuses(answers):
    return [answer.status_code for answer in answers]


def link_in(text):
    return re.search(r"http://[^\s<]+/admin/password/[^\s<]+", html.unescape(text))[0]


def set_password(link, password=PASSWORD):
    form = (client := Client()).get(link, follow=True).request["PATH_INFO"]
    return client.post(form, {"new_password1": password, "new_password2": password}, follow=True)


def test_login_attempts_are_limited_by_account_even_when_concurrent(member):
    assert sorted(statuses(run_concurrently(*[log_in] * 5))) == [200, 200, 429, 429, 429]
    refused = log_in(NAME.upper(), PASSWORD)
    assert (refused.status_code, 0 < int(refused["Retry-After"]) <= 900) == (429, True)
    assert re.search(r"Too many attempts. Try again in \d+ minutes.", refused.text)
    elsewhere = partial(log_in, NAME.title(), PASSWORD, "192.0.2.2")
    assert statuses(elsewhere() for _ in range(3)) == [302] * 3, (
        "Neither another address's failures nor successful logins lock the user out"
    )
    assert statuses(log_in(address=f"192.0.2.{n}") for n in (3, 4, 5)) == [200, 200, 429]
    with later(901):
        assert log_in(password=PASSWORD).status_code == 302
        assert {row.used for row in ThrottleCounter.objects.filter(lapses_at__gt=timezone.now())} == {0}
    assert not ThrottleCounter.objects.filter(digest__contains=NAME)


def test_login_attempts_are_limited_by_an_address_that_the_client_cannot_choose(member):
    answers = (log_in(f"user{n}", address=f"198.51.100.{n}, 192.0.2.1") for n in range(7))
    assert statuses(answers) == [200] * 6 + [429]
    assert log_in(password=PASSWORD, address="192.0.2.2").status_code == 302


def test_only_a_trusted_proxy_can_name_the_client(settings, rf):
    settings.TRUSTED_PROXIES = ("10.0.0.0/8",)
    clients = {
        "1.1.1.1, 192.0.2.1, 10.0.0.2,10.0.0.1": "192.0.2.1",
        "10.0.0.1, 192.0.2.1": "192.0.2.1",
        "nonsense, ::ffff:10.0.0.1": "10.0.0.1",
        "2001:db8::1:2": "2001:db8::/64",
        "": "127.0.0.1",
    }
    seen = {
        hops: auth_views.client_address(rf.get("/", headers={"X-Forwarded-For": hops})) for hops in clients
    }
    assert seen == clients


def test_over_https_no_other_host_can_plant_the_cookies(monkeypatch):
    monkeypatch.setenv("KIMO_PUBLIC_URL", "https://localhost")
    read = runpy.run_path(kimo.settings.__file__)
    for cookie in ("SESSION", "CSRF"):
        assert (read[f"{cookie}_COOKIE_NAME"][:7], read[f"{cookie}_COOKIE_SECURE"]) == ("__Host-", True)


def test_someone_in_no_organization_is_told_so(member):
    member.delete()
    assert "You are in no organization" in log_in(password=PASSWORD).text
    assert "do not match" in log_in().text


def test_a_new_member_is_mailed_a_link_that_works_once(api, settings, client):
    settings.HAS_MAIL_SERVER = True
    api.post("members", json={"email": NAME}, headers={"Host": "evil.example"})
    link = link_in(Email.objects.get(to=NAME).body)
    assert link.startswith(settings.PUBLIC_URL.geturl())
    assert "too short" in set_password(link, "short").text
    assert "Needs attention" in set_password(link).text
    assert "has been used" in client.get(link).text

    def ask(email):
        return client.post("/admin/password/", {"email": email}, headers={"Host": "evil.example"})

    assert all("on its way" in ask(email).text for email in ["nobody@example.com", *[NAME.upper()] * 6])
    links = [link_in(email.body) for email in Email.objects.order_by("pk")[1:]]
    assert len(links) == 5
    assert links[0].startswith(settings.PUBLIC_URL.geturl())
    with later(24 * 3600 + 60):
        assert "more than a day old" in client.get(links[0]).text
    set_password(links[0], "battery staple")
    assert log_in(password="battery staple").status_code == 302


def test_adding_an_address_gives_an_owner_no_way_into_its_account(member, other_org_api, settings):
    settings.HAS_MAIL_SERVER = True
    added = Member.objects.get(pk=other_org_api.create("members", email=NAME)["id"])
    assert "/password/" not in Email.objects.get(to=NAME).body
    assert (
        post_action(logged_in_client(added.organization, "owner"), added, "password_link").status_code == 403
    )
    refused = post_action(logged_in_client(is_staff=True, is_superuser=True), added, "password_link").text
    assert ("in another organization too" in refused, "/password/" in refused) == (True, False)
    assert log_in(password=PASSWORD).status_code == 302


def test_without_a_mail_server_no_link_is_logged_and_staff_can_create_a_link(api, client):
    added = Member.objects.get(pk=api.create("members", email=NAME)["id"])
    assert "Ask its staff" in client.post("/admin/password/", {"email": NAME}).text
    assert not Email.objects.exists()
    set_password(
        link_in(post_action(logged_in_client(is_staff=True, is_superuser=True), added, "password_link").text)
    )
    assert log_in(password=PASSWORD).status_code == 302


def test_a_reset_ends_a_lockout_and_staff_can_log_in_by_email(member, settings, client):
    settings.HAS_MAIL_SERVER = True
    assert statuses(log_in() for _ in range(3)) == [200, 200, 429]
    client.post("/admin/password/", {"email": NAME})
    set_password(link_in(Email.objects.get().body), "battery staple")
    assert log_in(password="battery staple").status_code == 302

    User.objects.create_superuser("root", "root@example.com", PASSWORD)
    assert log_in("Root@example.com", PASSWORD, "192.0.2.9").status_code == 302


def totp_code(secret):
    return totp.format_hotp_value(totp.hotp_value(secret, int(time.time()) // 30))


def test_with_a_second_factor_neither_a_password_nor_a_link_is_enough(member, settings, client):
    def log_in_with_password():
        client.logout()
        return client.post("/admin/login/", {"username": NAME, "password": PASSWORD, "next": "/admin/?a=1"})

    log_in_with_password()
    assert client.get("/accounts/2fa/totp/activate/").url.startswith("/accounts/reauthenticate/")
    client.post("/accounts/reauthenticate/", {"password": PASSWORD})
    secret = client.get("/accounts/2fa/totp/activate/").context["form"].secret
    client.post("/accounts/2fa/totp/activate/", {"code": totp_code(secret)})
    assert secret not in str([each.data for each in Authenticator.objects.all()])

    form = log_in_with_password().url
    assert (form, client.get("/admin/").status_code) == ("/accounts/2fa/authenticate/", 302)
    with later(60):
        code = totp_code(secret)
        assert client.post(form, {"code": f"{code[:3]} {code[3:]}"}).url == "/admin/?a=1"
        log_in_with_password()
        assert client.post(form, {"code": code}).status_code == 200, "A code works once"
        assert "Too many" in [client.post(form, {"code": "000000"}).text for _ in range(6)][-1]

    settings.HAS_MAIL_SERVER = True
    client.post("/admin/password/", {"email": NAME})
    assert (
        set_password(link_in(Email.objects.get(body__contains="/password/").body)).request["PATH_INFO"]
        == form
    )
    call_command("disable2fa", NAME)
    assert log_in_with_password().url == "/admin/?a=1"
