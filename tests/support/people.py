"""Members with keys and console sessions, and an OpenID provider for them to sign in with."""

import logging
import warnings
from contextlib import contextmanager

import httpx
from django.contrib.auth.models import User
from django.test import Client

from tests.support.api import LOOPBACK_OPTIONS
from tests.support.waiting import free_port


def add_person(owner_api, name, role="member", **body):
    """Add a member, and return an API client with a key of theirs. It has `email` and `member`, their id."""
    member = owner_api.create("members", email=f"{name}@example.com", role=role, **body)
    api = owner_api.with_new_key(member=member["id"])
    api.email, api.member = member["email"], member["id"]
    return api


def console_of(person):
    """Return a test client that is logged in to the console as someone whom `add_person` has added."""
    client = Client()
    client.user = User.objects.get(username=person.email)
    client.force_login(client.user)
    return client


class Provider:
    def __init__(self, issuer):
        self.issuer = issuer
        self.environ = {
            "KIMO_OIDC_ISSUER": issuer,
            "KIMO_OIDC_CLIENT_ID": "kimo",
            "KIMO_OIDC_CLIENT_SECRET": "hush",
        }

    def set_user(self, name, **claims):
        claims = {"email": f"{name}@example.com", "email_verified": True, **claims}
        httpx.put(f"{self.issuer}/users/{name}", json=claims, **LOOPBACK_OPTIONS).raise_for_status()

    def authorize(self, url, name):
        """Submit the provider's form at `url` as that user, and return the URL that it redirects to."""
        answer = httpx.post(url, data={"sub": name}, **LOOPBACK_OPTIONS)
        assert answer.is_redirect, (url, answer.text)
        return answer.headers["Location"]


@contextmanager
def openid_provider(monkeypatch):
    """Run oidc-provider-mock on loopback, and yield a Provider for it."""
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with warnings.catch_warnings(record=True):  # It uses deprecated parts of Authlib.
        from oidc_provider_mock import run_server_in_thread
    with run_server_in_thread(port=free_port()) as server:
        yield Provider(f"http://localhost:{server.server_port}")
