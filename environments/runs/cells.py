"""What a run of code has that a run of a command has not: its process, its results and its exception.

Its process is the interpreter's client, whose standard output is frames that carry both stdout and results.
"""

from environments.guest.channel import sanitize
from environments.guest.client import Command
from environments.guest.replies import Ending
from environments.interpreter import calls, decoding
from environments.interpreter.decoding import CellResult, ResultReader
from environments.interpreter.program import frames
from environments.runs import output
from environments.runs.models import ExecTarget, Run
from environments.runs.output import Stream
from kimo.core.db.state_machine import Columns

MAX_CODE_BYTES = 2**20


def build_command(
    run: Run, target: ExecTarget, env: dict[str, str], packages: list[str]
) -> tuple[Command, bytes]:
    """Return the command that runs the code, and its stdin.

    A new kernel inherits the command's variables, so the run's own, in `env`, go with the code instead.
    """
    request = {"context": run.context, "language": run.language, "cwd": run.cwd, "env": env}
    stdin = calls.encode("run", run.code, **request, packages=packages)
    timeout_s = run.timeout_ms / 1000
    return Command(run.pk, calls.ARGV, target.run_variables, "", output.MAX_STREAM_BYTES, timeout_s), stdin


def plan_append(run: Run, data: bytes) -> tuple[Columns, output.Blocks]:
    """Return the columns to update and the blocks to store, for the whole frames at the start of the data."""
    found = decoding.read_frames(data[: output.MAX_STREAM_BYTES - run.frames_bytes])
    if not found.size:
        return {}, {}
    columns, blocks = Stream(run, "stdout").plan_append(bytes(found.stdout))
    room = frames.MAX_RESULTS_BYTES - run.results_bytes
    more_columns, more_blocks = Stream(run, "results").plan_append(bytes(found.results[:room]))
    facts = {
        "frames_bytes": run.frames_bytes + found.size,
        "execution_count": found.execution_count,
        "exception": found.exception,
        "output_capped": found.is_capped,
    }
    return columns | more_columns | {name: fact for name, fact in facts.items() if fact}, blocks | more_blocks


def explain(ending: Ending, exception: dict[str, str] | None) -> dict[str, str]:
    """Return the reason and the detail of a run of code, where they differ from those of a command.

    An exception's value is left out, since it may hold a secret and the detail goes into events.
    """
    if ending.cause == "timeout":
        return {"detail": "It was interrupted at its timeout"}
    if ending.cause == "start_error":
        return (
            {"detail": calls.NEEDS_PYTHON} if ending.message.startswith(f"{calls.ARGV[0]}: No such") else {}
        )
    if ending.cause:
        return {}
    if not (exception and ending.exit_code):
        return {} if ending.exit_code else {"detail": "It ran to its end"}
    reason = {frames.UNAVAILABLE: "start_error", frames.DIED: "kernel_died"}.get(exception["name"])
    detail = exception["value"].rstrip(".") if reason else f"It raised {exception['name']}"
    return {"reason": reason or "exception", "detail": sanitize(detail)}


def read_results(run: Run) -> list[CellResult]:
    """Return the results that have been stored so far."""
    return list(ResultReader().feed(b"".join(Stream(run, "results").read_from(0))))
