"""Drives a started run to its end, one call to the guest at a time.

The guest owns the process and its output, so any number of drivers can work on one run, and any of them
can be killed. The web process drives a run for its first moments, and the watcher from then on.
"""

import asyncio
import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.guest.channel import UnknownProcess, Unreachable, sanitize
from environments.guest.client import Command
from environments.guest.replies import Ending, ProcessOutput
from environments.interpreter import packages
from environments.runs import cells, output, queue
from environments.runs.models import ExecTarget, Run
from environments.runtime import current
from kimo.core import crypto
from kimo.core.db.state_machine import Columns
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.storage.objects import StorageError

# The guest enforces a run's timeout. These two limits end the run if a workload has subverted its guest.
TIMEOUT_GRACE = timedelta(seconds=30)
MAX_SILENCE = timedelta(minutes=3)
MAX_BRIEF_CALLS = 3
State = Run.State

FAILURE_REASONS = {Unreachable: "guest_panic", UnknownProcess: "guest_panic", StorageError: "storage_error"}
# What programs write when a container has no second user to change to.
NEEDS_MORE_USERS = re.compile(rb"(?i)sudo: |chown|changing ownership|set(groups|(e|re|res)?[ug]id)")

PollResult = ProcessOutput | KimoError | None


class RunDriver:
    def __init__(self, run: Run, target: ExecTarget, actor: str, timeout_s: float = 5) -> None:
        self.run, self.target, self.actor = run, target, actor
        self.guest = target.guest and target.guest.with_timeout(timeout_s)
        self.needs_polling = bool(self.guest and run.boot)
        """False once the guest has discarded the process, or after an error."""
        # Looked up here, since `poll_guest` may make no query.
        self._packages = packages.wanted_by(target.definition) if run.context else []

    @classmethod
    def load(cls, run_id: str, actor: str) -> "RunDriver | None":
        """Return a driver for the run with that id, or None if there is no such run."""
        run = Run.objects.filter(pk=run_id).first()
        return cls(run, run.target_queryset().get(), actor) if run else None

    def drive_briefly(self, linger_s: float = 0) -> None:
        """Poll the guest and record its replies a few times, stopping once it has nothing new."""
        with asyncio.Runner() as runner:
            for _ in range(MAX_BRIEF_CALLS):
                if not self.needs_polling or not self.record_result(runner.run(self.poll_guest(0, linger_s))):
                    return

    async def poll_guest(self, wait_s: float, linger_s: float) -> PollResult:
        """Have the guest start the command, read its output, or discard it if the run has ended.

        Return the output, None after a discard, or the call's error. No query is made, so that one event
        loop can wait here for thousands of runs.
        """
        run, guest = self.run, self.guest
        assert guest
        try:
            if run.state != State.RUNNING:
                await guest.discard(run.pk)
                return None
            if run.sealed_input:
                return await guest.start(run.boot, *self._unseal_command(), linger_s)
            return await guest.read(run.pk, self._stored_sizes(), wait_s, linger_s)
        except UnknownProcess:
            return await self._explain_unknown_process()
        except KimoError as error:
            return error

    def record_result(self, result: PollResult) -> bool:
        """Save the output or error of a poll to the run, and return whether to poll again at once."""
        match result:
            case ProcessOutput():
                try:
                    return self._record_output(result)
                except Unavailable as error:
                    self.run.refresh_from_db()
                    return self.record_result(error)
            case None:
                self.needs_polling = False
                if self.run.due_at:
                    Run.objects.filter(pk=self.run.pk).update(due_at=None)
            case _:
                self.needs_polling = False
                self._record_error(result)
        return False

    async def _explain_unknown_process(self) -> KimoError:
        """Return the error for a process that the guest does not know: it lost it, or is another guest."""
        assert self.guest
        if await self.guest.probe_boot_id() == self.run.boot:
            return UnknownProcess("The guest has lost track of the command")
        return Unreachable("The guest has been restarted.")

    def _unseal_command(self) -> tuple[Command, bytes | None]:
        """Decrypt the run's variables and stdin, and return its command and its stdin (None if open)."""
        run = self.run
        env, stdin = crypto.unseal(run.sealed_input, run.pk)
        if run.context:
            return cells.build_command(run, self.target, env, self._packages)
        env = self.target.run_variables | env
        command = Command(run.pk, run.argv, env, run.cwd, output.MAX_STREAM_BYTES, run.timeout_ms / 1000)
        return command, None if stdin is None else stdin.encode()

    def _record_output(self, reply: ProcessOutput) -> bool:
        """Store the new output, and end the run if its process has ended or is long past its timeout.

        Return whether to poll again at once. Raises Unreachable if the reply skips bytes that Kimo lacks.
        """
        run, sizes = self.run, self._stored_sizes()
        if reply.stdout.offset > sizes[0] or reply.stderr.offset > sizes[1]:
            run.refresh_from_db()  # Another driver is ahead, or the guest is lying.
            if sizes == self._stored_sizes():
                raise Unreachable("The guest has lost part of the command's output.")
            return True
        columns, blocks = self._plan_writes(reply)
        # Append only if the sizes are unchanged, since another driver may have stored the same bytes.
        unchanged = Q(
            stdout_bytes=run.stdout_bytes, stderr_bytes=run.stderr_bytes, frames_bytes=run.frames_bytes
        )
        is_overdue = run.deadline and timezone.now() > run.deadline + TIMEOUT_GRACE and not blocks
        if not (columns or reply.ending or is_overdue):
            return False
        hint = _failure_hint(run, reply)
        with transaction.atomic():
            if reply.ending:
                transition, outcome = _choose_transition(reply.ending, run)
                outcome["detail"] += hint
                if run.context:
                    outcome |= cells.explain(reply.ending, columns.get("exception", run.exception))
                won = queue.end(run, transition, unchanged, actor=self.actor, **outcome, **columns)
            elif is_overdue:
                outcome = _timeout_outcome(run)
                won = queue.end(run, Run.time_out, actor=self.actor, **outcome, due_at=due_soon())
            else:
                won = run.add_output(unchanged, columns)
            if won:
                output.store(blocks)
        if not won:
            run.refresh_from_db()
        return bool(blocks) or run.state != State.RUNNING

    def _stored_sizes(self) -> list[int]:
        """Return how many bytes of the process's standard output and standard error have been stored."""
        run = self.run
        return [run.frames_bytes if run.context else run.stdout_bytes, run.stderr_bytes]

    def _plan_writes(self, reply: ProcessOutput) -> tuple[Columns, output.Blocks]:
        """Return the columns to update and the blocks to store for the guest's reply. Nothing is written."""
        run = self.run
        columns: Columns = {}
        if run.sealed_input:
            columns["sealed_input"] = ""
        if run.unheard_since:
            columns["unheard_since"] = None
        if reply.truncated and not run.output_capped:
            columns["output_capped"] = True
        blocks: output.Blocks = {}
        stdout, stderr = output.streams(run)
        planners = (
            partial(cells.plan_append, run) if run.context else stdout.plan_append,
            stderr.plan_append,
        )
        for plan, size, chunk in zip(
            planners, self._stored_sizes(), (reply.stdout, reply.stderr), strict=True
        ):
            more_columns, more_blocks = plan(chunk.data[size - chunk.offset :])
            columns, blocks = columns | more_columns, blocks | more_blocks
        return columns, blocks

    def _record_error(self, error: KimoError) -> None:
        """Record an outage, and request a guest. Fail the run on any other error, or after MAX_SILENCE."""
        run, now = self.run, timezone.now()
        if isinstance(error, Unavailable) and now - (run.unheard_since or now) < MAX_SILENCE:
            Run.objects.filter(pk=run.pk, state=State.RUNNING, unheard_since=None).update(unheard_since=now)
            self.target.request_guest()  # The workload's reconciler finds out whether the guest has died.
        elif run.state == State.RUNNING:
            reason = FAILURE_REASONS.get(type(error), "start_error")
            queue.end(run, Run.fail, reason=reason, detail=error.message, actor=self.actor, due_at=due_soon())


