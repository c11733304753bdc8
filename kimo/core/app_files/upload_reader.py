"""The process that turns an uploaded archive into what `kimo deploy` would send from the folder in it.

It is a process of its own so that its time and memory can be limited: an archive's headers, and the patterns
of its ignore files, can be made to need any amount of either. It has none of the server's variables.
"""

import errno
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from kimo.core.app_files import apps, packing, unpacking
from kimo.core.app_files.errors import InvalidFile

TIMEOUT_S = 120
SELECTION_TIMEOUT_S = 20
MAX_MEMORY_BYTES = 2**30
MAX_NOTES = 50
MAX_NOTE_LENGTH = 2000


@dataclass
class ReadRequest:
    archive: str
    """The absolute path of the uploaded file."""
    overrides: dict[str, Any]
    name: str
    """The app's name unless its definition has one. If empty, the archive's top folder names it."""
    fallback_name: str
    """The app's name if nothing else gives one."""
    room_bytes: int


@dataclass
class ReadResult:
    source: str
    """The file that defines the app, or else the app's name."""
    fields: dict[str, Any]
    lines: dict[str, int]
    archives: dict[str, str]
    """The path of each packed archive that the fields refer to, by its digest."""
    secret_env: dict[str, str]
    notes: list[str]


def read(request: ReadRequest, workspace: Path) -> ReadResult:
    """Read the archive in a child process that works in the empty folder `workspace`, and return the result.

    Raise InvalidFile if the archive or the app is invalid or over a limit, OSError if the disk is full, and
    CalledProcessError if the process fails in another way.
    """
    variables = {"PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path)}
    job = {"request": asdict(request), "selection_timeout_s": SELECTION_TIMEOUT_S}
    try:
        output = subprocess.run(
            [sys.executable, "-P", "-X", "utf8", "-m", __name__],
            input=json.dumps(job).encode(),
            capture_output=True,
            cwd=workspace,
            env=variables,
            timeout=TIMEOUT_S,
            check=True,
        ).stdout
    except subprocess.TimeoutExpired:
        raise InvalidFile(f"It could not be read in {TIMEOUT_S} s. {unpacking.SHRINK_HINT}") from None
    match json.loads(output):
        case {"invalid": message}:
            raise InvalidFile(message)
        case {"disk_full": message}:
            raise OSError(errno.ENOSPC, message)
        case result:
            return ReadResult(**result)


def main() -> None:
    """Do the job on standard input in the working directory, and print its result or error as JSON."""
    job, workspace = json.load(sys.stdin), Path.cwd()
    # The limit on CPU time ends this process even if the server has died.
    for limit, value in {resource.RLIMIT_AS: MAX_MEMORY_BYTES, resource.RLIMIT_CPU: 2 * TIMEOUT_S}.items():
        with suppress(ValueError, OSError):  # A lower limit is in force, or this system has no such limit.
            resource.setrlimit(limit, (value, value))
    try:
        reply = asdict(_prepare(ReadRequest(**job["request"]), workspace, job["selection_timeout_s"]))
    except InvalidFile as error:
        reply = {"invalid": _tidy(error.message, workspace)}
    except MemoryError:
        reply = {"invalid": f"Reading it needs more than {MAX_MEMORY_BYTES // 2**20} MiB of memory."}
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            reply = {"disk_full": error.strerror}
        else:
            file = f" ({str(error.filename)[:200]})" if error.filename else ""
            reply = {"invalid": _tidy(f"It cannot be read: {error.strerror or error}{file}.", workspace)}
    json.dump(reply, sys.stdout)


def _prepare(request: ReadRequest, workspace: Path, selection_timeout_s: float) -> ReadResult:
    """Unpack the archive, read the app in it as `kimo deploy` does, and pack the files that it needs."""
    notes: list[str] = []
    # A command may name a folder, which must then stay. With none, a lone folder cannot be an app.
    max_strip = 1 if "command" in request.overrides else unpacking.MAX_PATH_DEPTH
    top = unpacking.unpack(
        Path(request.archive),
        workspace / "app",
        notes.append,
        room_bytes=request.room_bytes,
        max_strip=max_strip,
    )
    (workspace / ".git").mkdir()  # The search for .gitignore files stops at this marker.
    os.chdir(workspace / "app")  # Messages then name files as the user does.
    source = apps.AppSource(Path(), request.name or top or request.fallback_name, container="archive")
    signal.signal(signal.SIGALRM, _raise_too_slow)
    signal.setitimer(signal.ITIMER_REAL, selection_timeout_s)
    try:
        document, uploads, secret_env = apps.prepare(source, request.overrides, notes.append)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    archives = {}
    for field, content in uploads.items():
        document.fields[field] = digest = _write_archive(content, workspace / field)
        archives[digest] = str(workspace / field)
    notes = [_tidy(note, workspace) for note in notes[:MAX_NOTES]]
    return ReadResult(
        _tidy(document.source, workspace), document.fields, document.lines, archives, secret_env, notes
    )


def _raise_too_slow(*_: object) -> NoReturn:
    raise InvalidFile("Choosing its files took too long. Simplify its .gitignore and .dockerignore.")


def _write_archive(content: packing.Members | Path, destination: Path) -> str:
    """Pack the members, or copy an archive that the app came with, and return the digest of the result."""
    if isinstance(content, Path):
        if content.stat().st_size > packing.MAX_MIB * 2**20:
            raise InvalidFile(f"{content} is over {packing.MAX_MIB} MiB.")
        shutil.copyfile(content, destination)
    else:
        with destination.open("wb") as archive:
            packing.pack(content, archive)
    with destination.open("rb") as archive:
        return f"sha256:{hashlib.file_digest(archive, 'sha256').hexdigest()}"


def _tidy(message: str, workspace: Path) -> str:
    """Return a message without the server's paths, and without what cannot be printed or stored."""
    message = message.replace(f"{workspace}/app/", "").replace(str(workspace), "")[:MAX_NOTE_LENGTH]
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)


if __name__ == "__main__":
    main()
