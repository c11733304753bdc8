"""Reading and writing files. None is ever held whole."""

import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any
from urllib.parse import unquote

from django.http import HttpResponseBase, JsonResponse
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from environments.compat.e2b import filesystem
from environments.compat.e2b.connect import Call, Reply
from environments.guest.answers import Found
from environments.guest.program.wire import PIECE_BYTES
from environments.runs import files
from environments.runs.connections import guest_connection
from kimo.core.api.deferred import raw_bytes
from kimo.core.errors import Invalid, KimoError, TooLarge

METADATA_PREFIX = "x-metadata-"
MAX_METADATA_BYTES = 2048
MAX_FILES = 10_000


class NoRoom(KimoError):
    status = 507


async def download(call: Call, path: str) -> HttpResponseBase:
    with filesystem.naming(path):
        parts = files.get(call.session, files.anywhere(path), "", 1)
        found = await anext(parts)
        assert isinstance(found, Found)
        if found.entry.type != "file":
            await parts.aclose()
            raise Invalid("It is a folder.")
    return raw_bytes(files.content_of(parts), {"Content-Length": found.entry.size})


async def upload(call: Call, path: str) -> JsonResponse:
    labels, body = _metadata(call), call.body
    if call.headers.get("Content-Encoding", "").lower() == "gzip":
        body = _unzipped(body)
    content_type, options = parse_options_header(call.headers.get("Content-Type", ""))
    if content_type != "multipart/form-data":
        return JsonResponse([await _write(call, path, body, labels)], safe=False)
    written, events = [], _parsed(body, options.get("boundary", ""))
    async for part in events:
        assert isinstance(part, MultipartSegment)
        written.append(await _write(call, path or _path_of(part), _until_next_part(events), labels))
    return JsonResponse(written, safe=False)


async def _write(call: Call, path: str, content: AsyncIterable[bytes], labels: dict[str, str]) -> Reply:
    with filesystem.naming(path):
        at = files.anywhere(path)
        try:
            await files.put(call.session, at, content, labels=labels)
        except TooLarge as error:
            raise NoRoom(error.message) from None
        async with guest_connection(call.session, is_activity=False) as guest:
            entry = filesystem.describe(await guest.inspect(at.path))
    return {"name": entry["name"], "path": entry["path"], "type": "file", "metadata": labels}


def _path_of(part: MultipartSegment) -> str:
    """The parser would take it for a browser's, and cut what looks like a Windows folder."""
    quoted = re.search(r'filename="([^"]*)"', part.header("Content-Disposition", ""))
    if not quoted:
        return part.filename or ""
    return re.sub(r"%22|%[01][0-9A-F]", lambda code: unquote(code[0]), quoted[1]).replace("\\\\", "\\")


def _metadata(call: Call) -> dict[str, str]:
    headers = {name.lower(): value for name, value in call.headers.items()}
    labels = {
        name.removeprefix(METADATA_PREFIX): value
        for name, value in headers.items()
        if name.startswith(METADATA_PREFIX)
    }
    if sum(map(len, [*labels, *labels.values()])) > MAX_METADATA_BYTES:
        raise Invalid.field("metadata", f"Can be {MAX_METADATA_BYTES} bytes at most.")
    return labels


async def _parsed(body: AsyncIterable[bytes], boundary: str) -> AsyncIterator[Any]:
    """For each part: its headers, pieces of its content, and None."""
    try:
        with PushMultipartParser(
            boundary, max_header_size=4 * files.MAX_PATH_BYTES, max_segment_count=MAX_FILES
        ) as parser:
            async for chunk in body:
                for event in parser.parse(chunk) if chunk else ():
                    yield event
    except MultipartError as error:
        raise Invalid(f"The upload is not valid multipart/form-data: {error}.") from None


async def _until_next_part(events: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    while (piece := await anext(events)) is not None:
        yield bytes(piece)


async def _unzipped(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """A piece at a time, however much a chunk unpacks to."""
    unzip = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        async for chunk in body:
            while piece := unzip.decompress(chunk, PIECE_BYTES):
                chunk = unzip.unconsumed_tail
                yield piece
            if unzip.unused_data:
                raise zlib.error("more follows its end")
        if not unzip.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise Invalid(f"The upload is not valid gzip: {error}.") from None
