"""The routes for files."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, cast
from urllib.parse import unquote, unquote_to_bytes

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.utils.urls import replace_query_param

from environments.guest.answers import Entry, Found
from environments.guest.client import Location
from environments.runs import files
from environments.runs.api.commands import RunsViewSet
from kimo.core.api.deferred import BYTES, BYTES_ANSWER, Deferred, raw_bytes
from kimo.core.api.fields import ChoiceField, Filters
from kimo.core.errors import Invalid

FILE = r"/files/(?P<path>[\s\S]*)"
FILE_ACTIONS = ("get_file", "list_files", "put_file", "delete_file")


class ModeField(serializers.CharField):
    def to_internal_value(self, data: Any) -> Any:
        digits = super().to_internal_value(data).lower().removeprefix("0o")
        if not (len(digits) in (3, 4) and set(digits) <= set("01234567")):
            raise serializers.ValidationError("Must be an octal mode, such as 644 or 0755.")
        return int(digits, 8)


class FileQuery(Filters):
    at = ChoiceField(["workspace", "volume"], default="workspace", help_text="Where the path begins.")


class UploadQuery(FileQuery):
    mode = ModeField(default=None, help_text="That of the file which it replaces, or 644, unless given.")
    type = ChoiceField(["file", "link"], default="file", help_text="The body of a link is what it leads to.")


class DownloadQuery(FileQuery):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=1000, help_text="For a folder.")
    cursor = serializers.RegexField(r"\A[!-~]{1,765}\Z", default="")


class EntrySerializer(serializers.Serializer):
    name = serializers.SerializerMethodField()
    href = serializers.CharField(
        source="name", help_text="The name for a URL, exact even if it is not UTF-8."
    )
    type = serializers.ChoiceField(["file", "folder", "link", "other"])
    size = serializers.IntegerField()
    mode = serializers.SerializerMethodField()
    modified_at = serializers.SerializerMethodField()
    link = serializers.CharField(allow_null=True, help_text="What a link leads to, encoded as `href` is.")

    def get_name(self, entry: Entry) -> str:
        return unquote(entry.name)

    def get_mode(self, entry: Entry) -> str:
        return f"{entry.mode:04o}"

    def get_modified_at(self, entry: Entry) -> datetime:
        return datetime.fromtimestamp(entry.modified, UTC)


class FilesViewSet(RunsViewSet):
    @extend_schema(
        parameters=[DownloadQuery],
        responses=BYTES_ANSWER | {(200, "application/json"): EntrySerializer(many=True)},
    )
    @action(["get"], detail=True, url_path=FILE)
    def get_file(self, request: Request, id: str, path: str = "") -> Deferred:
        """A file's bytes, or a folder's entries as JSON. The header Kimo-Type says which."""
        query = self.query(DownloadQuery)
        at, target, url = self._location(query), self.entered(), request.build_absolute_uri()

        async def work() -> HttpResponseBase:
            parts = files.get(target, at, query["cursor"], query["limit"])
            found = await anext(parts)
            assert isinstance(found, Found)
            if found.entry.type == "file":
                return raw_bytes(
                    files.content_of(parts), {"Content-Length": found.entry.size, "Kimo-Type": "file"}
                )
            await anext(parts, None)
            more = replace_query_param(url, "cursor", found.last) if found.last else None
            page = {"results": EntrySerializer(found.entries, many=True).data, "next": more}
            return JsonResponse(page, headers={"Kimo-Type": "folder"})

        return Deferred(work)

    @extend_schema(exclude=True)
    @action(["get"], detail=True, url_path="/files")
    def list_files(self, request: Request, id: str) -> Deferred:
        return self.get_file(request, id)

    @extend_schema(parameters=[UploadQuery], request=BYTES, responses=EntrySerializer)
    @get_file.mapping.put
    def put_file(self, request: Request, id: str, path: str) -> Deferred:
        """Write the body to a file, making its folders. The old file stays until the new one is whole."""
        query = self.query(UploadQuery)
        at, target, size = self._location(query), self.entered(), request.headers.get("Content-Length")
        if path.endswith("/") and size == "0":
            raise Invalid.field("path", "It names a folder. Folders are made with the files in them.")
        body = cast(ASGIRequest, request).scope["body"]
        if query["type"] == "link":
            return _entry(lambda: files.put_link(target, at, body))
        return _entry(lambda: files.put(target, at, body, size=int(size or 0), mode=query["mode"]))

    @extend_schema(parameters=[FileQuery], responses=EntrySerializer)
    @get_file.mapping.delete
    def delete_file(self, request: Request, id: str, path: str) -> Deferred:
        """Remove a file, a link, or a folder with all that it holds."""
        at, target = self._location(self.query(FileQuery)), self.entered()
        return _entry(lambda: files.delete(target, at))

    def _location(self, query: dict[str, Any]) -> Location:
        """From the address as it was sent, since a name need not be UTF-8."""
        whole = unquote_to_bytes(cast(ASGIRequest, self.request).scope["raw_path"])
        path = whole.partition(f"/{self.kwargs['id']}/files/".encode())[2]  # A name can be "files".
        return files.locate(query["at"], path)


def _entry(work: Callable[[], Awaitable[Found]]) -> Deferred:
    async def answer() -> HttpResponseBase:
        return JsonResponse(EntrySerializer((await work()).entry).data)

    return Deferred(answer)
