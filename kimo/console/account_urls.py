"""The pages of django-allauth that Kimo serves under /accounts/. Nobody can sign up through them."""

import logging
from collections.abc import Callable
from typing import Any

from allauth.account import views as account_views
from allauth.socialaccount import providers
from allauth.socialaccount.providers.openid_connect import views as openid_views
from allauth.socialaccount.providers.openid_connect.provider import OpenIDConnectProvider
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from django.views.generic import RedirectView
from requests import RequestException

from kimo.console.accounts import render_failure

log = logging.getLogger(__name__)

# As an installed app, the provider would load an HTTP client into every process, and only web needs it.
# For the same reason no app has a module named `provider`, which django-allauth imports at start-up.
providers.registry.register(OpenIDConnectProvider)


def site_context(request: HttpRequest) -> dict[str, Any]:
    """Return the admin site's context for a page under /accounts/, whose layout needs it."""
    return admin.site.each_context(request) if request.path.startswith("/accounts/") else {}


def _reporting_outages(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Wrap a view so that it answers 503, and not 500, if the provider's configuration cannot be read."""

    def guarded(request: HttpRequest, provider_id: str) -> HttpResponse:
        try:
            return view(request, provider_id)
        except RequestException as error:
            log.warning("KIMO_OIDC_ISSUER does not answer as an OpenID provider: %s", error)
            return render_failure(request, "The provider cannot be reached. Kimo's log says why.", 503)

    return guarded


to_login = RedirectView.as_view(pattern_name="admin:login", query_string=True)

urlpatterns = [
    path("oidc/<provider_id>/login/", _reporting_outages(openid_views.login), name="openid_connect_login"),
    path(
        "oidc/<provider_id>/login/callback/",
        _reporting_outages(openid_views.callback),
        name="openid_connect_callback",
    ),
    path("2fa/", include("allauth.mfa.urls")),
    path("reauthenticate/", account_views.reauthenticate, name="account_reauthenticate"),
    path("logout/", account_views.logout, name="account_logout"),
    path("login/", to_login, name="account_login"),
    path("inactive/", to_login, name="account_inactive"),
    path("password/", RedirectView.as_view(pattern_name="admin:ask_for_link"), name="account_reset_password"),
]
