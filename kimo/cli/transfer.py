"""Streaming files and folders both ways. No name that a sandbox lists may lead out of the destination."""

import os
import posixpath
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from kimo.cli import output
from kimo.cli.client import CHUNK_BYTES, Api, Json, iter_chunks
from kimo.cli.errors import ApiResponseError, CliError
from kimo.cli.progress import ProgressBar

MAX_PARALLEL_COPIES = 4


class RemotePath(NamedTuple):
    """A path in the workspace or the volume of the session or environment at the API path `exec_target`."""

    exec_target: str
    path: str = ""
    root: str = "workspace"

    @property
    def route(self) -> str:
        return f"{self.exec_target}/files/{quote(os.fsencode(self.path))}"

    def join(self, name: str) -> "RemotePath":
        return self._replace(path=posixpath.join(self.path, name))


@dataclass
class TransferTotals:
    """What has been copied. `kimo cp --json` prints these fields."""

    files: int = 0
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)


class Transfer:
    """A set of copies with shared totals. As a context manager, it shows progress and lists skipped paths."""

    def __init__(self, api: Api) -> None:
        self.api, self.totals, self.progress = api, TransferTotals(), ProgressBar("Copying")
        self._totals_lock, self._is_cancelled = threading.Lock(), False

    def __enter__(self) -> "Transfer":
        self.progress.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.__exit__()
        for path in self.totals.skipped:
            output.note(f"Left out {path}: it is not a file, a folder or a link.")

    def is_folder(self, remote: RemotePath) -> bool:
        """Return whether the remote path is a folder. An API error gives False: the copy will report it."""
        if not remote.path:
            return True
        try:
            with self.api.open("GET", remote.route, {"at": remote.root, "limit": 1}) as response:
                return response.headers.get("Kimo-Type") == "folder"
        except ApiResponseError:
            return False

    def download(self, remote: RemotePath, destination: Path, *, follow_link: bool) -> None:
        """Copy a remote file or folder to `destination`. No link below the destination is followed.

        With `follow_link`, for a path that the user typed, the destination itself may be a link or a device.
        """
        path = destination.resolve() if follow_link else destination
        if self.is_folder(remote):
            self._download_folder(remote, path)
        elif follow_link and destination.exists() and not destination.is_file():
            with destination.open("wb") as device:
                self.download_stream(remote, device)
        else:
            self._download_file(remote, path, self._fetch_mode(remote))

    def upload(self, source: Path, destination: RemotePath) -> None:
        """Upload a file, or a folder's files, links and empty folders. Record other entries as skipped."""
        if not source.is_dir():
            self._upload_file(source, destination)
            return
        pending, copies, size = [(source, destination)], list[Callable[[], None]](), 0
        empty_folders = []
        while pending:
            folder, remote = pending.pop()
            paths = sorted(folder.iterdir())
            kept = [path for path in paths if path.is_symlink() or path.is_dir() or path.is_file()]
            self.totals.skipped += map(str, sorted({*paths} - {*kept}))
            if not kept:
                empty_folders.append(remote)
            for path in kept:
                if path.is_symlink() or path.is_file():
                    upload = self._upload_link if path.is_symlink() else self._upload_file
                    copies.append(partial(upload, path, remote.join(path.name)))
                    size += path.lstat().st_size
                else:
                    pending.append((path, remote.join(path.name)))
        self._run_in_parallel(copies, size)
        for remote in empty_folders:  # The API creates a folder only as the parent of a file.
            marker = remote.join(_make_temporary_name())
            self.api.upload(marker.route, [], 0, at=marker.root)
            self.api.call("DELETE", marker.route, at=marker.root)

    def _upload_link(self, path: Path, remote: RemotePath) -> None:
        """Create a symbolic link at the remote path, with the same target as the local link."""
        target = os.fsencode(os.readlink(path))  # noqa: PTH115  # pathlib would normalize the target.
        with _prefix_errors(remote), self._track_file(remote, None):
            self.api.upload(remote.route, lambda: [target], len(target), at=remote.root, type="link")

    def _upload_file(self, path: Path, remote: RemotePath) -> None:
        """Upload a file with its permission bits. It may be a pipe or a device, of unknown size."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) and status.st_size else None
            self.upload_stream(file, remote, size, f"{status.st_mode & 0o777:03o}")

    def upload_stream(
        self, file: BinaryIO, remote: RemotePath, size: int | None = None, mode: str | None = None
    ) -> None:
        """Upload `size` bytes of an open file, or all the rest. Only a seekable file can be sent again."""
        start, sent = file.tell() if file.seekable() else None, 0

        def read_chunks() -> Iterator[bytes]:
            """Yield the content from its start and count it. Raise CliError if it ends before `size`."""
            nonlocal sent
            if start is not None:
                file.seek(start)
            self._add_bytes(-sent)  # Take back the count of a rate-limited attempt.
            sent, limit = 0, sys.maxsize if size is None else size
            while chunk := file.read(min(limit - sent, CHUNK_BYTES)):
                self._add_bytes(len(chunk))
                sent += len(chunk)
                yield chunk
            if size and sent < size:
                raise CliError(f"{file.name} has shrunk while it was being copied.")

        with _prefix_errors(remote), self._track_file(remote, size):
            content = read_chunks() if start is None else read_chunks
            self.api.upload(remote.route, content, size, at=remote.root, mode=mode)

    def _download_folder(self, source: RemotePath, destination: Path) -> None:
        """Download a folder's contents. Raise CliError rather than write through a local link."""
        pending, copies, size = [(source, destination)], list[Callable[[], None]](), 0
        links: dict[Path, bytes] = {}
        while pending:
            remote, folder = pending.pop()
            if folder.is_symlink():
                raise CliError(f"{folder} is a link here, and nothing is written through one.")
            folder.mkdir(parents=True, exist_ok=True)
            with _prefix_errors(remote):
                entries = list(self.api.paginate(remote.route, at=remote.root))
            for entry in entries:
                name = _parse_name(entry)
                if entry["type"] == "folder":
                    pending.append((remote.join(name), folder / name))
                elif entry["type"] == "file":
                    mode = _parse_mode(entry)
                    copies.append(partial(self._download_file, remote.join(name), folder / name, mode))
                    size += entry["size"]
                elif entry["type"] == "link" and entry.get("link"):
                    links[folder / name] = unquote_to_bytes(entry["link"]).replace(b"\0", b"")
                else:
                    self.totals.skipped.append(remote.join(name).path)
        self._run_in_parallel(copies, size)
        for path, target in links.items():  # Links come last, so that nothing is written through one.
            with _replace_on_success(path) as temporary:
                temporary.symlink_to(os.fsdecode(target))
            self.totals.files += 1

    def _run_in_parallel(self, copies: list[Callable[[], None]], total_bytes: int) -> None:
        """Call the functions on a few threads. On an error or Ctrl-C, cancel the others and raise it."""
        self.progress.total_bytes = self.progress.done_bytes + total_bytes
        executor = ThreadPoolExecutor(MAX_PARALLEL_COPIES)
        try:
            for future in [executor.submit(copy) for copy in copies]:
                future.result()
        except BaseException:
            self._is_cancelled = True  # Running copies stop at their next chunk, and remove partial files.
            raise
        finally:
            executor.shutdown(cancel_futures=True)

    def _download_file(self, remote: RemotePath, path: Path, mode: int) -> None:
        """Download a file, which replaces `path` only once it is complete."""
        with open_atomically(path, mode) as file:
            self.download_stream(remote, file)

    def download_stream(self, remote: RemotePath, file: BinaryIO) -> None:
        """Write a remote file's content to an open file. Raise CliError if the remote path is a folder."""
        with _prefix_errors(remote), self.api.open("GET", remote.route, {"at": remote.root}) as response:
            if response.headers.get("Kimo-Type") != "file":
                raise CliError(f"{remote.path or 'The workspace'} is a folder. Copy it to a folder.")
            with self._track_file(remote, int(response.headers.get("Content-Length", 0))):
                for chunk in iter_chunks(response):
                    self._add_bytes(len(chunk))
                    file.write(chunk)
            file.flush()

    def _fetch_mode(self, remote: RemotePath) -> int:
        """Return a remote file's permission bits from its folder's listing, or 0o644 if it is not listed."""
        folder, name = posixpath.split(remote.path)
        with _prefix_errors(remote):
            for entry in self.api.paginate(remote._replace(path=folder).route, at=remote.root):
                if entry["type"] == "file" and _parse_name(entry) == name:
                    return _parse_mode(entry)
        return 0o644

    @contextmanager
    def _track_file(self, remote: RemotePath, size: int | None) -> Iterator[None]:
        """Show the file in the progress bar, and count it as copied if the block succeeds."""
        self.progress.message = f"Copying {remote.path}"
        if size:
            self.progress.total_bytes = max(self.progress.total_bytes or 0, self.progress.done_bytes + size)
        yield
        with self._totals_lock:
            self.totals.files += 1

    def _add_bytes(self, count: int) -> None:
        """Add to the bytes copied. Raise CliError, which stops the calling copy, if another has failed."""
        if self._is_cancelled:
            raise CliError("The copy was cancelled.")
        with self._totals_lock:
            self.progress.done_bytes = self.totals.bytes = self.totals.bytes + count


