from collections.abc import Callable
from functools import wraps
from typing import Any

from django.apps import apps
from django.core.exceptions import (
    ImproperlyConfigured,
    PermissionDenied,
    SuspiciousOperation,
    ValidationError,
)
from django.db import DataError
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from unfold.sites import UnfoldAdminSite

from kimo.console import auth_views, front_page, sidebar
from kimo.console.middleware import texts_of
from kimo.console.permissions import ScopedAdmin, visitor

# Django and Unfold offer these for any model. No page uses them, so they are not served.
UNUSED_ROUTES = ("search", "autocomplete", "view_on_site")
REFUSALS = {
    400: (
        "This request is not valid",
        "Its address or its form holds something that this page does not take.",
    ),
    403: ("You are not allowed here", "It takes a role or a permission that you do not have."),
    404: (
        "There is no such page",
        "It does not exist, or it belongs to an organization that you are not in.",
    ),
}


class Console(UnfoldAdminSite):
    login_form = auth_views.LoginForm
    login_template = "console/login.html"

    def has_permission(self, request: HttpRequest) -> bool:
        return not visitor(request).is_empty

    def model_admins(self) -> list[Any]:
        return [self.get_model_admin(model) for model in apps.get_models() if self.is_registered(model)]

    def get_urls(self) -> list[Any]:
        if unscoped := [str(each) for each in self.model_admins() if not isinstance(each, ScopedAdmin)]:
            raise ImproperlyConfigured(f"These would show every organization's rows: {', '.join(unscoped)}.")
        views = {page.url_name.removeprefix("admin:"): page.view for page in sidebar.pages if page.view}
        return [
            *(path(f"{name}/", self.admin_view(view), name=name) for name, view in views.items()),
            path("password/", auth_views.AskForLink.as_view(site=self), name="ask_for_link"),
            path(
                "password/<uidb64>/<token>/",
                auth_views.ChoosePassword.as_view(site=self),
                name="choose_password",
            ),
            *(each for each in super().get_urls() if getattr(each, "name", None) not in UNUSED_ROUTES),
        ]

    def admin_view(self, view: Callable[..., Any], cacheable: bool = False) -> Callable[..., Any]:
        @wraps(view)
        def explained(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            try:
                if any("\0" in text for text in texts_of(request.POST)):
                    raise SuspiciousOperation
                return view(request, *args, **kwargs)
            except (SuspiciousOperation, ValidationError, DataError):
                return self._refusal(request, 400)
            except PermissionDenied:
                return self._refusal(request, 403)
            except Http404:
                return self._refusal(request, 404)

        guarded = super().admin_view(explained, cacheable)

        @wraps(guarded)
        def whole_page_if_refused(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            """A part of a page must not be replaced by the login form, or go stale in silence."""
            response = guarded(request, *args, **kwargs)
            if "HX-Request" in request.headers and response.status_code in (302, 403, 404):
                return HttpResponse(status=403, headers={"HX-Refresh": "true"})
            return response

        return whole_page_if_refused

    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return auth_views.with_status(super().login(request, extra_context))

    def index(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = front_page.describe(request)
        if "HX-Request" in request.headers:
            return render(request, "console/front/panels.html", context)
        context |= {**self.each_context(request), "title": "Overview"}
        return render(request, "console/front/page.html", context)

    def app_index(self, request: HttpRequest, app_label: str, extra_context: Any = None) -> HttpResponse:
        return redirect("admin:index")

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        return []  # People find their way by the sidebar, and not by Django's apps.

    def get_sidebar_list(self, request: HttpRequest) -> list[dict[str, Any]]:
        return sidebar.groups(request, self.model_admins())

    def _refusal(self, request: HttpRequest, status: int) -> HttpResponse:
        title, cause = REFUSALS[status]
        context = {**self.each_context(request), "title": title, "cause": cause}
        return render(request, "console/refusal.html", context, status=status)
