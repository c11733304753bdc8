"""The `kimo` command. Each subcommand is imported only when it is called, so that all start quickly."""

import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from kimo.cli.errors import CliError, to_cli_error
from kimo.cli.parsing import AliasedGroup, json_option
from kimo.core.app_files.errors import InvalidFile

# For each command: the module in this package that defines it as `<name>_command`, and its summary.
WORK_COMMANDS = {
    "login": ("logins", "Get a key of your own through the browser."),
    "logout": ("logins", "Revoke and forget that key."),
    "deploy": ("deploys", "Run a folder or a git repository as an environment."),
    "rollback": ("deploys", "Return an environment to its last good version."),
    "run": ("runs", "Run a command in a fresh sandbox."),
    "exec": ("runs", "Run a command in a session, an environment or an instance."),
    "shell": ("shell", "Open a terminal in a workload, or in a fresh sandbox."),
    "cp": ("copying", "Copy files and folders to or from a workload."),
    "logs": ("inspection", "Show or follow the output of a workload, a run or a build."),
    "top": ("top", "Show the CPU, memory and disk that workloads use."),
    "open": ("inspection", "Open a workload, or the console, in a browser."),
    "mcp": ("mcp", "Offer a sandbox to an AI agent, as an MCP server."),
    "trace": ("inspection", "Show every change of an object's state."),
}
OPERATION_COMMANDS = {
    "up": ("server", "Run all of Kimo in the foreground."),
    "serve": ("server", "Run one of Kimo's processes."),
    "manage": ("server", "Run a Django command."),
    "doctor": ("doctor", "Check each part of Kimo, and say how to fix it."),
}
COMMANDS = WORK_COMMANDS | OPERATION_COMMANDS
HELP_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class KimoGroup(AliasedGroup):
    """The top-level group: the commands in COMMANDS, and a subgroup for each kind of object."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand. Ctrl-C exits with 130, and an error about a file becomes a message."""
        for name in ("stdin", "stdout", "stderr"):
            if getattr(sys, name) is None:  # The caller has closed this stream.
                setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None
        except InvalidFile as error:
            raise CliError(error.message) from None
        except OSError as error:
            if isinstance(error, BrokenPipeError) or ctx.invoked_subcommand in ("up", "serve", "manage"):
                raise
            raise to_cli_error(error) from None

    def suggest(self, ctx: click.Context, name: str) -> str:
        """Return what an unknown command probably meant: an option, a subgroup's verb, or a similar name."""
        from kimo.cli.kinds import KINDS

        if name in ("help", "version"):
            return f"--{name}"
        if name == "apply":
            return "`kimo templates apply`"
        if name in ("list", "show") or any(name in kind.verbs for kind in KINDS.values()):
            return f"`kimo KIND {name}`"
        return super().suggest(ctx, name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        from kimo.cli.kinds import KINDS

        return [*COMMANDS, *KINDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return the command, or build the subgroup for a kind. Return None if it is neither."""
        if cmd_name in COMMANDS:
            module, _ = COMMANDS[cmd_name]
            return getattr(import_module(f"kimo.cli.{module}"), f"{cmd_name}_command")
        from kimo.cli import kinds, resources

        return resources.build_group(kind) if (kind := kinds.find_by_name(cmd_name)) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands in three sections of the help, without importing them."""
        from kimo.cli.kinds import KINDS

        objects = {name: ("resources", kind.__doc__ or "") for name, kind in KINDS.items()}
        sections = {"Work": WORK_COMMANDS, "Objects": objects, "Operation": OPERATION_COMMANDS}
        for title, commands in sections.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(13), summary) for name, (_, summary) in commands.items()])


@click.group(cls=KimoGroup, context_settings=HELP_SETTINGS)
@click.version_option(package_name="kimo")
@json_option
def main() -> None:
    """On-demand compute on Kubernetes.

    As a client, it finds Kimo at KIMO_URL, and sends the key in KIMO_API_KEY or the one from `kimo login`.
    """
