"""The page at a launch link's address."""

from string import punctuation
from typing import Any
from urllib.parse import quote

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import re_path

from environments.kinds.workspaces.launches import lifecycle
from environments.kinds.workspaces.models import LaunchLink
from environments.workloads import logins
from kimo.console.scopes import get_user_scope
from kimo.core.errors import Forbidden, InvalidTransition, KimoError
from projects.access import MinRole


def launch(request: Any, link_id: str) -> HttpResponse:
    """Redirect the signed-in user to `?path` in their own environment, which that request wakes."""
    link = get_object_or_404(LaunchLink.objects.select_related("project"), pk=link_id.lower())
    scope = get_user_scope(request).with_role(MinRole.USER)
    if not scope.covers(link.organization_id, link.project_id, {request.user.pk}):
        message = f"{scope.username} has no access to this link's project. Ask whoever gave you the link."
        return _render_error(request, Forbidden(message))
    try:
        environment = lifecycle.find_or_create_environment(link, request.user, actor=scope.actor)
    except KimoError as error:
        return _render_error(request, error)
    if not environment.url:
        message = f"It has no page, because its template, {environment.started_template}, has no HTTP port."
        return _render_error(request, InvalidTransition(message))
    path = "/" + quote(request.GET.get("path", ""), safe=punctuation).lstrip("/\\")
    return redirect(logins.issue(environment, scope, environment.url, path).url)


def _render_error(request: HttpRequest, error: KimoError) -> HttpResponse:
    context = {"title": "Your environment cannot be opened", "message": error.message}
    return render(request, "gateway/message.html", context, status=error.status)


urlpatterns = [re_path(r"^launch/(?P<link_id>[\w-]+)/?$", admin.site.admin_view(launch))]
