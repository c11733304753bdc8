"""What is left of a workload's files."""

import io
import tarfile

from tests.support.api import Snapshot


def final_of(session):
    return Snapshot(session.api, {"id": session["final_snapshot_id"]})


def files_of(snapshot):
    """Returns the content of each file, from its download."""
    answer = snapshot.api.get(f"{snapshot.path}/tar")
    assert answer.status_code == 200, answer.text
    with tarfile.open(fileobj=io.BytesIO(answer.content)) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


def kept_files(session):
    return files_of(final_of(session))


def stored_workspaces(runtime):
    """Returns the ids of the sessions that have a folder on the shared volume."""
    return {path.name for path in runtime.store.glob("sessions/v1/*")}
