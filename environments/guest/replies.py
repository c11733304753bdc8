"""The replies of a guest. Their values are bounded, since a workload may have replaced its guest.

Their field names are part of the protocol.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from environments.guest.program.labels import MAX_BYTES as MAX_LABELS
from environments.guest.program.wire import MAX_DEPTH, MAX_HOLES

Uint62 = Annotated[int, Meta(ge=0, lt=2**62)]
Uint32 = Annotated[int, Meta(ge=0, lt=2**32)]
Uint31 = Annotated[int, Meta(ge=0, lt=2**31)]
ShortName = Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,32}\Z")]
QuotedName = Annotated[str, Meta(pattern=r"\A[\x21-\x7e]{0,765}\Z")]
QuotedPath = Annotated[str, Meta(pattern=r"\A[\x21-\x7e]{0,12285}\Z")]
FileType = Literal["file", "folder", "link", "other"]


class StatusReply(Struct, frozen=True):
    """The error fields that any reply may have. A bare acknowledgement leaves them empty."""

    error: str = ""
    message: str = ""


class HelloReply(Struct, frozen=True):
    boot: ShortName


class Ending(Struct, frozen=True):
    """How a process has ended. `cause` is empty if it exited by itself."""

    cause: Literal["", "timeout", "oom", "start_error"]
    exit_code: Uint31 | None = None
    message: str = ""


class ReadReply(Struct, frozen=True):
    spans: tuple[tuple[Uint62, Uint62], tuple[Uint62, Uint62]]
    """The stream offset and length of the stdout, and of the stderr, that the frame's data holds."""
    truncated: bool
    ending: Ending | None


class OutputChunk(Struct, frozen=True):
    offset: int
    data: bytes


class ProcessOutput(Struct, frozen=True):
    stdout: OutputChunk
    stderr: OutputChunk
    truncated: bool
    ending: Ending | None
    """Set only along with the last of the output."""


class Job(Struct, frozen=True):
    """The request for a process that Kimo has no row for. The guest stores it, and only sends it back."""

    env: dict[str, str]
    cwd: str
    tag: str


class ProcessInfo(Struct, frozen=True):
    id: ShortName
    pid: Uint31 | None
    argv: list[str]
    size: tuple[Uint31, Uint31] | None
    """A terminal's columns and rows."""
    output_bytes: Uint62
    ending: Ending | None
    job: Job | None = None


class ProcessPage(Struct, frozen=True):
    items: list[ProcessInfo] = field(name="processes")


class FileEntry(Struct, frozen=True, kw_only=True):
    name: QuotedName
    type: FileType
    size: Uint62
    mode: Uint31
    modified: Annotated[float, Meta(ge=0, le=2**37)]
    link: QuotedPath | None = None
    """A symlink's target, as it was written."""


class FileDetails(FileEntry, frozen=True, kw_only=True):
    path: QuotedPath
    owner: QuotedName
    group: QuotedName
    labels: dict[QuotedName, QuotedPath]
    target: QuotedPath | None = None
    target_type: FileType | None = None
    """The type of a symlink's resolved `target`. None for a broken symlink, and for other entries."""


class FilePage(Struct, frozen=True):
    items: list[FileDetails] = field(name="entries")


class FileChange(Struct, frozen=True):
    kind: Literal["create", "write", "remove", "rename", "chmod"]
    path: QuotedPath
    """Relative to the watched folder."""
    entry: FileDetails | None = None


class ChangePage(Struct, frozen=True):
    items: list[FileChange] = field(name="changes")


class FileReply(Struct, frozen=True):
    """The entry that a file call has acted on, with one page of `entries` if a folder was read."""

    entry: FileEntry
    entries: list[FileEntry] = []
    last: QuotedName = ""
    """The cursor for a folder's next page, or empty if this is the last page."""


class TreeEntry(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One entry of a tree. Snapshots store these, so a field can only be added, last and with a default."""

    depth: Annotated[int, Meta(ge=0, lt=MAX_DEPTH)]
    name: QuotedName
    type: Literal["file", "folder", "link", "twin"]
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    modified_ns: Annotated[int, Meta(ge=0)]
    size: Uint62
    target: QuotedPath
    link_number: Uint31
    """A number for a file with several names, or 0. The type "twin" is a hard link to the file with it."""
    holes: Annotated[list[tuple[Uint62, Uint62]], Meta(max_length=MAX_HOLES)] = []
    """The offset and length of each hole of a sparse file. `size` does not count them."""
    owner: tuple[Uint32, Uint32] | None = None
    """The user and group ids, unless the entry belongs to the pod's default user."""
    labels: Annotated[dict[QuotedName, QuotedPath], Meta(max_length=MAX_LABELS)] = {}


class TreePart(Struct, frozen=True):
    entries: list[TreeEntry] = []
    is_last: bool = False
    frozen_ms: Uint31 = 0


class CpuTimeReply(Struct, frozen=True):
    seconds: Annotated[float, Meta(ge=0, le=2**53)]


class RevisionReply(Struct, frozen=True):
    has_manifest: bool


class ApplyReply(Struct, frozen=True):
    conflicts: list[str]
    """The first few paths, percent-encoded."""
    conflict_count: Uint62


class SizesReply(Struct, frozen=True):
    sizes: list[int]
