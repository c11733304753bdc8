"""`kimo doctor`."""

import os
from collections.abc import Iterator

import click

from kimo.cli import output, text
from kimo.cli.client import Api
from kimo.cli.errors import Failure, Refusal
from kimo.cli.parsing import json_option, wants_json
from kimo.cli.progress import Progress
from kimo.core.observability.checks import Check, failed, passed, skipped
from kimo.stack.home import default_home

ANSWER_S = 25
# Whoever sets one of these means the servers that it names.
SERVER_SETTINGS = ("KIMO_DATABASE_URL", "KIMO_REDIS_URL", "KIMO_RUNTIME")
COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
START_IT = "Start Kimo with `kimo up`, or its `gateway` and `web` with `kimo serve`. Or set KIMO_URL."


@click.command()
@json_option
def doctor() -> None:
    """Check each part of Kimo, and say how to mend it. Exits with 1 if one has failed.

    With Kimo's own settings it looks from here, and works while Kimo is down. With only KIMO_URL it asks
    Kimo, which tells a staff key everything.
    """
    with Progress("Checking"):
        own, told, is_all = _ask_kimo()
        is_here = any(map(os.environ.get, SERVER_SETTINGS)) or (not is_all and _has_its_home())
        checks = [*own, *(_look_from_here() if is_here else told)]
    is_well = all(check.status != "failed" for check in checks)
    if wants_json():
        seen_by = "this machine" if is_here else "kimo"
        output.as_json({"ok": is_well, "seen_by": seen_by, "checks": [check._asdict() for check in checks]})
    else:
        _show(checks)
    raise SystemExit(0 if is_well else 1)


def _ask_kimo() -> tuple[list[Check], list[Check], bool]:
    """The checks of the way there; those that Kimo has made; and whether it has made them all."""
    try:
        api = Api(needs_key=False, rate_patience_s=0)
    except Failure as failure:
        return [failed("api", failure.message, "Correct that variable.")], [], False
    try:
        with api.send("GET", "readyz", {"verbose": True}, timeout_s=ANSWER_S) as answer:
            report = api.decode(answer)
        told = [Check(*(str(check[field]) for field in Check._fields)) for check in report["checks"]]
    except Failure as failure:
        return (
            [failed("api", failure.message.removesuffix(" Start it, or set KIMO_URL."), START_IT)],
            [],
            False,
        )
    except (KeyError, TypeError):
        return [failed("api", f"{api.origin} answers, but Kimo's web process does not.", START_IT)], [], False
    return [passed("api", f"It answers at {api.origin}."), _key(api)], told, report.get("complete") is True


def _key(api: Api) -> Check:
    if not api.key:
        return skipped("key", "KIMO_API_KEY is not set.")
    try:
        me = api.get("me")
    except Failure as failure:
        if isinstance(failure, Refusal) and failure.status == 401:
            return failed("key", failure.message, "`kimo manage createkey` makes a new one.")
        return skipped("key", failure.message)
    return passed("key", f"{me['key']}, {'staff' if me['staff'] else 'not staff'}, of {me['organization']}.")


def _has_its_home() -> bool:
    """Loading the settings would make a home that is not there."""
    if home := os.environ.get("KIMO_HOME"):
        return os.path.exists(os.path.expanduser(home))  # noqa: PTH110, PTH111
    return not os.environ.get("KIMO_URL") and (default_home() / "format").exists()


def _look_from_here() -> Iterator[Check]:
    import django

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
    try:
        django.setup()
    except SystemExit as bad_setting:
        yield failed("settings", str(bad_setting), "Give the doctor the same user and variables as Kimo.")
        return
    from django.conf import settings

    from kimo.ops.diagnostics import run_checks

    yield passed(
        "settings", f"Those of this shell: the {settings.RUNTIME} runtime, and {settings.HOME.path}."
    )
    yield from run_checks()


def _show(checks: list[Check]) -> None:
    width = max(len(check.name) for check in checks)
    for name, status, detail, mend in (map(text.printable, check) for check in checks):
        click.echo(f"{click.style(f'{status:8}', fg=COLOURS.get(status))} {name:{width}}  {detail}")
        if mend:
            click.echo(f"{'':8} {'':{width}}  {click.style('To mend it:', bold=True)} {mend}")
