"""`kimo run` and `kimo exec`."""

import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from kimo.cli import fields, output, targets, waiting
from kimo.cli.cleanup import temporary_object
from kimo.cli.client import Api, Json
from kimo.cli.errors import CliError, to_cli_error
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.progress import ProgressBar
from kimo.cli.relay import relay_output, send_stdin, start_thread
from kimo.cli.resources import prepare_session_body
from kimo.cli.transfer import RemotePath, Transfer, get_copy_name

# The exit codes that `timeout`, `docker run` and shells use.
TIMED_OUT, KIMO_FAILED, NOT_STARTED = 124, 125, 127
SANDBOX_FIELDS = ("template", "snapshot_id", "project", "tier", "volume_id", "secret_env")
# If this process is killed outright, its sandbox ends by itself this long after the run.
SANDBOX_IDLE_TIMEOUT_S = 60
QUEUED_NOTICE_DELAY_S = 3

command_argument = click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
cwd_option = click.option("--cwd", "-w", metavar="FOLDER", help="Where it starts, from the workspace.")
timeout_option = click.option("--timeout", metavar="DURATION", help="When it is killed. An hour by default.")
COPY_HELP = "A file or a folder to put in the workspace first. Repeat it for more."
copy_option = click.option("--copy", "-c", multiple=True, type=click.Path(exists=True), help=COPY_HELP)


class RemoteExecCommand(click.Command):
    """A command whose options end where the remote command begins, so that `--` is rarely needed."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, after moving TARGET behind any options that follow it."""
        has_target = any(param.name == "target" for param in self.params)
        if has_target and (index := self._count_option_words(ctx, args)) < len(args):
            args = [*args]
            target = args.pop(index)
            args.insert(self._count_option_words(ctx, args), target)
        return super().parse_args(ctx, args)

    def _count_option_words(self, ctx: click.Context, args: list[str]) -> int:
        """Return how many of `args` come before the first positional argument."""
        # click's parser class is private, but nothing public parses without validating and calling back.
        values = self.make_parser(ctx).parse_args([*args])[0]
        command = values["command"] if isinstance(values.get("command"), tuple) else ()
        return len(args) - len(command) - isinstance(values.get("target"), str)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. Exit with 125 on an error and 141 on a closed pipe, since 1 may be the run's."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise SystemExit(128 + signal.SIGPIPE) from None
        except (CliError, OSError) as error:
            to_cli_error(error).show()
            raise SystemExit(KIMO_FAILED) from None


@click.command("run", cls=RemoteExecCommand, params=fields.build_options(*SANDBOX_FIELDS, "env"))
@copy_option
@cwd_option
@timeout_option
@json_option
@command_argument
def run_command(
    command: tuple[str, ...], copy: tuple[str, ...], env: Json, cwd: str, timeout: str, **sandbox: Any
) -> None:
    """Run COMMAND in a fresh sandbox, and exit with its code. The sandbox is always removed.

    One word is run by a shell, and several as they are.

    \b
      kimo run -- uname -a
      kimo run --copy test.py -- python3 test.py
      kimo run 'sort | uniq -c' < words.txt
    """
    api = Api()
    with temporary_sandbox(api, {"idle_timeout_s": SANDBOX_IDLE_TIMEOUT_S, **sandbox}, copy) as exec_target:
        code = run_remotely(api, exec_target, command, env=env, cwd=cwd, timeout=timeout)
    raise SystemExit(code)


@click.command("exec", cls=RemoteExecCommand, params=fields.build_options("env"))
@cwd_option
@timeout_option
@project_option
@json_option
@click.argument("target")
@command_argument
def exec_command(target: str, command: tuple[str, ...], project: str | None, **options: Any) -> None:
    """Run COMMAND in a session, an environment or an instance, and exit with its code. Ctrl-C cancels it.

    One word is run by a shell, and several as they are.
    """
    api = Api()
    raise SystemExit(run_remotely(api, targets.resolve_exec_target(api, target, project), command, **options))


@contextmanager
def temporary_sandbox(api: Api, options: Json, copies: tuple[str, ...]) -> Iterator[str]:
    """Start a session, upload the local paths in `copies`, yield its API path, and then delete it."""
    with temporary_object(api, "sessions", prepare_session_body(api, fields.to_body(options))) as session:
        with ProgressBar("Starting a sandbox") as progress:
            session = waiting.wait_until_settled(api, session, progress)
        if session["state"] != "running":
            raise waiting.state_error(session)
        workspace = RemotePath(f"sessions/{session['id']}")
        with Transfer(api) as transfer:
            for source in copies:
                transfer.upload(Path(source), workspace.join(get_copy_name(source)))
        yield workspace.exec_target


def run_remotely(
    api: Api, exec_target: str, command: tuple[str, ...], *, env: Json, cwd: str, timeout: str = ""
) -> int:
    """Run a command in the workload at the API path `exec_target`, and return its exit code.

    The run's streams are connected to this process's. With --json, the ended run is printed instead of its
    output. A signal cancels the run.
    """
    if timeout and re.fullmatch(r"[\d.]+", timeout):
        timeout += "s"  # The API would take a bare number for milliseconds.
    words = ["sh", "-c", *command] if len(command) == 1 else list(command)
    body: Json = {"command": words, "env": env, "cwd": cwd, "timeout_ms": timeout or None}
    body["keep_stdin_open"] = not sys.stdin.isatty()
    stdin_errors: list[CliError] = []
    with temporary_object(api, f"{exec_target}/runs", body, delete_from="runs") as run:
        path = f"runs/{run['id']}"
        if body["keep_stdin_open"]:
            start_thread(send_stdin, api, path, stdin_errors)
        start_thread(_warn_if_queued, api, path)
        if not wants_json():
            relay_output(api, path)
        run = waiting.wait_for_run(api, path)
    if wants_json():
        output.print_json(run)
    if stdin_errors and run["reason"] == "client_delete":
        raise CliError(f"The command's input could not be sent. {stdin_errors[0].message}")
    return _report_exit(run)


def _warn_if_queued(api: Api, run_path: str) -> None:
    """Sleep for a few seconds, and then tell the user if the run has not started."""
    time.sleep(QUEUED_NOTICE_DELAY_S)
    with suppress(CliError, OSError):
        if api.get(run_path)["state"] == "queued":
            output.note("The run is queued. Its workload is paused, starting, or busy with other runs.")


def _report_exit(run: Json) -> int:
    """Return the exit code for an ended run, and warn if it lost output or did not exit by itself."""
    if run["output_capped"]:
        output.note("Kimo keeps 16 MiB of a stream, and the rest was lost. Write a file, and `kimo cp` it.")
    if run["reason"] == "exited":
        return run["exit_code"] or (KIMO_FAILED if run["output_capped"] else 0)
    output.note(f"The run has ended with {run['reason']}. {run['detail'] or ''}".strip())
    codes = {"timeout": TIMED_OUT, "start_error": NOT_STARTED}
    return codes.get(run["reason"], run["exit_code"] or KIMO_FAILED)
