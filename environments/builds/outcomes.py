"""How a call of a build step can end. Any step can be interrupted, and then restarts or resumes."""

from typing import NamedTuple

import msgspec

from environments.catalog.models import BuildStep, PinnedImage
from kimo.core.db.state_machine import Columns


class StepResult(NamedTuple):
    detail: str
    columns: Columns = {}
    """Columns of the template to write together with the step's new state."""
    state: str = BuildStep.State.PASSED


class StepWaiting(Exception):
    """The step has not finished, and must be called again later. The message says what it waits for."""


class StepFailed(Exception):
    """The step has failed, and so has the build. The message tells the template's owner why."""


def image_columns(images: list[PinnedImage]) -> Columns:
    """Return the column values that store these as a template's images."""
    return {"stored_images": msgspec.to_builtins(images)}
