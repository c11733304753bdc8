"""What the command lines of all subcommands share."""

import os
from typing import Any

import click

ALIASES = {"ls": "list", "get": "show", "describe": "show", "rm": "delete", "remove": "delete"}


class Group(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name = ALIASES.get(typed := args[0].lower(), typed)
        if command := self.get_command(ctx, name):
            return command.name, command, args[1:]
        if ctx.resilient_parsing:
            return None, None, args[1:]
        question = f" Did you mean {hint}?" if (hint := self.hint(ctx, name)) else ""
        raise click.UsageError(f"No such command {args[0]!r}.{question}", ctx)

    def hint(self, ctx: click.Context, name: str) -> str:
        from difflib import get_close_matches

        return "".join(get_close_matches(name, self.list_commands(ctx), n=1))


def _note_json(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    if is_given:
        ctx.meta["json"] = True  # Which every context shares, so it may come before or after a subcommand.


def wants_json() -> bool:
    return "json" in click.get_current_context().meta


def pairs(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    """From NAME=VALUE. A bare name takes its value from the environment, and so keeps it out of `ps`."""
    values = {}
    for name, has_value, value in (pair.partition("=") for pair in given):
        if not has_value and name not in os.environ:
            raise click.BadParameter("Write NAME=VALUE, or the name of a variable that is set.")
        values[name] = value if has_value else os.environ[name]
    return values


json_option = click.option(
    "--json", is_flag=True, expose_value=False, callback=_note_json, help="Print JSON, and nothing else."
)
project_option = click.option("--project", "-p", metavar="NAME", help="The project that it is in.")
