"""The tools of `kimo mcp`. A model reads their docstrings."""

import base64
import mimetypes
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote, urlsplit

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ImageContent, ToolAnnotations
from pydantic import Field

from kimo.cli import waiting
from kimo.cli.client import Json
from kimo.cli.errors import CliError
from kimo.cli.mcp.results import IMAGE_TYPES, render_run
from kimo.cli.mcp.sandbox import WAIT_S, NamedSandbox

T = TypeVar("T")
Timeout = Annotated[float, Field(gt=0, le=3600, description="After how many seconds it is stopped.")]
FilePath = Annotated[str, Field(description="A path in the workspace, which is where commands start.")]

INSTRUCTIONS = """\
These tools work in a Linux sandbox. Files in its workspace, including packages installed with pip or npm, \
are kept between conversations. Processes, variables and other files are lost when it has been idle.\
"""
WORKSPACE_PATHS = ("/workspace", "/home/user", "~")
MAX_TEXT_BYTES = 256 * 2**10
MAX_IMAGE_BYTES = 4 * 2**20


def build_server(sandbox: NamedSandbox) -> MCPServer:
    """Return the MCP server whose tools work in this sandbox."""
    server = MCPServer("kimo", instructions=INSTRUCTIONS, version=version("kimo"), log_level="WARNING")
    tools, read_only = SandboxTools(sandbox), ToolAnnotations(read_only_hint=True)
    for tool in (tools.run_command, tools.run_code, tools.write_file, tools.get_preview_url, tools.snapshot):
        server.add_tool(tool, structured_output=False)
    server.add_tool(tools.read_file, annotations=read_only, structured_output=False)
    return server


class SandboxTools:
    def __init__(self, sandbox: NamedSandbox) -> None:
        self._sandbox, self._api = sandbox, sandbox.api

    async def run_command(self, command: str, timeout_s: Timeout = 60) -> CallToolResult:
        """Run a shell command in the workspace, and return its output.

        Each command has a new shell. To leave a server running, end the command with `>log 2>&1 &`.
        """
        return await self._run({"command": command}, timeout_s)

    async def run_code(
        self, code: str, language: Literal["python", "bash"] = "python", timeout_s: Timeout = 60
    ) -> CallToolResult:
        """Run code in a Jupyter kernel, and return its output, its last value and any charts.

        Variables and imports carry over to the next call.
        """
        return await self._run({"code": code, "language": language}, timeout_s)

    async def read_file(self, path: FilePath = ".") -> str | ImageContent:
        """Return a text file's content or a PNG or JPEG image, or list a folder."""
        return await _in_thread(self._read_file, path)

    async def write_file(self, path: FilePath, content: str) -> str:
        """Write text to a file, in place of what it had. Missing folders are created."""
        route, data = f"{await self._start()}/files/{_quote_path(path)}", content.encode(errors="replace")
        await _in_thread(self._api.upload, route, lambda: [data], len(data))
        return f"Wrote {len(data)} bytes to {path}."

    async def get_preview_url(self, port: Annotated[int, Field(ge=1, le=65535)]) -> str:
        """Return the address at which the user can open a web server that listens on this port."""
        login = await _in_thread(self._api.call, "POST", f"{await self._start()}:login", {"port": str(port)})
        address = urlsplit(login["url"])._replace(path="/", query="").geturl()
        return (
            f"The address is {address} and it stays the same. It asks the user to sign in to Kimo.\n"
            f"This link signs them in, and works once within five minutes: {login['url']}"
        )

    async def snapshot(self, name: str = "") -> str:
        """Save a copy of the workspace's files, from which the user can start another sandbox."""
        taken = await _in_thread(self._api.call, "POST", f"{await self._start()}:snapshot", {"name": name})
        while taken["state"] in ("creating", "uploading"):
            taken = await _in_thread(
                self._api.call_with_retry, "GET", f"snapshots/{taken['id']}", wait=WAIT_S
            )
        if taken["state"] != "ready":
            raise ToolError(waiting.state_error(taken).message)
        return f"The snapshot {taken['id']} is ready. It has {taken['size_bytes']} bytes of files."

    async def _start(self) -> str:
        return await _in_thread(self._sandbox.start)

    async def _run(self, body: Json, timeout_s: float) -> CallToolResult:
        """Create a run and return its result. If the client cancels the call, the run is cancelled too."""
        body, route = body | {"timeout_ms": max(round(timeout_s * 1000), 1)}, f"{await self._start()}/runs"
        with anyio.CancelScope(shield=True):
            path = f"runs/{(await _in_thread(self._api.call, 'POST', route, body))['id']}"
        try:
            return render_run(await _in_thread(waiting.wait_for_run, self._api, path))
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(ToolError):
                await _in_thread(self._api.call, "DELETE", path)
            raise

    def _read_file(self, path: str) -> str | ImageContent:
        """Return what `read_file` does. Raises ToolError for a file that is too large or is not text."""
        media_type = mimetypes.guess_type(path)[0] or ""
        limit = MAX_IMAGE_BYTES if media_type in IMAGE_TYPES else MAX_TEXT_BYTES
        with self._api.open("GET", f"{self._sandbox.start()}/files/{_quote_path(path)}", {}) as response:
            if response.headers["Kimo-Type"] == "folder":
                return _render_listing(self._api.decode(response))
            if len(data := response.read(limit + 1)) > limit:
                raise ToolError(f"It is larger than {limit // 2**10} KiB. Read parts of it with run_command.")
        if media_type in IMAGE_TYPES:
            return ImageContent(data=base64.b64encode(data).decode(), mime_type=media_type)
        try:
            return data.decode() or "The file is empty."
        except UnicodeDecodeError:
            raise ToolError("It is not UTF-8 text. Inspect or convert it with run_command.") from None


async def _in_thread(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Return the result of a blocking call to the API. Its errors become ones that the model is shown."""
    try:
        call = partial(function, *arguments, **keywords)
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
    except CliError as error:
        raise ToolError(error.message) from None


def _quote_path(path: str) -> str:
    """Return the path from the workspace, encoded for a URL. Raises ToolError if it is elsewhere."""
    normal = posixpath.normpath(path) + "/"
    prefix = next((f"{each}/" for each in (*WORKSPACE_PATHS, ".") if normal.startswith(f"{each}/")), "")
    relative = normal.removeprefix(prefix).removesuffix("/")
    if (normal.startswith("/") and not prefix) or relative.split("/")[0] == "..":
        raise ToolError("The path is outside the workspace. Use run_command for such files.")
    return quote(relative, errors="replace")


def _render_listing(page: Json) -> str:
    lines = [
        f"{each['name']}/" if each["type"] == "folder" else f"{each['name']} ({each['size']} bytes)"
        for each in page["results"]
    ]
    return "\n".join([*lines, "There are more."] if page["next"] else lines) or "The folder is empty."
