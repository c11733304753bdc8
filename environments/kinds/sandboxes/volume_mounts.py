"""Which volumes a session mounts, and where."""

from environments.catalog.definition import Definition
from environments.kinds.sandboxes.models import Session
from environments.kinds.sandboxes.pods import helper_user, workspace_alias
from environments.runtime.spec import VOLUME_FOLDER
from environments.volumes import lifecycle as volumes
from environments.volumes import mounts
from environments.volumes.models import Volume
from kimo.core.errors import Invalid
from projects.models import Project


def resolve(
    project: Project, definition: Definition, volume_id: str | None, given: dict[str, str]
) -> dict[str, object]:
    """Return a new session's `volume` and `volume_mounts`, with ids for names. Raises Invalid if unusable."""
    if volume_id and VOLUME_FOLDER in given:
        raise Invalid.field("volume_mounts", f"{VOLUME_FOLDER} is taken by `volume_id`.")
    paths = [*given, *([VOLUME_FOLDER] if volume_id else [])]
    mounts.check_paths(paths, workspace_alias=workspace_alias(definition), has_image=definition.has_image)
    return {
        "volume": volumes.resolve(project, volume_id) if volume_id else None,
        "volume_mounts": {
            path: volumes.resolve(project, name, "volume_mounts").pk for path, name in given.items()
        },
    }


def attach(session: Session, actor: str) -> None:
    """Reserve all of the session's volumes for it. Raises InvalidTransition if one is not available."""
    # In one order, so that two sessions that want the same volumes cannot deadlock.
    for volume in Volume.objects.filter(pk__in=session.volumes_by_path.values()).order_by("pk"):
        volumes.attach(volume, session.pk, helper_user=helper_user(session.template), actor=actor)
