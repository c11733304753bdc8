"""The commands that run Kimo itself."""

import os

import click

from kimo import processes


@click.command()
def up() -> None:
    """Run all of Kimo in the foreground, with its own PostgreSQL and Redis.

    Settings come from KIMO_ variables.
    """
    from kimo.stack.up import up

    up()


@click.command()
@click.argument("process", type=click.Choice(list(processes.PROCESSES), case_sensitive=False))
def serve(process: str) -> None:
    """Run one process."""
    processes.run(process)


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def manage(arguments: tuple[str, ...]) -> None:
    """Run a Django command, such as setup, createkey or changepassword."""
    from django.core.management import execute_from_command_line
    from django.db import OperationalError

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
    try:
        execute_from_command_line(["kimo manage", *arguments])
    except OperationalError as error:
        raise SystemExit(f"PostgreSQL failed ({error}). Is Kimo running, with these settings?") from None
