"""Downloads and uploads of files. They are streamed, so no file is ever whole in memory."""

import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any
from urllib.parse import unquote

from django.http import HttpResponseBase, JsonResponse
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from environments.compat.e2b import filesystem
from environments.compat.e2b.connect import EnvdCall, Reply
from environments.guest.program.wire import CHUNK_BYTES
from environments.runs import files
from environments.runs.connections import guest_connection
from kimo.core.api.deferred import stream_bytes
from kimo.core.errors import Invalid, KimoError, TooLarge

METADATA_PREFIX = "x-metadata-"
MAX_METADATA_BYTES = 2048
MAX_FILES = 10_000


class InsufficientStorage(KimoError):
    status = 507


async def download(call: EnvdCall, path: str) -> HttpResponseBase:
    """Return a response that streams the sandbox's file. Raises Invalid if the path is not a file."""
    with filesystem.prefix_errors(path):
        found, content = await files.download(
            call.session, files.locate_anywhere(path), "", 1, user=call.user
        )
        if found.entry.type != "file":
            await content.aclose()
            raise Invalid("It is a folder.")
    return stream_bytes(content, {"Content-Length": found.entry.size})


async def upload(call: EnvdCall, path: str) -> JsonResponse:
    """Write the body to `path`, or each multipart part to `path` or its filename, and list the files."""
    labels, body = _read_metadata(call), call.body
    if call.headers.get("Content-Encoding", "").lower() == "gzip":
        body = _gunzip(body)
    content_type, options = parse_options_header(call.headers.get("Content-Type", ""))
    if content_type != "multipart/form-data":
        return JsonResponse([await _write_file(call, path, body, labels)], safe=False)
    written, events = [], _parse_multipart(body, options.get("boundary", ""))
    async for part in events:
        assert isinstance(part, MultipartSegment)
        written.append(await _write_file(call, path or _read_filename(part), _read_part(events), labels))
    return JsonResponse(written, safe=False)


async def _write_file(
    call: EnvdCall, path: str, content: AsyncIterable[bytes], labels: dict[str, str]
) -> Reply:
    """Write one file in the sandbox and return its E2B entry. Raises InsufficientStorage if too large."""
    with filesystem.prefix_errors(path):
        location = files.locate_anywhere(path)
        try:
            await files.upload(call.session, location, content, labels=labels, user=call.user)
        except TooLarge as error:
            raise InsufficientStorage(error.message) from None
        async with guest_connection(call.session, is_activity=False, user=call.user) as guest:
            entry = filesystem.dump_entry(await guest.inspect(location.path))
    metadata = {"metadata": labels} if labels else {}  # The first 2.x SDKs fail on a key that is new to them.
    return {"name": entry["name"], "path": entry["path"], "type": "file", **metadata}


def _read_filename(part: MultipartSegment) -> str:
    """Return the part's filename as the SDK meant it. The parser would cut what looks like a Windows path."""
    quoted = re.search(r'filename="([^"]*)"', part.header("Content-Disposition", ""))
    if not quoted:
        return part.filename or ""
    return re.sub(r"%22|%[01][0-9A-F]", lambda code: unquote(code[0]), quoted[1]).replace("\\\\", "\\")


def _read_metadata(call: EnvdCall) -> dict[str, str]:
    """Return the file's labels from the X-Metadata-* headers. Raises Invalid if they are too large."""
    names = [name for name in map(str.lower, call.headers) if name.startswith(METADATA_PREFIX)]
    labels = {name.removeprefix(METADATA_PREFIX): call.headers[name] for name in names}
    if sum(map(len, [*labels, *labels.values()])) > MAX_METADATA_BYTES:
        raise Invalid.field("metadata", f"Can be {MAX_METADATA_BYTES} bytes at most.")
    return labels


async def _parse_multipart(body: AsyncIterable[bytes], boundary: str) -> AsyncIterator[Any]:
    """Yield each part's headers, then the pieces of its content, then None. Raises Invalid if malformed."""
    try:
        with PushMultipartParser(
            boundary, max_header_size=4 * files.MAX_PATH_BYTES, max_segment_count=MAX_FILES
        ) as parser:
            async for chunk in body:
                for event in parser.parse(chunk) if chunk else ():
                    yield event
    except MultipartError as error:
        raise Invalid(f"The upload is not valid multipart/form-data: {error}.") from None


async def _read_part(events: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    """Yield the content of the current multipart part, and stop at its end."""
    while (piece := await anext(events)) is not None:
        yield bytes(piece)


async def _gunzip(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the decompressed body in bounded pieces, whatever its ratio. Raises Invalid for bad gzip."""
    decompressor = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        async for chunk in body:
            while piece := decompressor.decompress(chunk, CHUNK_BYTES):
                chunk = decompressor.unconsumed_tail
                yield piece
            if decompressor.unused_data:
                raise zlib.error("it has trailing data")
        if not decompressor.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise Invalid(f"The upload is not valid gzip: {error}.") from None
