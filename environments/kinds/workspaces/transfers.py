"""The porter's calls to an update's helper pod. Each can be interrupted and repeated.

The helper takes one call at a time and rejects a second caller, so no lease is needed.
"""

import asyncio
import zlib
from collections.abc import Iterable

from environments.catalog.models import Template
from environments.controller import guests
from environments.guest.client import TREE_WAIT_S, Guest
from environments.kinds.workspaces import updates
from environments.kinds.workspaces.models import Environment, Manifest, Update, environments
from environments.runtime import current, seeds
from environments.runtime.spec import UPDATER, PodRef
from environments.snapshots import archives, restores
from environments.snapshots import lifecycle as snapshots
from kimo.core.db.connections import release_connection
from kimo.core.errors import InvalidTransition, KimoError, Unavailable

ACTOR = "porter"


def run_step(update_id: str, actor: str) -> None:
    """Run the update's current step in its helper pod, if that is running. An error fails the update."""
    environment = environments().filter(last_update=update_id).first()
    if not (environment and (update := environment.copying_update) and updates.has_files_to_send(update)):
        return
    ref = PodRef(environment.owner, UPDATER, update.revision)
    for pod in current.workloads().list(environment.pk):
        if pod.ref == ref and pod.is_running:
            try:
                with restores.transfers.acquire(environment.organization_id):
                    _stage_or_apply(environment, update, guests.wait_for_helper(pod))
            except InvalidTransition:
                pass  # The helper pod is busy with another porter's call.
            except Unavailable:
                raise
            except KimoError as error:
                updates.fail(environment, update, f"The copy failed. {error.message}", ACTOR)


def _stage_or_apply(environment: Environment, update: Update, helper: Guest) -> None:
    """Send the files to the helper and stop the app (STAGE), or build and commit the revision (APPLY)."""
    update.refresh_from_db()  # The wait for a slot may have been long.
    if update.state != Update.State.COPYING:
        return
    if update.step == Update.Step.STAGE:
        _stage(helper, update, "incoming", _files_of(update.template, update.snapshot_id))
        if not update.is_delivery and (restored := snapshots.find(update.snapshot_id)):
            _stage_last_delivery(helper, update, restored.manifest_id, restored.template)
        elif not (update.replace or asyncio.run(helper.has_manifest(environment.revision))):
            _stage_last_delivery(helper, update, environment.manifest_id, environment.started_template)
        updates.stop_app(environment, update, ACTOR)
    elif update.step == Update.Step.APPLY:
        release_connection()
        options = {"replace": update.replace, "is_delivery": update.is_delivery}
        applied = asyncio.run(helper.apply(environment.revision, update.revision, **options))
        content = zlib.compress(asyncio.run(helper.read_manifest(update.revision)))
        Manifest.objects.bulk_create([Manifest(id=update.pk, content=content)], ignore_conflicts=True)
        updates.commit(environment, update, applied, ACTOR)


def _stage_last_delivery(helper: Guest, update: Update, manifest_id: str, template: Template) -> None:
    """Send the helper what was last delivered: that manifest, or if there is none, the template's files."""
    if manifest := Manifest.objects.filter(pk=manifest_id).first():
        packed = seeds.archive({"manifest.json": zlib.decompress(manifest.content).decode()})
        _stage(helper, update, "manifest", archives.ArchiveTree([packed]).frames())
    else:
        _stage(helper, update, "base", _files_of(template, ""))


def _stage(helper: Guest, update: Update, name: str, frames: Iterable[restores.Frame]) -> None:
    """Send a file tree to the helper pod, which stores it as `name` for the update's revision."""
    restores.send_tree(
        helper, {"call": "stage", "revision": update.revision, "name": name}, frames, TREE_WAIT_S
    )


def _files_of(template: Template | None, snapshot_id: str) -> Iterable[restores.Frame]:
    """Return frames of the snapshot's files, or with no snapshot id, of the template's starting files."""
    if template and not snapshot_id:
        if not template.starting_snapshot_id:
            return archives.ArchiveTree([seeds.archive(template.definition.files)]).frames()
        snapshot_id = template.starting_snapshot_id
    return restores.read_frames(snapshots.find(snapshot_id))
