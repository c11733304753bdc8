"""The calls to E2B_VOLUME_API_URL, which read and write a volume's files."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, cast
from urllib.parse import unquote

from django.contrib.auth.models import AnonymousUser
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from rest_framework import serializers
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from environments.compat.e2b import tokens
from environments.compat.e2b.control import ControlViewSet
from environments.guest.client import Location
from environments.guest.volume_client import FileAttributes, VolumeEntry, VolumeGuest
from environments.runs import files
from environments.volumes.files import VolumeFiles
from environments.volumes.models import Volume
from environments.workloads import access_tokens
from environments.workloads.access_tokens import TokenPurpose
from kimo.core.api.deferred import DeferredResponse, stream_bytes
from kimo.core.api.fields import Filters, Input
from kimo.core.errors import Invalid, Unauthenticated
from projects import quotas
from projects.models import ApiKey

ENTRY_TYPES = {"file": "file", "folder": "directory", "link": "symlink", "other": "unknown"}
MAX_ID = 2**31 - 1
MAX_DEPTH = 100


class VolumeTokenAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey]:
        """Return the key of the request's token. Raises Unauthenticated unless that is for its volume."""
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key_id := access_tokens.verify(TokenPurpose.VOLUME, request.parser_context["kwargs"]["id"], token):
            return AnonymousUser(), tokens.get_live_key(key_id)
        raise Unauthenticated("Send the token that came with this volume, as Authorization: Bearer <token>.")


class AttributesInput(Input):
    uid = serializers.IntegerField(min_value=0, max_value=MAX_ID, required=False)
    gid = serializers.IntegerField(min_value=0, max_value=MAX_ID, required=False)
    mode = serializers.IntegerField(min_value=0, max_value=0o7777, required=False)


class ContentQuery(Filters):
    path = serializers.CharField(trim_whitespace=False)
    depth = serializers.IntegerField(min_value=1, max_value=MAX_DEPTH, default=1)
    force = serializers.BooleanField(default=None, allow_null=True)
    uid = serializers.IntegerField(min_value=0, max_value=MAX_ID, default=None)
    gid = serializers.IntegerField(min_value=0, max_value=MAX_ID, default=None)
    mode = serializers.IntegerField(min_value=0, max_value=0o7777, default=None)


class VolumeContentViewSet(ControlViewSet):
    authentication_classes: Any = [VolumeTokenAuthentication]
    queryset = Volume.objects.all()
    repeatable = ("make_folder",)

    def inspect(self, request: Request, id: str) -> DeferredResponse:
        store, at, _ = self._open()
        return self._call_guest(store, lambda guest: guest.inspect_in_volume(at))

    def set_attributes(self, request: Request, id: str) -> DeferredResponse:
        (store, at, _), attributes = self._open(), FileAttributes(**self.parse_body(AttributesInput))
        return self._call_guest(store, lambda guest: guest.set_attributes_in_volume(at, attributes))

    def list_folder(self, request: Request, id: str) -> DeferredResponse:
        store, at, query = self._open()
        return self._call_guest(store, lambda guest: guest.walk_in_volume(at, query["depth"]))

    def make_folder(self, request: Request, id: str) -> DeferredResponse:
        store, at, query = self._open(adds_files=True)
        attributes, force = _get_attributes(query), bool(query["force"])
        return self._call_guest(
            store, lambda guest: guest.make_folder_in_volume(at, attributes, with_parents=force), 201
        )

    def remove(self, request: Request, id: str) -> DeferredResponse:
        store, at, _ = self._open()

        async def respond() -> HttpResponseBase:
            await files.delete(store, at)
            return HttpResponse(status=204)

        return DeferredResponse(respond, self.render_error)

    def download(self, request: Request, id: str) -> DeferredResponse:
        store, at, _ = self._open()

        async def respond() -> HttpResponseBase:
            found, content = await files.download(store, at, "", 1)
            if found.entry.type != "file":
                await content.aclose()
                raise Invalid("The path is a folder.")
            return stream_bytes(content, {"Content-Length": found.entry.size})

        return DeferredResponse(respond, self.render_error)

    def upload(self, request: Request, id: str) -> DeferredResponse:
        """Write the body to a file, making its folders. Only `force=false` keeps an existing file."""
        store, at, query = self._open(adds_files=True)
        body, size = cast(ASGIRequest, request).scope["body"], int(request.headers.get("Content-Length") or 0)

        async def respond() -> HttpResponseBase:
            entry = await store.write(
                at, body, size, _get_attributes(query), replace=query["force"] is not False
            )
            return JsonResponse(_dump_entry(entry), status=201)

        return DeferredResponse(respond, self.render_error)

    def _open(self, *, adds_files: bool = False) -> tuple[VolumeFiles, Location, dict[str, Any]]:
        """Return the volume's files, the location that the request names, and its query."""
        store, query = VolumeFiles(self.get_object()), self.parse_query(ContentQuery)
        if adds_files:
            quotas.check_storage(store.organization_id, store.project_id)
        return store, store.locate(query["path"].lstrip("/").encode()), query

    def _call_guest(
        self, store: VolumeFiles, call: Callable[[VolumeGuest], Awaitable[Any]], status: int = 200
    ) -> DeferredResponse:
        """Return a response that makes the call on the event loop, and sends its entry or its entries."""

        async def respond() -> HttpResponseBase:
            async with store.connect() as guest:
                found = await call(guest)
            body = list(map(_dump_entry, found)) if isinstance(found, list) else _dump_entry(found)
            return JsonResponse(body, status=status, safe=False)

        return DeferredResponse(respond, self.render_error)


def _get_attributes(query: dict[str, Any]) -> FileAttributes:
    return FileAttributes(query["uid"], query["gid"], query["mode"])


def _dump_entry(entry: VolumeEntry) -> dict[str, Any]:
    times = {"atime": entry.accessed, "mtime": entry.modified, "ctime": entry.changed}
    return {
        "name": unquote(entry.name),
        "path": f"/{unquote(entry.path)}",
        "type": ENTRY_TYPES[entry.type],
        **{name: getattr(entry, name) for name in ("size", "mode", "uid", "gid")},
        **{name: datetime.fromtimestamp(moment, UTC) for name, moment in times.items()},
        **({"target": unquote(entry.link)} if entry.link else {}),
    }
