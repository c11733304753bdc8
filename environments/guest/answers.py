"""What a guest says, in the only shapes that Kimo accepts. A workload may have taken its place."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from environments.guest.program.wire import MAX_DEPTH, MAX_HOLES

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Small = Annotated[int, Meta(ge=0, lt=2**31)]
Label = Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,32}\Z")]
Quoted = Annotated[str, Meta(pattern=r"\A[\x21-\x7e]{0,765}\Z")]
QuotedPath = Annotated[str, Meta(pattern=r"\A[\x21-\x7e]{0,12285}\Z")]
FileType = Literal["file", "folder", "link", "other"]


class Answer(Struct, frozen=True):
    error: str = ""
    message: str = ""


class Hello(Struct, frozen=True):
    boot: Label


class Ending(Struct, frozen=True):
    cause: Literal["", "timeout", "oom", "start_error"]
    exit_code: Small | None = None
    message: str = ""


class Reading(Struct, frozen=True):
    spans: tuple[tuple[Count, Count], tuple[Count, Count]]
    truncated: bool
    ending: Ending | None


class Piece(Struct, frozen=True):
    offset: int
    data: bytes


class Progress(Struct, frozen=True):
    stdout: Piece
    stderr: Piece
    truncated: bool
    ending: Ending | None
    """Given only with the last of the output."""


class Job(Struct, frozen=True):
    """How a process was asked for, where no row says so."""

    env: dict[str, str]
    cwd: str
    tag: str


class Process(Struct, frozen=True):
    id: Label
    pid: Small | None
    argv: list[str]
    size: tuple[Small, Small] | None
    """A terminal's columns and rows."""
    output_bytes: Count
    ending: Ending | None
    job: Job | None = None


class Processes(Struct, frozen=True):
    processes: list[Process]


class Entry(Struct, frozen=True, kw_only=True):
    name: Quoted
    type: FileType
    size: Count
    mode: Small
    modified: Annotated[float, Meta(ge=0, le=2**37)]
    link: QuotedPath | None = None
    """What a symbolic link holds."""


class Details(Entry, frozen=True, kw_only=True):
    path: QuotedPath
    owner: Label
    group: Label
    labels: dict[Quoted, QuotedPath]
    target: QuotedPath | None = None
    target_type: FileType | None = None
    """None also for a link that leads nowhere."""


class Listing(Struct, frozen=True):
    entries: list[Details]


class Change(Struct, frozen=True):
    kind: Literal["create", "write", "remove", "rename", "chmod"]
    path: QuotedPath
    """From the folder that is watched."""
    entry: Details | None = None


class Changes(Struct, frozen=True):
    changes: list[Change]


class Found(Struct, frozen=True):
    entry: Entry
    entries: list[Entry] = []
    last: Quoted = ""
    """Where a folder's next page begins, if it has one."""


class TreeEntry(Struct, frozen=True, array_like=True):
    """Snapshots are stored as these, so a field can only be added, at the end and with a default."""

    depth: Annotated[int, Meta(ge=0, lt=MAX_DEPTH)]
    name: Quoted
    type: Literal["file", "folder", "link", "twin"]
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    modified_ns: Annotated[int, Meta(ge=0)]
    size: Count
    target: QuotedPath
    twin: Small
    """Files with several names are numbered. A twin is a further name for the one with its number."""
    holes: Annotated[list[tuple[Count, Count]], Meta(max_length=MAX_HOLES)] = []
    """The offset and length of each hole of a sparse file. `size` does not count them."""


class TreePart(Struct, frozen=True):
    entries: list[TreeEntry] = []
    is_last: bool = False
    frozen_ms: Small = 0


class CpuTime(Struct, frozen=True):
    seconds: Annotated[float, Meta(ge=0, le=2**53)]


class Revision(Struct, frozen=True):
    has_manifest: bool


class Applied(Struct, frozen=True):
    conflicts: list[str]
    """The first of them, percent-encoded."""
    conflict_count: Count


class Names(Struct, frozen=True):
    names: list[Label]
