"""`kimo run` and `kimo exec`."""

import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from kimo.cli import fields, output, targets, waiting
from kimo.cli.cleanup import temporary
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure, of_os
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.progress import Progress
from kimo.cli.relay import relay, send_stdin
from kimo.cli.resources import session_body
from kimo.cli.transfer import Place, Transfer, name_of

# As `timeout`, `docker run` and shells have them.
TIMED_OUT, KIMO_FAILED, NOT_STARTED = 124, 125, 127
SANDBOX = ("template", "snapshot_id", "project", "tier", "volume_id", "secret_env")
# A sandbox ends by itself this long after its run, should this process be killed outright.
ORPHAN_S = 60
QUEUED_S = 3

command_argument = click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
cwd_option = click.option("--cwd", "-w", metavar="FOLDER", help="Where it starts, from the workspace.")
timeout_option = click.option("--timeout", metavar="DURATION", help="When it is killed. An hour by default.")
copy_option = click.option(
    "--copy",
    "-c",
    multiple=True,
    type=click.Path(exists=True),
    help="A file or a folder to put in the workspace first. Repeat it for more.",
)


class CommandLast(click.Command):
    """Options end where the command begins, so `--` is needed only for a command that begins with a dash."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options may follow the target too, so that is moved behind them."""

        def target_in(words: list[str]) -> int:
            parsed = self.make_parser(ctx).parse_args([*words])[0]
            command = parsed["command"] if isinstance(parsed.get("command"), tuple) else ()
            return len(words) - len(command) - isinstance(parsed.get("target"), str)

        if any(each.name == "target" for each in self.params) and (at := target_in(args)) < len(args):
            args = [*args]
            target = args.pop(at)
            args.insert(target_in(args), target)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise SystemExit(128 + signal.SIGPIPE) from None
        except (Failure, OSError) as error:
            (of_os(error) if isinstance(error, OSError) else error).show()
            raise SystemExit(KIMO_FAILED) from None


@click.command(cls=CommandLast, params=[*map(fields.option, (*SANDBOX, "env"))])
@copy_option
@cwd_option
@timeout_option
@json_option
@command_argument
def run(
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
    with fresh_sandbox(api, {"idle_timeout_s": ORPHAN_S, **sandbox}, copy) as workplace:
        code = carry_out(api, workplace, command, env=env, cwd=cwd, timeout=timeout)
    raise SystemExit(code)


@click.command("exec", cls=CommandLast, params=[fields.option("env")])
@cwd_option
@timeout_option
@project_option
@json_option
@click.argument("target")
@command_argument
def execute(target: str, command: tuple[str, ...], project: str | None, **options: Any) -> None:
    """Run COMMAND in a session or an environment, and exit with its code. Ctrl-C cancels it.

    One word is run by a shell, and several as they are.
    """
    api = Api()
    workplace = targets.enter(api, target, project)
    raise SystemExit(carry_out(api, workplace.path, command, **options))


@contextmanager
def fresh_sandbox(api: Api, options: Json, copies: tuple[str, ...]) -> Iterator[str]:
    """Yields the path of a session that is running."""
    with temporary(api, "sessions", session_body(api, fields.given(options))) as session:
        with Progress("Starting a sandbox") as progress:
            session = waiting.settle(api, session, progress)
        if session["state"] != "running":
            raise waiting.failure(session)
        workspace = Place(f"sessions/{session['id']}")
        with Transfer(api) as transfer:
            for source in copies:
                transfer.send(Path(source), workspace.joined(name_of(source)))
        yield workspace.workplace


def carry_out(
    api: Api, workplace: str, command: tuple[str, ...], *, env: Json, cwd: str, timeout: str = ""
) -> int:
    words = ["sh", "-c", *command] if len(command) == 1 else list(command)
    is_bare = re.fullmatch(r"[\d.]+", timeout or "")  # The API would take it for milliseconds.
    options = {"cwd": cwd, "timeout_ms": f"{timeout}s" if is_bare else timeout or None}
    body = {"command": words, "env": env, "keep_stdin_open": not sys.stdin.isatty(), **options}
    stdin_failures: list[Failure] = []
    with temporary(api, f"{workplace}/runs", body, home="runs") as run:
        path = f"runs/{run['id']}"
        if body["keep_stdin_open"]:
            threading.Thread(target=send_stdin, args=[api, path, stdin_failures], daemon=True).start()
        threading.Thread(target=_tell_if_queued, args=[api, path], daemon=True).start()
        if not wants_json():
            relay(api, run["id"])
        while not (run := api.patiently(partial(api.get, path, wait=60)))["ended_at"]:
            pass
    if wants_json():
        output.as_json(run)
    if stdin_failures and run["reason"] == "client_delete":
        raise Failure(f"Its input could not be sent. {stdin_failures[0].message}")
    return _exit_code(run)


def _tell_if_queued(api: Api, path: str) -> None:
    time.sleep(QUEUED_S)
    with suppress(Failure, OSError):
        if api.get(path)["state"] == "queued":
            output.note("The run is queued. Its workload is paused, starting, or busy with other runs.")


def _exit_code(run: Json) -> int:
    if run["output_capped"]:
        output.note(
            "Kimo keeps 16 MiB of each stream, and the rest was lost. Write a file, and `kimo cp` it."
        )
    if run["reason"] == "exited":
        return run["exit_code"] or (KIMO_FAILED if run["output_capped"] else 0)
    output.note(f"The run has ended with {run['reason']}. {run['detail'] or ''}".strip())
    return {"timeout": TIMED_OUT, "start_error": NOT_STARTED}.get(
        run["reason"], run["exit_code"] or KIMO_FAILED
    )
