"""The messages between a meter and Kimo. Times are seconds since 1970, by Kimo's clock."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

PATH = "/api/v1/meter"
RESOURCES_PATH = f"{PATH}/resources"
MAX_INTERVALS = MAX_PODS = 1000
MAX_PROBLEM_CHARS = 1000

Timestamp = Annotated[float, Meta(ge=0, le=2**37)]
Cores = Annotated[float, Meta(ge=0, le=2**16)]
ByteCount = Annotated[int, Meta(ge=0, le=2**53)]
Name = Annotated[str, Meta(pattern=r"^[!-~]{1,253}\Z")]


class RunInterval(Struct, frozen=True):
    """A time throughout which a pod ran. Reports overlap, and repeat what Kimo has not acknowledged."""

    subject: Name
    generation: int
    since: Timestamp
    until: Timestamp


class MeterReport(Struct, frozen=True):
    format: Literal[1]
    node: Name
    last_poll_worked: bool = field(name="can_see")
    """Whether the meter's last poll of the pods worked. If not, Kimo counts the meter as silent."""
    intervals: Annotated[list[RunInterval], Meta(max_length=MAX_INTERVALS)] = field(name="sightings")
    problem: Annotated[str, Meta(max_length=MAX_PROBLEM_CHARS, pattern=r"^[ -~]*\Z")] = ""
    """Why the last poll failed, for the operator."""


class Receipt(Struct, frozen=True):
    """Kimo's acknowledgement of a report. Its times let the meter work out its clock's offset."""

    received_at: float
    answered_at: float


class PodFigures(Struct, frozen=True):
    """What a pod uses now. The fields are those of `PodUsage`, with limits."""

    owner_id: Name
    generation: int
    cpu: Cores | None
    memory_bytes: ByteCount | None
    disk_bytes: ByteCount | None


class ResourceReport(Struct, frozen=True):
    """One sample of a node's pods. It has no part in billing, and is not sent again if it is lost."""

    format: Literal[1]
    pods: Annotated[list[PodFigures], Meta(max_length=MAX_PODS)]
