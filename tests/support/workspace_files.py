"""Reads the files that remain of a workload, in snapshots and on the shared volume."""

import io
import tarfile

from tests.support.api import Snapshot


def final_snapshot_of(session):
    return Snapshot(session.api, {"id": session["final_snapshot_id"]})


def snapshot_files(snapshot):
    """Download a snapshot, and return each file's content by its path."""
    response = snapshot.api.get(f"{snapshot.path}/tar")
    assert response.status_code == 200, response.text
    with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


def final_snapshot_files(session):
    return snapshot_files(final_snapshot_of(session))


def stored_workspaces(runtime):
    """Return the ids of the sessions that have a folder on the shared volume."""
    return {path.name for path in runtime.store.glob("sessions/v1/*")}
