"""What a meter and Kimo say to each other. Times are seconds since 1970, by Kimo's clock."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

PATH = "/api/v1/meter"
MOST_SIGHTINGS = 1000

Moment = Annotated[float, Meta(ge=0, le=2**37)]
Name = Annotated[str, Meta(pattern=r"^[!-~]{1,253}\Z")]


class Sighting(Struct, frozen=True):
    """A pod ran for all of this time. A later one repeats an earlier one's end, so any may be lost."""

    subject: Name
    generation: int
    since: Moment
    until: Moment


class Report(Struct, frozen=True):
    format: Literal[1]
    node: Name
    can_see: bool
    """Whether its last look worked. If not, the meter is as good as silent."""
    sightings: Annotated[list[Sighting], Meta(max_length=MOST_SIGHTINGS)]


class Receipt(Struct, frozen=True):
    received_at: float
    answered_at: float
