from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

from django.apps import apps
from django.conf import settings
from django.contrib import messages
from django.core import exceptions
from django.db import DataError
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.utils.decorators import method_decorator
from django.views.decorators.cache import never_cache
from unfold.sites import UnfoldAdminSite

from kimo.console import auth_views, cli_login, front_page, outages, sidebar
from kimo.console.middleware import names_and_values
from kimo.console.permissions import ScopedAdmin
from kimo.console.scopes import get_user_scope
from kimo.core.api import admission
from kimo.core.api.deferred import DeferredResponse
from kimo.core.db.connections import release_connection

# Django and Unfold offer these for any model. No page uses them, so they are not served.
UNUSED_ROUTES = ("search", "autocomplete", "view_on_site")
REFRESH_HEADER = "Kimo-Refresh"
ERROR_PAGES = {
    400: ("This request is not valid", "Its URL or its form holds a value that this page does not accept."),
    403: ("You are not allowed here", "This page needs a role or a permission that you do not have."),
    404: ("There is no such page", "It does not exist, or you have no access to it."),
}


class ConsoleSite(UnfoldAdminSite):
    def has_permission(self, request: HttpRequest) -> bool:
        if not (scope := get_user_scope(request)).is_empty:
            admission.identify(min(scope.organization_ids, default=scope.actor))
        return not scope.is_empty

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        """Return what every page has. A refresh leaves the messages for the page that they are meant for."""
        return super().each_context(request) | {
            "outages": partial(outages.describe_all, get_user_scope(request)),
            "is_refresh": REFRESH_HEADER in request.headers,
        }

    def model_admins(self) -> list[Any]:
        return [self.get_model_admin(model) for model in apps.get_models() if self.is_registered(model)]

    def get_urls(self) -> list[Any]:
        """Return the site's URLs. Raises ImproperlyConfigured if any model admin is not a ScopedAdmin."""
        if unscoped := [str(each) for each in self.model_admins() if not isinstance(each, ScopedAdmin)]:
            message = f"These would show every organization's rows: {', '.join(unscoped)}."
            raise exceptions.ImproperlyConfigured(message)
        views = {page.url_name.removeprefix("admin:"): page.view for page in sidebar.pages if page.view}
        choose_password = auth_views.ChoosePasswordView.as_view(site=self)
        return [
            *(path(f"{name}/", self.admin_view(view), name=name) for name, view in views.items()),
            path("cli-login/", self.admin_view(cli_login.approve), name="cli_login"),
            path("password/", auth_views.PasswordLinkView.as_view(site=self), name="ask_for_link"),
            path("password/<uidb64>/<token>/", choose_password, name="choose_password"),
            *(each for each in super().get_urls() if getattr(each, "name", None) not in UNUSED_ROUTES),
        ]

    def admin_view(self, view: Callable[..., Any], cacheable: bool = False) -> Callable[..., Any]:
        """Wrap a view so that it needs a login, and shows the console's own pages for 400, 403 and 404."""

        @wraps(view)
        def with_error_pages(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            try:
                if any("\0" in text for text in names_and_values(request.POST)):
                    raise exceptions.SuspiciousOperation
                return view(request, *args, **kwargs)
            except (exceptions.SuspiciousOperation, exceptions.ValidationError, DataError):
                return self._error_page(request, 400)
            except exceptions.PermissionDenied:
                return self._error_page(request, 403)
            except Http404:
                return self._error_page(request, 404)

        guarded = super().admin_view(with_error_pages, cacheable)

        @wraps(guarded)
        def with_htmx_reload(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            """Make htmx reload the whole page on a redirect or an error, which a fragment cannot show."""
            response = guarded(request, *args, **kwargs)
            if response.streaming or isinstance(response, DeferredResponse):
                release_connection()  # The rest runs in the event loop, after this thread has ended.
            if "HX-Request" in request.headers and response.status_code in (302, 403, 404):
                if response.status_code != 302:
                    messages.warning(request, "Nothing was done: it is gone, or you may no longer do that.")
                return HttpResponse(status=403, headers={"HX-Refresh": "true"})
            return response

        return with_htmx_reload

    @method_decorator(never_cache)
    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Show or submit the login form. Someone who is logged in already goes straight on to `?next`."""
        context = {**self.each_context(request), "title": "Log in", "provider": settings.OIDC}
        skips_form = request.method == "GET" and self.has_permission(request)
        view = auth_views.ConsoleLoginView.as_view(
            extra_context=context, redirect_authenticated_user=skips_form
        )
        return cast(HttpResponse, view(request))

    def index(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {**self.each_context(request), **front_page.build_context(request), "title": "Overview"}
        return render(request, "console/front/page.html", context)

    def app_index(self, request: HttpRequest, app_label: str, extra_context: Any = None) -> HttpResponse:
        return redirect("admin:index")

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        return []  # People find their way by the sidebar, and not by Django's apps.

    def get_sidebar_list(self, request: HttpRequest) -> list[dict[str, Any]]:
        return sidebar.groups(request, self.model_admins())

    def _error_page(self, request: HttpRequest, status: int) -> HttpResponse:
        title, cause = ERROR_PAGES[status]
        context = {**self.each_context(request), "title": title, "cause": cause}
        return render(request, "console/error.html", context, status=status)