def _choose_transition(ending: Ending, run: Run) -> tuple[Callable[..., Columns], dict[str, Any]]:
    """Return the run's final transition for that ending, and its reason, detail and exit code."""
    code = {"exit_code": ending.exit_code}
    match ending.cause:
        case "timeout":
            return Run.time_out, _timeout_outcome(run)
        case "oom":
            return Run.fail, {"reason": "oom", "detail": "A process was killed for lack of memory", **code}
        case "start_error":
            detail = f"The command cannot be started. {sanitize(ending.message)}"
            return Run.fail, {"reason": "start_error", "detail": detail}
    transition = Run.succeed if ending.exit_code == 0 else Run.fail
    return transition, {"reason": "exited", "detail": f"It exited with code {ending.exit_code}", **code}


def _failure_hint(run: Run, reply: ProcessOutput) -> str:
    """Return a fix to append to the run's detail if it failed for lack of a second user, if any."""
    if not (reply.ending and reply.ending.exit_code):
        return ""
    stderr = bytes(run.stderr_head) + reply.stderr.data
    fix = NEEDS_MORE_USERS.search(stderr) and current.cached_isolation().single_user_hint
    return f". {fix}" if fix else ""


def _timeout_outcome(run: Run) -> dict[str, Any]:
    detail = f"It was killed after {run.timeout_ms} ms, with all that it started"
    return {"reason": "timeout", "detail": detail}
