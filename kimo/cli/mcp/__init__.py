"""`kimo mcp`, which offers a named sandbox to an MCP client."""

import click

from kimo.cli.client import Api
from kimo.cli.mcp.sandbox import NamedSandbox
from kimo.cli.parsing import project_option


@click.command("mcp")
@click.option("--sandbox", "-s", default="mcp", metavar="NAME", help="The sandbox's name. `mcp` by default.")
@click.option(
    "--template",
    "-t",
    default="code-interpreter-v1",
    metavar="NAME",
    help="What a new sandbox runs. The code interpreter by default.",
)
@project_option
def mcp_command(sandbox: str, template: str, project: str | None) -> None:
    """Serve MCP on standard input and output, with tools that work in one sandbox.

    The sandbox starts at the first call and sleeps when idle. Its files are there in the next conversation.
    """
    from kimo.cli.mcp.tools import build_server  # The MCP SDK takes a second to import.

    build_server(NamedSandbox(Api(), sandbox, template, project)).run("stdio")
