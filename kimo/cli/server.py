"""The commands that run Kimo itself."""

import os

import click

from kimo import processes


@click.command("up")
@click.option("--restored", is_flag=True, help="For the first start on data from a backup.")
@click.option("--last-invoice", default=0, help="With --restored: the highest number that was issued.")
def up_command(restored: bool, last_invoice: int) -> None:
    """Run all of Kimo in the foreground, with its own PostgreSQL and Redis.

    Settings come from KIMO_ variables.
    """
    from kimo.stack.up import up

    if last_invoice and not restored:
        raise click.UsageError("--last-invoice goes with --restored.")
    up(restored=restored, last_invoice=last_invoice)


@click.command("serve")
@click.argument("process", type=click.Choice(list(processes.PROCESSES), case_sensitive=False))
def serve_command(process: str) -> None:
    """Run one of Kimo's processes."""
    processes.run(process)


@click.command("manage", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def manage_command(arguments: tuple[str, ...]) -> None:
    """Run a Django command, such as setup, createkey or changepassword."""
    from django.core.management import execute_from_command_line
    from django.db import OperationalError

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
    try:
        execute_from_command_line(["kimo manage", *arguments])
    except OperationalError as error:
        raise SystemExit(f"PostgreSQL failed ({error}). Is Kimo running, with these settings?") from None
