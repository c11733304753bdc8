"""The routes that read, write and delete files in a workload."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, cast
from urllib.parse import unquote, unquote_to_bytes

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.utils.urls import replace_query_param

from environments.guest.client import Location
from environments.guest.replies import FileEntry, FileReply
from environments.runs import files
from kimo.core.api.deferred import BINARY_REQUEST, BINARY_RESPONSE, DeferredResponse, stream_bytes
from kimo.core.api.fields import ChoiceField, Filters
from kimo.core.api.views import StateMachineViewSet, route
from kimo.core.errors import Invalid
from projects import quotas
from projects.views import ScopedViewSet

FILE_PATH = r"/files/(?P<path>[\s\S]*)"
FILE_ACTIONS = ("get_file", "list_files", "put_file", "delete_file")


class ModeField(serializers.CharField):
    def to_internal_value(self, data: Any) -> Any:
        digits = super().to_internal_value(data).lower().removeprefix("0o")
        if not (len(digits) in (3, 4) and set(digits) <= set("01234567")):
            raise serializers.ValidationError("Must be an octal mode, such as 644 or 0755.")
        return int(digits, 8)


class FileQuery(Filters):
    at = ChoiceField(
        ["workspace", "volume"], default="workspace", help_text="The folder that the path is in."
    )


class UploadQuery(FileQuery):
    mode = ModeField(default=None, help_text="Octal. Defaults to the replaced file's mode, or 644.")
    type = ChoiceField(["file", "link"], default="file", help_text="For a link, the body is its target.")


class DownloadQuery(FileQuery):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=1000, help_text="Entries per page.")
    cursor = serializers.RegexField(r"\A[!-~]{1,765}\Z", default="")


class EntrySerializer(serializers.Serializer):
    name = serializers.SerializerMethodField()
    href = serializers.CharField(source="name", help_text="The exact name, percent-encoded for a URL.")
    type = serializers.ChoiceField(["file", "folder", "link", "other"])
    size = serializers.IntegerField()
    mode = serializers.SerializerMethodField()
    modified_at = serializers.SerializerMethodField()
    link = serializers.CharField(allow_null=True, help_text="A link's target, percent-encoded.")

    def get_name(self, entry: FileEntry) -> str:
        return unquote(entry.name)

    def get_mode(self, entry: FileEntry) -> str:
        return f"{entry.mode:04o}"

    def get_modified_at(self, entry: FileEntry) -> datetime:
        return datetime.fromtimestamp(entry.modified, UTC)


class FilesViewSet(ScopedViewSet, StateMachineViewSet):
    def wake_target(self) -> Any:
        """Return what has the files that the request names, after waking it. Raises if it cannot be used."""
        raise NotImplementedError

    @route(
        FILE_PATH,
        response=BINARY_RESPONSE | {(200, "application/json"): EntrySerializer(many=True)},
        query=DownloadQuery,
    )
    def get_file(self, request: Request, id: str, path: str = "") -> DeferredResponse:
        """Download a file, or list a folder as JSON. The header Kimo-Type says which."""
        query = self.parse_query(DownloadQuery)
        at, target, url = self._locate(query), self.wake_target(), request.build_absolute_uri()

        async def respond() -> HttpResponseBase:
            found, content = await files.download(target, at, query["cursor"], query["limit"])
            if found.entry.type == "file":
                headers = {"Content-Length": found.entry.size, "Kimo-Type": "file"}
                return stream_bytes(content, headers)
            await anext(content, None)
            next_url = replace_query_param(url, "cursor", found.last) if found.last else None
            page = {"results": EntrySerializer(found.entries, many=True).data, "next": next_url}
            return JsonResponse(page, headers={"Kimo-Type": "folder"})

        return DeferredResponse(respond)

    @extend_schema(exclude=True)
    @route("/files")
    def list_files(self, request: Request, id: str) -> DeferredResponse:
        """List the root folder, for a URL with no final slash."""
        return self.get_file(request, id)

    @extend_schema(parameters=[UploadQuery], request=BINARY_REQUEST, responses=EntrySerializer)
    @get_file.mapping.put
    def put_file(self, request: Request, id: str, path: str) -> DeferredResponse:
        """Write the body to a file, making its folders. The old file stays until the new one is whole."""
        query = self.parse_query(UploadQuery)
        at, target, size = self._locate(query), self.wake_target(), request.headers.get("Content-Length")
        if path.endswith("/") and size == "0":
            raise Invalid.field("path", "The path names a folder. To make a folder, upload a file into it.")
        quotas.check_storage(target.organization_id, target.project_id)
        body = cast(ASGIRequest, request).scope["body"]
        if query["type"] == "link":
            return _respond_with_entry(lambda: files.put_link(target, at, body))
        return _respond_with_entry(lambda: files.upload(target, at, body, int(size or 0), query["mode"]))

    @extend_schema(parameters=[FileQuery], responses=EntrySerializer)
    @get_file.mapping.delete
    def delete_file(self, request: Request, id: str, path: str) -> DeferredResponse:
        """Delete a file, a link, or a folder with all its content."""
        at, target = self._locate(self.parse_query(FileQuery)), self.wake_target()
        return _respond_with_entry(lambda: files.delete(target, at))

    def _locate(self, query: dict[str, Any]) -> Location:
        return files.locate(query["at"], self.get_raw_path())

    def get_raw_path(self) -> bytes:
        """Return the file's path from the request's raw URL, since a name need not be UTF-8."""
        raw_path = unquote_to_bytes(cast(ASGIRequest, self.request).scope["raw_path"])
        return raw_path.partition(f"/{self.kwargs['id']}/files/".encode())[2]  # A name can be "files".


def _respond_with_entry(call: Callable[[], Awaitable[FileReply]]) -> DeferredResponse:
    """Return a response that awaits a file call on the event loop, and sends its entry as JSON."""

    async def respond() -> HttpResponseBase:
        return JsonResponse(EntrySerializer((await call()).entry).data)

    return DeferredResponse(respond)
