"""After a restore, the volume may be newer or older than the rows. They follow it, and nothing is removed."""

from collections.abc import Collection, Iterator

from environments.kinds.workspaces.models import LIVE, UNKNOWN_FILES, Environment, Update, environments
from environments.runtime.storage import FIRST_REVISION
from kimo.core.scheduling.deadlines import due_soon


def follow(found: dict[str, list[str]], *, actor: str) -> Iterator[str]:
    """Yields what an operator should know."""
    for environment in environments().filter(LIVE):
        names = found.get(environment.pk, [])
        if environment.revision and not any(map(str.isdecimal, names)):
            yield f"The workspace of {environment.pk} is missing. It will begin again from its template."
        _follow(environment, names, actor)
    for owner_id in sorted(found.keys() - set(Environment.objects.values_list("pk", flat=True))):
        yield f"The workspace {owner_id} has no environment. It is left as it is."


def _follow(environment: Environment, names: Collection[str], actor: str) -> None:
    whole = {int(name) for name in names if name.isdecimal()}
    # Each update takes a new number, so the highest is in use, unless it is known to have failed.
    news = environment.last_revision + (0 if environment.receiving else 1)
    is_as_it_was = environment.revision in whole and max(whole) < news
    revision = environment.revision if is_as_it_was else max(whole, default=0)
    by = {"reason": "Kimo was restored from a backup", "actor": actor}
    if update := environment.receiving:
        update.transition_to(Update.finish if update.revision <= revision else Update.fail, **by)
        if update.state == Update.State.DONE and update.template_id:
            environment.update_if_current(
                template_id=update.template_id, started_template_id=update.template_id
            )
    if revision != environment.revision and environment.revision and environment.needs_pod:
        environment.transition_to(Environment.suspend, **by)
    if environment.revision and not revision:
        environment.update_if_current(snapshot_id="", delivered_snapshot_id="", manifest_id="")
    elif revision != environment.revision and max(revision, environment.revision) > FIRST_REVISION:
        environment.update_if_current(delivered_snapshot_id=UNKNOWN_FILES)
    last = max([environment.last_revision, *(int(name.removesuffix(".part")) for name in names)])
    if (revision, last, last) != (
        environment.revision,
        environment.last_revision,
        environment.pruned_revision,
    ):
        environment.update_if_current(
            revision=revision, last_revision=last, pruned_revision=last, due_at=due_soon()
        )
