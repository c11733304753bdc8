"""`kimo doctor`."""

import os
from collections.abc import Iterator

import click

from kimo.cli import output, text
from kimo.cli.client import Api
from kimo.cli.errors import ApiResponseError, CliError
from kimo.cli.parsing import json_option, wants_json
from kimo.cli.progress import ProgressBar
from kimo.core.observability.checks import Check, failed, passed, skipped
from kimo.stack.home import default_home

READYZ_TIMEOUT_S = 55
# If one of these variables is set, the user wants the servers that they name checked from this machine.
SERVER_SETTINGS = ("KIMO_DATABASE_URL", "KIMO_REDIS_URL", "KIMO_RUNTIME")
COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
START_FIX = "Start Kimo with `kimo up`, or its `gateway` and `web` with `kimo serve`. Or set KIMO_URL."


@click.command("doctor")
@json_option
def doctor_command() -> None:
    """Check each part of Kimo, and say how to fix it. Exit with 1 if a check has failed.

    With Kimo's own settings, it checks from this machine, and works while Kimo is down. With only KIMO_URL,
    it asks Kimo, which gives the full report to a staff key.
    """
    with ProgressBar("Checking"):
        client_checks, server_checks, is_complete = _check_through_api()
        is_local = any(map(os.environ.get, SERVER_SETTINGS)) or (not is_complete and _has_local_home())
        checks = [*client_checks, *(_check_locally() if is_local else server_checks)]
    is_ok = all(check.status != "failed" for check in checks)
    if wants_json():
        seen_by = "this machine" if is_local else "kimo"
        output.print_json({"ok": is_ok, "seen_by": seen_by, "checks": [check._asdict() for check in checks]})
    else:
        _print_checks(checks)
    raise SystemExit(0 if is_ok else 1)


def _check_through_api() -> tuple[list[Check], list[Check], bool]:
    """Return the checks of the connection and the key, the checks from /readyz, and whether those are all."""
    try:
        api = Api(needs_key=False, rate_limit_timeout_s=0)
    except CliError as error:
        return [failed("api", error.message, "Correct that variable.")], [], False
    try:
        with api.send("GET", "readyz", {"verbose": True}, timeout_s=READYZ_TIMEOUT_S) as response:
            report = api.decode(response)
        server_checks = [Check(*(str(check[field]) for field in Check._fields)) for check in report["checks"]]
    except CliError as error:
        problem = error.message.removesuffix(" Start it, or set KIMO_URL.")
        return [failed("api", problem, START_FIX)], [], False
    except (KeyError, TypeError):
        return [failed("api", f"{api.origin} answers, but Kimo's `web` does not.", START_FIX)], [], False
    client_checks = [passed("api", f"It answers at {api.origin}."), _check_key(api)]
    return client_checks, server_checks, report.get("complete") is True


def _check_key(api: Api) -> Check:
    """Return a check of KIMO_API_KEY. It fails on a 401, and is skipped with no key or on another error."""
    if not api.key:
        return skipped("key", "KIMO_API_KEY is not set.")
    try:
        me = api.get("me")
    except CliError as error:
        if isinstance(error, ApiResponseError) and error.status == 401:
            return failed("key", error.message, "`kimo manage createkey` makes a new one.")
        return skipped("key", error.message)
    return passed("key", f"{me['key']}, {'staff' if me['staff'] else 'not staff'}, of {me['organization']}.")


def _has_local_home() -> bool:
    """Return whether Kimo's data folder exists here, without loading the settings, which would create it."""
    if home := os.environ.get("KIMO_HOME"):
        return os.path.exists(os.path.expanduser(home))  # noqa: PTH110, PTH111
    return not os.environ.get("KIMO_URL") and (default_home() / "format").exists()


def _check_locally() -> Iterator[Check]:
    """Load Django with this shell's settings, and yield the server's checks as run in this process."""
    import django

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
    try:
        django.setup()
    except SystemExit as error:
        yield failed("settings", str(error), "Give the doctor the same user and variables as Kimo.")
        return
    from django.conf import settings

    from kimo.ops.diagnostics import run_checks

    yield passed("settings", f"From this shell: the {settings.RUNTIME} runtime, and {settings.HOME.path}.")
    yield from run_checks()


def _print_checks(checks: list[Check]) -> None:
    """Print a line for each check, and below it the fix, if it has one."""
    width = max(len(check.name) for check in checks)
    for name, status, detail, fix in (map(text.escape_controls, check) for check in checks):
        click.echo(f"{click.style(f'{status:8}', fg=COLOURS.get(status))} {name:{width}}  {detail}")
        if fix:
            click.echo(f"{'':8} {'':{width}}  {click.style('To fix it:', bold=True)} {fix}")
