"""Takes a run that has a slot to its end, one call to the guest at a time.

The guest owns the process and its output, so any number of attendants can work on one run, and any
can be killed. The web process attends for the first moments, and the watcher from then on.
"""

import asyncio
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from environments.guest.answers import Ending, Progress
from environments.guest.client import Command
from environments.guest.link import UnknownProcess, Unreachable, plain
from environments.runs import output, queue
from environments.runs.models import ExecTarget, Run
from environments.runtime import current
from kimo.core import crypto
from kimo.core.db.state_machine import Columns
from kimo.core.errors import KimoError, Unavailable
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.storage.objects import StorageError

# The guest keeps a run's time. These two are for one that a workload has subverted.
OVERDUE = timedelta(seconds=30)
LONGEST_UNHEARD = timedelta(minutes=3)
BRIEF_CALLS = 3
State = Run.State

REASONS = {Unreachable: "guest_panic", UnknownProcess: "guest_panic", StorageError: "storage_error"}
# What programs write when a container has no second user to change to.
NEEDS_MORE_USERS = re.compile(rb"(?i)sudo: |chown|changing ownership|set(groups|(e|re|res)?[ug]id)")

Reply = Progress | KimoError | None


class RunDriver:
    def __init__(self, run: Run, target: ExecTarget, actor: str, patience_s: float = 5) -> None:
        self.run, self.target, self.actor = run, target, actor
        self.guest = target.guest and target.guest.within(patience_s)
        self.has_more = bool(self.guest and run.boot)

    @classmethod
    def of(cls, run_id: str, actor: str) -> "RunDriver | None":
        run = Run.objects.filter(pk=run_id).first()
        return cls(run, run.target_queryset().get(), actor) if run else None

    def attend_briefly(self, linger_s: float = 0) -> None:
        """For a few calls, while the guest has something ready."""
        with asyncio.Runner() as runner:
            for _ in range(BRIEF_CALLS):
                if not (self.has_more and self.note(runner.run(self.ask(0, linger_s)))):
                    return

    async def ask(self, wait_s: float, linger_s: float) -> Reply:
        """It makes no query, so that an event loop can wait here for thousands of runs."""
        run, guest = self.run, self.guest
        assert guest
        try:
            if run.state != State.RUNNING:
                await guest.discard(run.pk)
                return None
            if run.sealed_input:
                return await guest.start(run.boot, *self._command(), linger_s)
            return await guest.read(run.pk, self._sizes(), wait_s, linger_s)
        except UnknownProcess:
            return await self._why_unknown()
        except KimoError as error:
            return error

    def note(self, reply: Reply) -> bool:
        """Write down what it means. Returns whether asking again at once would be of use."""
        match reply:
            case Progress():
                try:
                    return self._record(reply)
                except Unavailable as trouble:
                    self.run.refresh_from_db()
                    return self.note(trouble)
            case None:
                self.has_more = False
                if self.run.due_at:
                    Run.objects.filter(pk=self.run.pk).update(due_at=None)
            case _:
                self.has_more = False
                self._trouble(reply)
        return False

    async def _why_unknown(self) -> KimoError:
        assert self.guest
        if await self.guest.boot_if_any() == self.run.boot:
            return UnknownProcess("The guest has lost track of it")
        return Unreachable("Another guest has taken its place.")

    def _command(self) -> tuple[Command, bytes | None]:
        run = self.run
        env, stdin = crypto.unseal(run.sealed_input, run.pk)
        env = self.target.run_variables | env
        command = Command(run.pk, run.argv, env, run.cwd, output.CAP_BYTES, run.timeout_ms / 1000)
        return command, None if stdin is None else stdin.encode()

    def _record(self, progress: Progress) -> bool:
        run, sizes = self.run, self._sizes()
        if progress.stdout.offset > sizes[0] or progress.stderr.offset > sizes[1]:
            run.refresh_from_db()  # Another attendant is ahead, or the guest is lying.
            if sizes == self._sizes():
                raise Unreachable("The guest has lost part of its output.")
            return True
        columns, blocks = self._news(progress)
        # What is appended to must be as it was read: another attendant may have the same bytes.
        unchanged = Q(stdout_bytes=sizes[0], stderr_bytes=sizes[1])
        is_overdue = run.deadline and timezone.now() > run.deadline + OVERDUE and not blocks
        if not (columns or progress.ending or is_overdue):
            return False
        hint = _failure_hint(run, progress)
        with transaction.atomic():
            if progress.ending:
                transition, outcome = _outcome(progress.ending, run)
                outcome["detail"] += hint
                won = queue.end(run, transition, unchanged, actor=self.actor, **outcome, **columns)
            elif is_overdue:
                won = queue.end(run, Run.time_out, actor=self.actor, **_timeout(run), due_at=due_soon())
            else:
                won = run.add_output(unchanged, columns)
            if won:
                output.store(blocks)
        if not won:
            run.refresh_from_db()
        return bool(blocks) or run.state != State.RUNNING

    def _sizes(self) -> list[int]:
        return [each.size for each in output.streams(self.run)]

    def _news(self, progress: Progress) -> tuple[Columns, output.Blocks]:
        run = self.run
        columns: Columns = {"sealed_input": ""} if run.sealed_input else {}
        columns |= {"unheard_since": None} if run.unheard_since else {}
        columns |= {"output_capped": True} if progress.truncated and not run.output_capped else {}
        blocks: output.Blocks = {}
        for stream, piece in zip(output.streams(run), (progress.stdout, progress.stderr), strict=True):
            more_columns, more_blocks = stream.with_more(piece.data[stream.size - piece.offset :])
            columns, blocks = columns | more_columns, blocks | more_blocks
        return columns, blocks

    def _trouble(self, error: KimoError) -> None:
        run, now = self.run, timezone.now()
        if isinstance(error, Unavailable) and now - (run.unheard_since or now) < LONGEST_UNHEARD:
            Run.objects.filter(pk=run.pk, state=State.RUNNING, unheard_since=None).update(unheard_since=now)
            self.target.want_guest()  # Whether it has died, and of what, is for the workplace to find out.
        elif run.state == State.RUNNING:
            reason = REASONS.get(type(error), "start_error")
            queue.end(run, Run.fail, reason=reason, detail=error.message, actor=self.actor, due_at=due_soon())


def _outcome(ending: Ending, run: Run) -> tuple[Callable[..., Columns], dict[str, Any]]:
    code = {"exit_code": ending.exit_code}
    match ending.cause:
        case "timeout":
            return Run.time_out, _timeout(run)
        case "oom":
            return Run.fail, {"reason": "oom", "detail": "A process was killed for lack of memory", **code}
        case "start_error":
            detail = f"It cannot be started. {plain(ending.message)}"
            return Run.fail, {"reason": "start_error", "detail": detail}
    transition = Run.succeed if ending.exit_code == 0 else Run.fail
    return transition, {"reason": "exited", "detail": f"It exited with code {ending.exit_code}", **code}


def _failure_hint(run: Run, progress: Progress) -> str:
    """Return how to get more users, to append to the detail of a run that failed for lack of them."""
    if not (progress.ending and progress.ending.exit_code):
        return ""
    errors = bytes(run.stderr_head) + progress.stderr.data
    remedy = NEEDS_MORE_USERS.search(errors) and current.known_isolation().one_user
    return f". {remedy}" if remedy else ""


def _timeout(run: Run) -> dict[str, Any]:
    return {
        "reason": "timeout",
        "detail": f"It was killed after {run.timeout_ms} ms, with all that it started",
    }
