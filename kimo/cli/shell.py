"""`kimo shell`."""

import base64
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from kimo.cli import fields, runs, targets
from kimo.cli.cleanup import temporary_object
from kimo.cli.client import Api, Json
from kimo.cli.errors import CliError
from kimo.cli.relay import start_thread, write_unbuffered

READ_BYTES = 2**14
MAX_ROWS_OR_COLUMNS = 1000


@click.command("shell", cls=runs.RemoteExecCommand, params=fields.build_options(*runs.SANDBOX_FIELDS, "env"))
@runs.copy_option
@runs.cwd_option
@click.argument("target", required=False)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def shell_command(
    target: str | None, command: tuple[str, ...], copy: tuple[str, ...], env: Json, cwd: str, **sandbox: Any
) -> None:
    """Open a terminal in a session, an environment or an instance, or with no TARGET, in a fresh sandbox.

    It runs COMMAND, or else bash or sh. A script that is piped in runs with no terminal.
    """
    api = Api()
    if target and (copy or fields.to_body(sandbox).keys() - {"project"}):
        raise click.UsageError("Those options are for a fresh sandbox. Leave them out, or the target.")
    with ExitStack() as stack:
        if target:
            exec_target = targets.resolve_exec_target(api, target, sandbox["project"])
        else:
            exec_target = stack.enter_context(runs.temporary_sandbox(api, sandbox, copy))
        if sys.stdin.isatty():
            words = command[0] if len(command) == 1 else command
            code = _attach_terminal(api, exec_target, {"command": words, "env": env, "cwd": cwd})
        else:
            code = runs.run_remotely(api, exec_target, command or ("sh", "-s"), env=env, cwd=cwd)
    raise SystemExit(code)


def _attach_terminal(api: Api, exec_target: str, body: Json) -> int:
    """Create a remote terminal, connect the user's to it until its command ends, and return the exit code."""
    with temporary_object(api, f"{exec_target}/terminals", body | _get_window_size()) as terminal:
        path = f"{exec_target}/terminals/{terminal['id']}"
        with _raw_mode(), _watch_resizes() as resize_fd:
            start_thread(_forward_input, api, path, resize_fd)
            write_unbuffered(api.follow_output(f"{path}/output"), sys.stdout)
        code = api.get(path)["exit_code"]
    return runs.KIMO_FAILED if code is None else code


def _forward_input(api: Api, terminal_path: str, resize_fd: int) -> None:
    """Send keystrokes and changes of the window's size to the remote terminal, until standard input ends."""
    with suppress(OSError):  # The window has been closed.
        while True:
            ready, _, _ = select.select([sys.stdin, resize_fd], [], [])
            with suppress(CliError):  # If the remote terminal is gone, its output ends, and so the command.
                if resize_fd in ready:
                    os.read(resize_fd, READ_BYTES)
                    api.call("POST", f"{terminal_path}:resize", _get_window_size())
                elif keys := os.read(sys.stdin.fileno(), READ_BYTES):
                    api.call("POST", f"{terminal_path}:write", {"base64": base64.b64encode(keys).decode()})
                else:
                    return


def _get_window_size() -> Json:
    """Return the size of the user's terminal as the API's `cols` and `rows`, within the API's limit."""
    columns, rows = os.get_terminal_size(sys.stdin.fileno())
    return {"cols": min(columns or 80, MAX_ROWS_OR_COLUMNS), "rows": min(rows or 24, MAX_ROWS_OR_COLUMNS)}


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Put the user's terminal in raw mode for the block, and keep what was typed ahead."""
    previous_mode = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, previous_mode)


@contextmanager
def _watch_resizes() -> Iterator[int]:
    """Yield a descriptor that is readable after each SIGWINCH, since a handler must make no request."""
    read_fd, write_fd = os.pipe()
    previous_handler = signal.signal(signal.SIGWINCH, lambda *_: os.write(write_fd, b"."))
    try:
        yield read_fd
    finally:
        signal.signal(signal.SIGWINCH, previous_handler)
