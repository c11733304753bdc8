"""The routes with which the console's forms upload an app's archive, and wait for its build."""

from typing import Any

from django.http import HttpRequest, HttpResponseBase, HttpResponseNotAllowed, JsonResponse
from rest_framework import serializers

from environments.catalog.forms import upload_context
from kimo.console import streams
from kimo.console.links import detail_url
from kimo.core import crypto
from kimo.core.api.deferred import DeferredResponse
from kimo.core.api.errors import error_response
from kimo.core.api.fields import Input
from kimo.core.errors import Forbidden, KimoError
from projects.models import Organization


class ArchiveQuery(Input):
    organization = serializers.CharField(error_messages={"blank": "Choose the organization."})
    filename = serializers.CharField(max_length=255)
    name = serializers.CharField(max_length=200, default="", allow_blank=True)
    command = serializers.CharField(max_length=4096, default="", allow_blank=True)
    port = serializers.IntegerField(min_value=1, max_value=65535, default=None)


def receive(admin: Any, request: Any) -> HttpResponseBase:
    """Make a template of the PUT archive, and return a receipt for the form and the URL of its build."""
    from environments.catalog import uploads  # Few web processes need its libraries in memory.

    if request.method != "PUT":
        return HttpResponseNotAllowed(["PUT"])
    scope = admin.scope(request, admin.created_by, "add")
    try:
        query = streams.parse(ArchiveQuery, request.GET)
        allowed = scope.restrict(Organization.objects.filter(pk=query["organization"], deleted_at=None))
        if not (organization := allowed.first()):
            raise Forbidden("Only a member of the whole organization may make a template of an archive.")
    except KimoError as error:
        return error_response(error)
    overrides = uploads.UploadOverrides(query["command"] or None, query["port"], query["name"] or None)

    async def respond() -> HttpResponseBase:
        app = await uploads.register_upload(
            organization,
            request.scope["body"],
            filename=query["filename"],
            overrides=overrides,
            actor=scope.actor,
            by_staff=scope.staff,
        )
        receipt = {"template": app.template.pk, "secret_env": app.secret_env, "notes": list(app.notes)}
        receipt["overrides"] = [request.GET.get(name, "").strip() for name in ("command", "port")]
        sealed = crypto.seal(receipt, upload_context(scope))
        return JsonResponse({"receipt": sealed, "build": admin.url("build", app.template.pk)})

    return DeferredResponse(respond)


def describe_build(admin: Any, request: HttpRequest, pk: str) -> HttpResponseBase:
    """Return a version's state and reason as JSON, with the URL of its page."""
    template = admin.get_object(request, pk)
    return JsonResponse({"state": template.state, "reason": template.reason, "page": detail_url(template)})
