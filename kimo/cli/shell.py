"""`kimo shell`."""

import base64
import os
import select
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from kimo.cli import fields, runs, targets
from kimo.cli.cleanup import temporary
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure
from kimo.cli.relay import pour

KEYS_BYTES = 2**14
LARGEST = 1000


@click.command(cls=runs.CommandLast, params=[*map(fields.option, (*runs.SANDBOX, "env"))])
@runs.copy_option
@runs.cwd_option
@click.argument("target", required=False)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def shell(
    target: str | None, command: tuple[str, ...], copy: tuple[str, ...], env: Json, cwd: str, **sandbox: Any
) -> None:
    """Open a terminal in a session or an environment, or with no TARGET, in a fresh sandbox.

    It runs COMMAND, or else bash or sh. A script that is piped in runs with no terminal.
    """
    api = Api()
    if target and (copy or fields.given(sandbox).keys() - {"project"}):
        raise click.UsageError("Those options are for a fresh sandbox. Leave them out, or the target.")
    with ExitStack() as made:
        if target:
            workplace = targets.enter(api, target, sandbox["project"]).path
        else:
            workplace = made.enter_context(runs.fresh_sandbox(api, sandbox, copy))
        if sys.stdin.isatty():
            words = command[0] if len(command) == 1 else command
            code = _attach(api, workplace, {"command": words, "env": env, "cwd": cwd})
        else:
            code = runs.carry_out(api, workplace, command or ("sh", "-s"), env=env, cwd=cwd)
    raise SystemExit(code)


def _attach(api: Api, workplace: str, options: Json) -> int:
    with temporary(api, f"{workplace}/terminals", options | _size()) as terminal:
        path = f"{workplace}/terminals/{terminal['id']}"
        with _raw_mode(), _resizes() as resized:
            threading.Thread(target=_type, args=[api, path, resized], daemon=True).start()
            pour(api.follow(f"{path}/output"), sys.stdout)
        code = api.get(path)["exit_code"]
    return runs.KIMO_FAILED if code is None else code


def _type(api: Api, terminal: str, resized: int) -> None:
    keyboard = sys.stdin.fileno()
    with suppress(OSError):  # The window has been closed.
        while True:
            ready, _, _ = select.select([keyboard, resized], [], [])
            with suppress(Failure):  # If the terminal is gone, its output ends too.
                if resized in ready:
                    os.read(resized, KEYS_BYTES)
                    api.call("POST", f"{terminal}:resize", _size())
                elif keys := os.read(keyboard, KEYS_BYTES):
                    api.call("POST", f"{terminal}:write", {"base64": base64.b64encode(keys).decode()})
                else:
                    return


def _size() -> Json:
    try:
        size = os.get_terminal_size(sys.stdin.fileno())
    except OSError:
        size = shutil.get_terminal_size()
    return {"cols": min(size.columns or 80, LARGEST), "rows": min(size.lines or 24, LARGEST)}


@contextmanager
def _raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSANOW)  # What was typed ahead is kept.
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


@contextmanager
def _resizes() -> Iterator[int]:
    """A descriptor that is readable when the window has changed. A signal's handler must make no call."""
    resized, tell = os.pipe()
    before = signal.signal(signal.SIGWINCH, lambda *_: os.write(tell, b"."))
    try:
        yield resized
    finally:
        signal.signal(signal.SIGWINCH, before)
