"""Runs skopeo, syft, osv-scanner and cosign: each in a scratch folder, with only what it needs to know."""

import os
import resource
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from environments.builds import deadline
from environments.builds.outcomes import Failed
from environments.catalog.models import Template
from environments.guest.link import plain
from environments.runtime import layouts
from kimo.core.db.connections import release_connection
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.scheduling.leases import LeaseLost
from kimo.core.storage import spool

INHERITED = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
MAX_ANSWER_BYTES = 64 * 2**20

benches = ConcurrencyLimit(2, each=1)


@dataclass(frozen=True)
class Bench:
    template: Template
    folder: Path

    def run(self, *command: str, env: dict[str, str] | None = None, fine: tuple[int, ...] = (0,)) -> bytes:
        """Returns its output. It is killed if the build is cancelled or out of time."""
        inherited = {name: value for name, value in os.environ.items() if name.upper() in INHERITED}
        places = dict.fromkeys(("HOME", "TMPDIR", "DOCKER_CONFIG"), str(self.folder))
        with (self.folder / "stdout").open("wb") as stdout, (self.folder / "stderr").open("wb") as stderr:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=inherited | places | (env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                )
            except FileNotFoundError:
                raise Failed(f"{command[0]} is not installed where the porter runs") from None
        with suppress(AttributeError, OSError):  # Only Linux has this.
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (layouts.MAX_BYTES,) * 2)
        try:
            self._wait(process)
        finally:
            process.kill()
            process.wait()
        if process.returncode not in fine:
            last_line = self.complaints.strip().rpartition("\n")[2]
            raise Failed(
                f"{command[0]}: {plain(last_line.rpartition(' msg=')[2][-300:]) or process.returncode}"
            )
        if (self.folder / "stdout").stat().st_size > MAX_ANSWER_BYTES:
            raise Failed(f"{command[0]} answered with more than {MAX_ANSWER_BYTES // 2**20} MiB")
        return (self.folder / "stdout").read_bytes()

    @property
    def complaints(self) -> str:
        """Of the last tool that ran."""
        return (self.folder / "stderr").read_text(errors="replace")

    def check_lease(self) -> None:
        """Long work calls this often. It makes no query."""
        if self.template.is_lease_lost:
            raise LeaseLost
        if deadline.has_passed(self.template):
            raise Failed(deadline.complaint())
        spool.check_room()

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        release_connection()
        while process.poll() is None:
            self.check_lease()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)


@contextmanager
def bench(template: Template) -> Iterator[Bench]:
    with benches.acquire(template.organization_id), spool.scratch(template.pk) as folder:
        yield Bench(template, folder)
