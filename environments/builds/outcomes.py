"""How a look at a step can end. Any step can be cut off, and is then begun again or taken further."""

from typing import NamedTuple

import msgspec

from environments.catalog.models import Image, Step
from kimo.core.db.state_machine import Columns


class Done(NamedTuple):
    detail: str
    columns: Columns = {}
    """Written together with the step's new state."""
    state: str = Step.State.PASSED


class Waiting(Exception):
    """With what it waits for."""


class Failed(Exception):
    """With the cause, for the template's owner."""


def with_images(images: list[Image]) -> Columns:
    return {"stored_images": msgspec.to_builtins(images)}
