"""KIMO_HOME: where the embedded stack keeps everything."""

import fcntl
import hashlib
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import platformdirs

FORMAT = 1
# A socket's whole path must fit in about a hundred bytes, and passes through URLs unquoted.
FIT_FOR_SOCKETS = re.compile(r"[A-Za-z0-9_./-]{1,70}")


def default_home() -> Path:
    return platformdirs.user_data_path("kimo")


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def sockets(self) -> Path:
        """Return the folder for Unix sockets. It is under /tmp if the home's path is too long or unusual."""
        if FIT_FOR_SOCKETS.fullmatch(str(self.path)):
            return self.path / "run"
        return Path(f"/tmp/kimo-{os.geteuid()}-{hashlib.sha256(bytes(self.path)).hexdigest()[:12]}")

    @property
    def node_socket(self) -> Path:
        return self.sockets / "node"

    @property
    def redis_socket(self) -> Path:
        return self.sockets / "redis"

    @property
    def postgres_sockets(self) -> Path:
        return self.sockets / "pg"

    @property
    def database_url(self) -> str:
        return f"postgresql://kimo@{quote(str(self.postgres_sockets), safe='')}:5432/kimo"

    @property
    def workspaces(self) -> Path:
        return self.folder("store") / "workspaces"

    def folder(self, name: str) -> Path:
        """Return the named subfolder, creating it if necessary."""
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    def prepare(self) -> None:
        """Create the home if necessary. Exits if it is unwritable, another user's, or of another format."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.sockets.mkdir(mode=0o700, exist_ok=True)
            found = self._write_once("format", str(FORMAT))
        except OSError as error:
            sys.exit(f"Kimo cannot keep its data in {self.path} ({error.strerror}). Set KIMO_HOME.")
        if self.sockets.lstat().st_uid != os.geteuid():
            sys.exit(f"{self.sockets} belongs to another user. Run Kimo as that user, or set KIMO_HOME.")
        if found != str(FORMAT):
            sys.exit(f"{self.path} holds data of format {found}, and this Kimo reads {FORMAT}. Upgrade Kimo.")

    def secret_key(self) -> str:
        """Return the secret key that is kept in the home, generating it on first use."""
        self.prepare()
        return self._write_once("secret-key", secrets.token_urlsafe(48))

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Hold the named file lock for the block, or exit if another process holds it.

        The kernel releases the lock however its holder ends.
        """
        self.prepare()
        with (self.path / f"{name}.lock").open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                raise SystemExit(
                    f"Another Kimo (process {lock.read()}) is already running on the data in {self.path}. "
                    "Stop it, or set KIMO_HOME to another folder."
                ) from None
            lock.truncate(0)
            print(os.getpid(), end="", file=lock, flush=True)
            yield

    def _write_once(self, name: str, content: str) -> str:
        """Write the file unless it exists, and return its content. Of racing writers, the first one wins."""
        if not (self.path / name).exists():
            with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
                print(content, file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, self.path / name)
        return (self.path / name).read_text().strip()