@contextmanager
def open_atomically(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` if the block succeeds. A link there is replaced, not followed."""
    opener = partial(os.open, mode=mode)
    with _replace_on_success(path) as temporary, open(temporary, "xb", opener=opener) as file:
        yield file


@contextmanager
def _replace_on_success(path: Path) -> Iterator[Path]:
    """Yield an unused path beside `path`. Rename it to `path` if the block succeeds, or else remove it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(_make_temporary_name())
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _make_temporary_name() -> str:
    return f".kimo-{os.urandom(6).hex()}"


def get_copy_name(source: str) -> str:
    """Return a source's name in the destination folder, or "" for `.` and `..`, whose contents are copied."""
    name = posixpath.basename(source.rstrip("/"))
    return "" if name in (".", "..") else name


@contextmanager
def _prefix_errors(remote: RemotePath) -> Iterator[None]:
    """Raise an API error from the block again as a CliError that begins with ID:PATH."""
    try:
        yield
    except ApiResponseError as error:
        raise CliError(f"{remote.exec_target.partition('/')[2]}:{remote.path}: {error.message}") from None


def _parse_mode(entry: Json) -> int:
    """Return the permission bits of an entry in a folder listing, without setuid, setgid and sticky."""
    return int(entry["mode"], 8) & 0o777


def _parse_name(entry: Json) -> str:
    """Return the name of an entry in a folder listing. Raise CliError if it could lead out of the folder."""
    name = os.fsdecode(unquote_to_bytes(entry["href"]))
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise CliError(f"The sandbox has listed {name[:100]!r}, which is not a valid file name.")
    return name
