"""The routes of the console's file browser. A path is percent-encoded, since a name need not be UTF-8."""

from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urlencode

from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotAllowed, JsonResponse
from django.template.loader import render_to_string
from django.utils.http import content_disposition_header

from environments.guest.client import Location
from environments.guest.replies import FileEntry
from environments.runs import files
from environments.runs.api.files import DownloadQuery
from environments.runs.models import ExecTarget
from kimo.console import streams
from kimo.console.scopes import get_user_scope
from kimo.core.api.deferred import DeferredResponse, stream_bytes
from kimo.core.errors import Invalid, InvalidTransition
from projects import quotas

ICONS = {"file": "draft", "folder": "folder", "link": "link"}


def describe_folder(request: HttpRequest, target: ExecTarget | None) -> dict[str, Any]:
    """Return the context of the page of the folder that the URL names: its place, and the way up.

    With no `target`, it is a volume's own page.
    """
    root = "volume" if not target or request.GET.get("at") == "volume" else "workspace"
    names = [quote(unquote_to_bytes(each)) for each in request.GET.get("path", "").split("/") if each]
    crumbs = [
        (unquote(name), _page_url(root, "/".join(names[:depth]))) for depth, name in enumerate([root, *names])
    ]
    other_root = "workspace" if root == "volume" else getattr(target, "volume_id", None) and "volume"
    return {"at": root, "path": "/".join(names), "crumbs": crumbs, "other_root": target and other_root}


def transfer(admin: Any, request: HttpRequest, target: ExecTarget) -> HttpResponseBase:
    """Download a file or list a folder, upload a file with PUT, or delete one with DELETE.

    A workload that sleeps is not woken, since a helper pod can serve its files.
    """
    query = streams.parse(DownloadQuery, request.GET)
    location = files.locate(query["at"], unquote_to_bytes(request.GET.get("path", "")))
    is_listing = request.method == "GET" and "list" in request.GET
    if target.may_use_file_server and not target.is_up:
        target.project.raise_if_halted()
    elif not is_listing:  # A page that is left open must not keep the workload awake, or resume it.
        admin.prepare_for_exec(target, get_user_scope(request).actor)
    elif not (target.is_up or target.is_transitional):
        raise InvalidTransition(f"This {target.kind} is {target.state}, so its files cannot be reached.")
    return respond(request, target, location)


def respond(request: HttpRequest, target: Any, location: Location) -> HttpResponseBase:
    """Return the response to a call of the file browser, for a workload or a volume that may be used."""
    query = streams.parse(DownloadQuery, request.GET)
    match request.method:
        case "GET" if "list" in request.GET:
            return DeferredResponse(lambda: _list(request, target, location, query))
        case "GET":
            return DeferredResponse(lambda: _download(target, location))
        case "PUT":
            quotas.check_storage(target.organization_id, target.project_id)
            return DeferredResponse(lambda: _upload(request, target, location))
        case "DELETE":
            return DeferredResponse(lambda: _delete(target, location))
    return HttpResponseNotAllowed(["GET", "PUT", "DELETE"])


async def _list(
    request: HttpRequest, target: ExecTarget, at: Location, query: dict[str, Any]
) -> HttpResponse:
    """Return a page of the folder's entries as HTML, folders first."""
    found, content = await files.download(target, at, query["cursor"], query["limit"], is_activity=False)
    await content.aclose()
    if found.entry.type == "file":
        raise Invalid("This is a file, and not a folder.")
    entries = sorted(found.entries, key=lambda entry: entry.type != "folder")
    context = {
        "files": [_describe(entry, request.path, query["at"], at.path) for entry in entries],
        "next_page": found.last and _page_url(query["at"], at.path, cursor=found.last),
    }
    return HttpResponse(render_to_string("console/folder.html", context))


async def _download(target: ExecTarget, at: Location) -> HttpResponseBase:
    found, content = await files.download(target, at, "", 1)
    if found.entry.type != "file":
        await content.aclose()
        raise Invalid("Only a file can be downloaded.")
    name = "".join(filter(str.isprintable, unquote(at.path.rpartition("/")[2]))) or "file"
    headers = {
        "Content-Length": found.entry.size,
        "Content-Disposition": content_disposition_header(True, name),
    }
    return stream_bytes(content, headers)


async def _upload(request: Any, target: ExecTarget, at: Location) -> HttpResponseBase:
    size = int(request.headers.get("Content-Length") or 0)
    await files.upload(target, at, request.scope["body"], size)
    return JsonResponse({})


async def _delete(target: ExecTarget, at: Location) -> HttpResponseBase:
    await files.delete(target, at)
    return JsonResponse({})


def _describe(entry: FileEntry, file_url: str, root: str, folder: str) -> dict[str, Any]:
    """Return what the list shows of one entry, with the URL that opens or downloads it."""
    path = f"{folder}/{entry.name}".lstrip("/")
    urls = {"folder": _page_url(root, path), "file": file_url + _page_url(root, path)}
    return {
        "name": unquote(entry.name),
        "path": path,
        "type": entry.type,
        "icon": ICONS.get(entry.type, "help"),
        "url": urls.get(entry.type),
        "link": unquote(entry.link or ""),
        "size": entry.size,
        "modified_at": datetime.fromtimestamp(entry.modified, UTC),
    }


def _page_url(root: str, path: str, **more: str) -> str:
    return "?" + urlencode({"at": root, "path": path, **more})
