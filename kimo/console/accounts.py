"""Connects django-allauth to Kimo: single sign-on, and the second factor of an account with a password."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from allauth.account.adapter import DefaultAccountAdapter
from allauth.account.forms import ReauthenticateForm
from allauth.core.exceptions import ImmediateHttpResponse
from allauth.mfa.adapter import DefaultMFAAdapter
from allauth.mfa.base import forms as mfa_forms
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.models import SocialApp, SocialLogin
from django import forms
from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from kimo.console.auth_views import WINDOW
from kimo.core import crypto
from kimo.core.db import throttle
from kimo.core.errors import Forbidden
from projects.access import Scope
from projects.sso import lifecycle as sso
from projects.sso.identities import PROVIDER_ID, read_identity
from projects.sso.models import TWO_FACTOR_CONTEXT

# Memberships follow the provider only at a sign-in, so a session from there is short.
SINGLE_SIGN_ON_SESSION = timedelta(hours=12)
MAX_WRONG_CODES = 5

log = logging.getLogger(__name__)


class AccountAdapter(DefaultAccountAdapter):
    def add_message(self, *args: Any, **kwargs: Any) -> None:
        """Add no message. Each page shows the outcome itself, and a message would turn up pages later."""

    def post_login(self, request: HttpRequest, user: User, **options: Any) -> HttpResponse:
        if (options["signal_kwargs"] or {}).get("sociallogin"):
            request.session.set_expiry(timezone.now() + SINGLE_SIGN_ON_SESSION)
        return super().post_login(request, user, **options)


class SingleSignOnAdapter(DefaultSocialAccountAdapter):
    def list_apps(self, request: HttpRequest, provider: Any = None, client_id: Any = None) -> list[SocialApp]:
        """Return the provider in Kimo's settings, if there is one and it is the one asked for."""
        if not (oidc := settings.OIDC) or provider not in (None, PROVIDER_ID, "openid_connect"):
            return []
        options = {"server_url": oidc.issuer, "scope": oidc.scopes, "oauth_pkce_enabled": True}
        client = {"client_id": oidc.client_id, "secret": oidc.client_secret, "settings": options}
        return [SocialApp(provider="openid_connect", provider_id=PROVIDER_ID, name=oidc.name, **client)]

    def pre_social_login(self, request: HttpRequest, sociallogin: SocialLogin) -> None:
        """Find or create the user and apply the sign-in rules, or refuse with a page that says why."""
        sociallogin.state["process"] = "login"  # The others would tie the account to whoever is logged in.
        try:
            identity = read_identity(sociallogin.account.extra_data)
            with transaction.atomic():
                user = sso.admit(identity, sociallogin.user if sociallogin.is_existing else None)
                if not sociallogin.is_existing:
                    sociallogin.connect(request, user)
            if not user.is_active:
                raise Forbidden("Your account has been deactivated.")
            if Scope.for_user(user).is_empty:
                raise Forbidden(sso.NO_ORGANIZATION.format(identity.email))
        except Forbidden as error:
            raise ImmediateHttpResponse(render_failure(request, error.message, error.status)) from None

    def on_authentication_error(
        self,
        request: HttpRequest,
        provider: Any,
        error: Any = None,
        exception: Any = None,
        extra_context: Any = None,
    ) -> None:
        if exception:
            log.warning("A sign-in failed: %s", exception)
        raise ImmediateHttpResponse(
            render_failure(
                request, "The sign-in was cancelled, or took too long, or the provider refused it.", 401
            )
        )


def render_failure(request: HttpRequest, message: str, status: int) -> HttpResponse:
    context = {"title": "You are not signed in", "message": message}
    return render(request, "console/sign_in_failed.html", context, status=status)


class TwoFactorAdapter(DefaultMFAAdapter):
    def encrypt(self, text: str) -> str:
        return crypto.seal(text, TWO_FACTOR_CONTEXT)

    def decrypt(self, encrypted_text: str) -> str:
        try:
            return crypto.unseal(encrypted_text, TWO_FACTOR_CONTEXT)
        except crypto.SecretUnreadable as error:
            raise forms.ValidationError(error.message) from None


def _limit_guesses(user: User, check: Callable[[], str]) -> str:
    """Return what `check` returns, and count it against the user's limit if it raises."""
    limits = [throttle.Limit(f"second-factor/{user.pk}", MAX_WRONG_CODES, WINDOW)]
    try:
        throttle.count_attempt(limits)
    except throttle.Throttled as error:
        raise forms.ValidationError(error.message) from None
    value = check()
    throttle.refund_attempt(limits)
    return value


class CodeForm(mfa_forms.AuthenticateForm):
    def clean_code(self) -> str:
        self.cleaned_data["code"] = "".join(self.cleaned_data["code"].split())  # Apps show it in two halves.
        return _limit_guesses(self.user, super().clean_code)


class CodeAgainForm(mfa_forms.ReauthenticateForm, CodeForm):
    """Asks someone who is logged in for a code, before they change their second factor."""


class PasswordAgainForm(ReauthenticateForm):
    def clean_password(self) -> str:
        return _limit_guesses(self.user, super().clean_password)
