"""Matches restored rows to the workspace volume, which may be newer or older. No files are removed."""

from collections.abc import Collection, Iterator

from environments.kinds.workspaces.models import LIVE, UNKNOWN_FILES, Environment, Update, environments
from environments.runtime.storage import FIRST_REVISION


def adopt_revisions(folders: dict[str, list[str]], *, actor: str) -> Iterator[str]:
    """Point each live environment at a revision that exists, and yield warnings for the operator.

    `folders` maps each environment id on the volume to the names of its revision folders.
    """
    for environment in environments().filter(LIVE):
        names = folders.get(environment.pk, [])
        if environment.revision and not any(map(str.isdecimal, names)):
            yield f"The workspace of {environment.pk} is missing. It will begin again from its template."
        _adopt_revision(environment, names, actor)
    for owner_id in sorted(folders.keys() - set(Environment.objects.values_list("pk", flat=True))):
        yield f"The workspace {owner_id} has no environment. It is left as it is."


def _adopt_revision(environment: Environment, names: Collection[str], actor: str) -> None:
    """Set the environment's revision from the folder `names` on the volume, and end an interrupted update.

    A running environment whose revision changes is suspended.
    """
    complete = {int(name) for name in names if name.isdecimal()}
    # Each update takes a new number, so the highest is in use, unless it is known to have failed.
    first_new = environment.last_revision + (0 if environment.copying_update else 1)
    is_unchanged = environment.revision in complete and max(complete) < first_new
    revision = environment.revision if is_unchanged else max(complete, default=0)
    attribution = {"reason": "Kimo was restored from a backup", "actor": actor}
    if update := environment.copying_update:
        update.transition_to(Update.finish if update.revision <= revision else Update.fail, **attribution)
        if update.state == Update.State.DONE and (template_id := update.template_id):
            environment.update_if_current(template_id=template_id, started_template_id=template_id)
    if revision != environment.revision and environment.revision and environment.needs_pod:
        environment.transition_to(Environment.suspend, **attribution)
    if environment.revision and not revision:
        environment.update_if_current(snapshot_id="", delivered_snapshot_id="", manifest_id="")
    elif revision != environment.revision and max(revision, environment.revision) > FIRST_REVISION:
        environment.update_if_current(delivered_snapshot_id=UNKNOWN_FILES)
    last = max([environment.last_revision, *(int(name.removesuffix(".part")) for name in names)])
    environment.update_if_changed(revision=revision, last_revision=last, pruned_revision=last)
