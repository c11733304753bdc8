"""Files and folders, streamed both ways. No name that a sandbox gives may lead out of the destination."""

import os
import posixpath
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote_to_bytes

from kimo.cli import output
from kimo.cli.client import PIECE_BYTES, Api, Json, pieces
from kimo.cli.errors import Failure, Refusal
from kimo.cli.progress import Progress

AT_ONCE = 4


@dataclass(frozen=True)
class Place:
    """A path in a session or an environment."""

    workplace: str
    path: str = ""
    at: str = "workspace"

    @property
    def route(self) -> str:
        return f"{self.workplace}/files/{quote(os.fsencode(self.path))}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def joined(self, name: str) -> "Place":
        return replace(self, path=posixpath.join(self.path, name))


@dataclass
class Tally:
    files: int = 0
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)


class Transfer:
    def __init__(self, api: Api) -> None:
        self.api, self.tally, self.progress = api, Tally(), Progress("Copying")
        self._counting, self._is_given_up = threading.Lock(), False

    def __enter__(self) -> "Transfer":
        self.progress.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.__exit__()
        for path in self.tally.skipped:
            output.note(f"Left out {path}: it is not a file, a folder or a link.")

    def is_folder(self, place: Place) -> bool:
        if not place.path:
            return True
        try:
            with self.api.open("GET", place.route, {"at": place.at, "limit": 1}) as answer:
                return answer.headers.get("Kimo-Type") == "folder"
        except Refusal:  # If it is more than a missing file, the copy will say so.
            return False

    def send(self, source: Path, place: Place) -> None:
        if not source.is_dir():
            return self._put_file(source, place)
        files, empty_folders = self._survey(source)
        self._together(
            [partial(self._put_member, path, place.joined(str(path.relative_to(source)))) for path in files],
            sum(path.lstat().st_size for path in files),
        )
        for path in empty_folders:  # The API makes a folder only for a file.
            marker = place.joined(str(path.relative_to(source) / f".kimo-{os.urandom(6).hex()}"))
            self.api.upload(marker.route, [], 0, at=marker.at)
            self.api.call("DELETE", marker.route, at=marker.at)
        return None

    def fetch(self, place: Place, destination: Path, *, is_chosen: bool) -> None:
        """A destination that the user has chosen may be a link or a device. Below it, none is followed."""
        if self.is_folder(place):
            self._get_folder(place, destination.resolve() if is_chosen else destination)
        elif is_chosen and destination.exists() and not destination.is_file():
            with destination.open("wb") as device:
                self.get(place, device)
        else:
            self._get_file(place, destination.resolve() if is_chosen else destination, self._mode_of(place))

    def _survey(self, folder: Path) -> tuple[list[Path], list[Path]]:
        files, empty_folders, unseen = list[Path](), list[Path](), [folder]
        while unseen:
            paths = sorted((parent := unseen.pop()).iterdir())
            kept = [path for path in paths if path.is_symlink() or path.is_dir() or path.is_file()]
            self.tally.skipped += map(str, sorted({*paths} - {*kept}))
            unseen += [path for path in kept if path.is_dir() and not path.is_symlink()]
            files += [path for path in kept if path.is_symlink() or path.is_file()]
            empty_folders += [] if kept else [parent]
        return files, empty_folders

    def _put_member(self, path: Path, place: Place) -> None:
        """Send a file of a folder, or a link as a link."""
        if not path.is_symlink():
            return self._put_file(path, place)
        target = os.readlink(os.fsencode(path))  # noqa: PTH115
        with _naming(place), self._copying(place, None):
            self.api.upload(place.route, lambda: [target], len(target), at=place.at, type="link")
        return None

    def _put_file(self, path: Path, place: Place) -> None:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) and status.st_size else None
            self.put(file, place, size, f"{status.st_mode & 0o777:03o}")

    def put(self, file: BinaryIO, place: Place, size: int | None = None, mode: str | None = None) -> None:
        start, sent = file.tell() if file.seekable() else None, 0

        def content() -> Iterator[bytes]:
            nonlocal sent
            if start is not None:
                file.seek(start)
            self._count(-sent)  # By a try that was refused.
            sent, left = 0, sys.maxsize if size is None else size  # A file that grows is sent as it was.
            while left and (piece := file.read(min(left, PIECE_BYTES))):
                self._count(len(piece))
                sent, left = sent + len(piece), left - len(piece)
                yield piece
            if size and left:
                raise Failure(f"{file.name} has shrunk while it was being copied.")

        with _naming(place), self._copying(place, size):
            self.api.upload(
                place.route, content() if start is None else content, size, at=place.at, mode=mode
            )

    def _get_folder(self, top: Place, destination: Path) -> None:
        unseen, copies, size = [(top, destination)], list[Callable[[], None]](), 0
        links: dict[Path, bytes] = {}
        while unseen:
            place, folder = unseen.pop()
            if folder.is_symlink():
                raise Failure(f"{folder} is a link here, and nothing is written through one.")
            folder.mkdir(parents=True, exist_ok=True)
            with _naming(place):
                entries = list(self.api.each(place.route, at=place.at))
            for entry in entries:
                name = _checked_name(entry)
                if entry["type"] == "folder":
                    unseen.append((place.joined(name), folder / name))
                elif entry["type"] == "file":
                    copies.append(partial(self._get_file, place.joined(name), folder / name, _mode(entry)))
                    size += entry["size"]
                elif entry["type"] == "link" and entry.get("link"):
                    links[folder / name] = unquote_to_bytes(entry["link"]).replace(b"\0", b"")
                else:
                    self.tally.skipped.append(place.joined(name).path)
        self._together(copies, size)
        self._make_links(links)

    def _make_links(self, links: dict[Path, bytes]) -> None:
        """Make the links after everything else, so that nothing is written through one."""
        for path, target in links.items():
            with _draft_of(path) as draft:
                draft.symlink_to(os.fsdecode(target))
            self.tally.files += 1

    def _together(self, copies: list[Callable[[], None]], size: int) -> None:
        self.progress.total_bytes = self.progress.done_bytes + size
        threads = ThreadPoolExecutor(AT_ONCE)
        try:
            for copy in [*map(threads.submit, copies)]:
                copy.result()
        except BaseException:
            self._is_given_up = True  # Those under way stop at their next piece, and remove their drafts.
            raise
        finally:
            threads.shutdown(cancel_futures=True)

    def _get_file(self, place: Place, path: Path, mode: int) -> None:
        with replacing(path, mode) as file:
            self.get(place, file)

    def get(self, place: Place, file: BinaryIO) -> None:
        with _naming(place), self.api.open("GET", place.route, {"at": place.at}) as answer:
            if answer.headers.get("Kimo-Type") != "file":
                raise Failure(f"{place.path or 'The workspace'} is a folder. Copy it to a folder.")
            with self._copying(place, answer.length_remaining):
                for piece in pieces(answer):
                    self._count(len(piece))
                    file.write(piece)
            file.flush()

    def _mode_of(self, place: Place) -> int:
        with _naming(place):
            for entry in self.api.each(replace(place, path=posixpath.dirname(place.path)).route, at=place.at):
                if entry["type"] == "file" and _checked_name(entry) == place.name:
                    return _mode(entry)
        return 0o644

    @contextmanager
    def _copying(self, place: Place, size: int | None) -> Iterator[None]:
        self.progress.message = f"Copying {place.path}"
        if size:
            self.progress.total_bytes = max(self.progress.total_bytes or 0, self.progress.done_bytes + size)
        yield
        with self._counting:
            self.tally.files += 1

    def _count(self, more_bytes: int) -> None:
        if self._is_given_up:
            raise Failure("The copy has been given up.")
        with self._counting:
            self.progress.done_bytes = self.tally.bytes = self.tally.bytes + more_bytes


@contextmanager
def replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file that takes the name once it is whole. It replaces a link, and follows none."""
    with (
        _draft_of(path) as draft,
        os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
    ):
        yield file


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".kimo-{os.urandom(6).hex()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def name_of(source: str) -> str:
    """What it is called in the folder that it goes into. `.` has no name: what it holds is copied."""
    name = posixpath.basename(source.rstrip("/"))
    return "" if name in (".", "..") else name


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Failure(f"{place.workplace.partition('/')[2]}:{place.path}: {refusal.message}") from None


def _mode(entry: Json) -> int:
    """With no setuid bit."""
    return int(entry["mode"], 8) & 0o777


def _checked_name(entry: Json) -> str:
    name = os.fsdecode(unquote_to_bytes(entry["href"]))
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise Failure(f"The sandbox has listed {name[:100]!r}, which is no name for a file.")
    return name
