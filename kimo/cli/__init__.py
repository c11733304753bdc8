"""The `kimo` command. A subcommand is imported once it is called, so that none carries another's weight."""

import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from kimo.cli.errors import of_os
from kimo.cli.parsing import Group, json_option

WORK = {
    "deploy": "Run a folder or a git repository as an environment.",
    "rollback": "Give an environment its last good version.",
    "run": "Run a command in a fresh sandbox.",
    "exec": "Run a command in a session or an environment.",
    "shell": "Open a terminal in one, or in a fresh sandbox.",
    "cp": "Copy files and folders to or from one.",
    "logs": "Show or follow the output of a workload, a run or a build.",
    "open": "Open a workload, or the console, in a browser.",
    "trace": "Show every change of an object's state.",
}
OPERATION = {
    "up": "Run all of Kimo in the foreground.",
    "serve": "Run one of its processes.",
    "manage": "Run a Django command.",
    "doctor": "Check each part of Kimo, and say how to mend it.",
}
PLACES = {
    "deploy": "deploys:deploy",
    "rollback": "deploys:rollback",
    "run": "runs:run",
    "exec": "runs:execute",
    "shell": "shell:shell",
    "cp": "copying:cp",
    "logs": "logs:logs",
    "open": "looking:browse",
    "trace": "looking:trace",
    "up": "server:up",
    "serve": "server:serve",
    "manage": "server:manage",
    "doctor": "doctor:doctor",
}


class Kimo(Group):
    def invoke(self, ctx: click.Context) -> Any:
        for name in ("stdin", "stdout", "stderr"):
            if getattr(sys, name) is None:  # It was closed.
                setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None
        except OSError as error:
            if isinstance(error, BrokenPipeError) or ctx.invoked_subcommand in ("up", "serve", "manage"):
                raise
            raise of_os(error) from None

    def hint(self, ctx: click.Context, name: str) -> str:
        from kimo.cli.kinds import KINDS

        if name in ("help", "version"):
            return f"--{name}"
        if name == "apply":
            return "`kimo templates apply`"
        if name in ("list", "show") or any(name in kind.verbs for kind in KINDS.values()):
            return f"`kimo KIND {name}`"
        return super().hint(ctx, name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        from kimo.cli.kinds import KINDS

        return [*PLACES, *KINDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in PLACES:
            module, name = PLACES[cmd_name].split(":")
            return getattr(import_module(f"kimo.cli.{module}"), name)
        from kimo.cli import kinds, resources

        return resources.group(kind) if (kind := kinds.named(cmd_name)) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from kimo.cli.kinds import KINDS

        objects = {name: kind.help for name, kind in KINDS.items()}
        for title, summaries in {"Work": WORK, "Objects": objects, "Operation": OPERATION}.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(13), summary) for name, summary in summaries.items()])


@click.group(cls=Kimo, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="kimo")
@json_option
def main() -> None:
    """On-demand compute on Kubernetes.

    As a client, it finds Kimo at KIMO_URL, and sends the key in KIMO_API_KEY.
    """
