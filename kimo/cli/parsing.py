"""The group class and the options that subcommands share."""

from typing import Any

import click

ALIASES = {"ls": "list", "get": "show", "describe": "show", "rm": "delete", "remove": "delete"}
JSON_HELP = "Print JSON, and nothing else."


class AliasedGroup(click.Group):
    """A group that accepts its commands in any letter case, and by their ALIASES."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Return the name, command and remaining arguments, or raise UsageError with a suggestion."""
        name = ALIASES.get(args[0].lower(), args[0].lower())
        if command := self.get_command(ctx, name):
            return command.name, command, args[1:]
        if ctx.resilient_parsing:
            return None, None, args[1:]
        question = f" Did you mean {suggestion}?" if (suggestion := self.suggest(ctx, name)) else ""
        raise click.UsageError(f"No such command {args[0]!r}.{question}", ctx)

    def suggest(self, ctx: click.Context, name: str) -> str:
        """Return the command that is spelled most like `name`, or "" if none is close."""
        from difflib import get_close_matches

        return "".join(get_close_matches(name, self.list_commands(ctx), n=1))


def _store_json(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    """Record --json in `ctx.meta`, which all contexts share, so it works before or after a subcommand."""
    if is_given:
        ctx.meta["json"] = True


def wants_json() -> bool:
    """Return whether --json was given anywhere on the command line."""
    return "json" in click.get_current_context().meta


json_option = click.option("--json", is_flag=True, expose_value=False, callback=_store_json, help=JSON_HELP)
project_option = click.option("--project", "-p", metavar="NAME", help="The project that it is in.")
