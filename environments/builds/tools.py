"""Runs skopeo, syft, osv-scanner and cosign: each in a scratch folder, with a minimal environment."""

import os
import resource
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from environments.builds import deadline
from environments.builds.outcomes import StepFailed
from environments.catalog.models import Template
from environments.guest.channel import sanitize
from environments.runtime import layouts
from kimo.core.db.connections import release_connection
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import spool

INHERITED_ENV = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
MAX_OUTPUT_BYTES = 64 * 2**20

concurrency_limit = ConcurrencyLimit(2, each=1)


@dataclass(frozen=True)
class ToolRunner:
    """Runs external tools for one template's build, in the scratch directory `folder`."""

    template: Template
    folder: Path

    def run(self, *command: str, env: dict[str, str] | None = None, ok_codes: Sequence[int] = (0,)) -> bytes:
        """Run a tool and return its standard output. It is killed if the build is cancelled or times out.

        Raises `StepFailed` if the tool is missing, exits with a code outside `ok_codes`, or prints too much.
        """
        inherited = {name: value for name, value in os.environ.items() if name.upper() in INHERITED_ENV}
        folders = dict.fromkeys(("HOME", "TMPDIR", "DOCKER_CONFIG"), str(self.folder))
        with (self.folder / "stdout").open("wb") as stdout, (self.folder / "stderr").open("wb") as stderr:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=inherited | folders | (env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                )
            except FileNotFoundError:
                raise StepFailed(f"{command[0]} is not installed where the porter runs") from None
        with suppress(AttributeError, OSError):  # Only Linux has this.
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (layouts.MAX_BYTES,) * 2)
        try:
            self._wait(process)
        finally:
            process.kill()
            process.wait()
        if process.returncode not in ok_codes:
            last_line = self.stderr.strip().rpartition("\n")[2]
            message = sanitize(last_line.rpartition(" msg=")[2][-300:])
            raise StepFailed(f"{command[0]}: {message or process.returncode}")
        if (self.folder / "stdout").stat().st_size > MAX_OUTPUT_BYTES:
            raise StepFailed(f"{command[0]} printed more than {MAX_OUTPUT_BYTES // 2**20} MiB")
        return (self.folder / "stdout").read_bytes()

    @property
    def stderr(self) -> str:
        """Return the standard error of the last tool that ran."""
        return (self.folder / "stderr").read_text(errors="replace")

    def check_can_continue(self) -> None:
        """Raise if the lease is lost, the build has timed out or the spool is full. It makes no query."""
        if self.template.is_lease_lost:
            raise LeaseLost
        if deadline.seconds_left(self.template) < 0:
            raise StepFailed(deadline.timeout_message())
        spool.check_room()

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        """Wait for the process to exit with no database connection held, or raise if the build must stop."""
        release_connection()
        while process.poll() is None:
            self.check_can_continue()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)


@contextmanager
def open_runner(template: Template) -> Iterator[ToolRunner]:
    """Yield a runner with a new scratch folder, holding one of the process's slots for tools meanwhile."""
    with concurrency_limit.acquire(template.organization_id), spool.temporary_folder(template.pk) as folder:
        yield ToolRunner(template, folder)
