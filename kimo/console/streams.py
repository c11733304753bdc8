"""Serves downloads, uploads and streams to a console login, and ends them when that loses its access."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple, Self

from django.conf import settings
from django.contrib import auth, messages
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import redirect
from rest_framework.serializers import Serializer

from kimo.console.links import detail_url
from kimo.console.permissions import ScopedAdmin
from kimo.core.api.errors import error_response, to_invalid
from kimo.core.errors import KimoError
from projects.access import Scope

READING, CHANGING = ("view", "change"), ("change",)


class LoginPermit(NamedTuple):
    """A console login's access to one object. Staff need the permission for one of `verbs`."""

    session_key: str
    admin: ScopedAdmin
    object_id: str
    verbs: tuple[str, ...]

    @classmethod
    def find_lapsed(cls, permits: Collection[Self]) -> set[Self]:
        """Return the permits whose login has ended, or whose user no longer has access to the object."""
        return {each for each in permits if not each.is_held_by(_resume_login(each.session_key))}

    def scope_for(self, request: HttpRequest) -> Scope:
        return self.admin.scope(request, self.admin.seen_by, *self.verbs)

    def is_held_by(self, request: HttpRequest) -> bool:
        return self.admin.rows(self.scope_for(request)).filter(pk=self.object_id).exists()


def serve(
    admin: ScopedAdmin,
    request: HttpRequest,
    object_id: str,
    respond: Callable[[Any], HttpResponseBase],
    verbs: tuple[str, ...] = READING,
) -> HttpResponseBase:
    """Return `respond(object)` if the user has access to the object, and cut it off if they lose that.

    A script gets an error as JSON, as from the API. A link that fails leads back to the object's page.
    """
    instance = admin.get_object(request, object_id)
    permit = LoginPermit(request.session.session_key or "", admin, instance.pk, verbs)
    if not permit.is_held_by(request):
        raise PermissionDenied
    try:
        response = respond(instance)
    except KimoError as error:
        if not is_navigation(request):
            return error_response(error)
        messages.error(request, error.message)
        return redirect(detail_url(instance))
    response.permit = permit  # type: ignore[attr-defined]
    return response


def is_navigation(request: HttpRequest) -> bool:
    """Return whether the browser followed a link, and so shows the response as a page."""
    return "text/html" in request.headers.get("Accept", "")


def parse(serializer_class: type[Serializer], data: Any) -> dict[str, Any]:
    """Return a query string or a form as one of the API's serializers validates it, or raise Invalid."""
    fields = serializer_class().fields
    serializer = serializer_class(data={name: data[name] for name in data if name in fields})
    if not serializer.is_valid():
        raise to_invalid(serializer.errors)
    return dict(serializer.validated_data)


def _resume_login(session_key: str) -> HttpRequest:
    """Return a request with that session's user, who is anonymous if the login has ended."""
    request = HttpRequest()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
    request.user = auth.get_user(request)
    return request
