"""Where a snapshot's files are read: its source's own pod, a helper pod, or a template's archive."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from environments.catalog import contexts
from environments.controller import guests
from environments.guest import bundle
from environments.runtime import current, seeds
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, MAIN, UPDATER
from environments.snapshots import archives, capture
from environments.snapshots.models import Snapshot
from kimo.core.errors import NotReady
from kimo.core.storage import objects, spool

HELPER_ROLES = (FILE_SERVER, UPDATER)
Origin = Snapshot.Origin


def find_pod(snapshot: Snapshot) -> Pod | None:
    """Return the pod to capture from now, or None. A helper will not do while a main pod could write."""
    pods = current.workloads().list(snapshot.source_id)
    if snapshot.origin == Origin.POD:
        own = (pod for pod in pods if pod.ref.role not in HELPER_ROLES and bundle.PORT.name in pod.ports)
        return next((pod for pod in own if not pod.ended_or_terminating), None)
    if app := _find_main_pod(pods):
        return app if snapshot.origin == Origin.POD_OR_STORE and app.is_running else None
    return next((pod for pod in pods if pod.ref.role in HELPER_ROLES and pod.is_running), None)


@contextmanager
def open_pod(snapshot: Snapshot, pod: Pod) -> Iterator[capture.TreeSource]:
    """Yield the pod's guest while nothing else writes. Raises NotReady if a main pod started meanwhile."""
    runtime = current.workloads()
    if pod.ref.role in HELPER_ROLES:
        yield guests.wait_for_helper(pod)
        if _find_main_pod(runtime.list(snapshot.source_id)):
            raise NotReady("Its app started while its files were being read.")
    else:
        # A session's guest always runs, and an environment's is started when it is first needed.
        address = guests.address_in(pod)
        contact = address if snapshot.origin == Origin.POD else guests.start(pod, known=address)
        with runtime.pause_services(pod):
            yield guests.get_client(pod.ref, contact)


@contextmanager
def open_archive(snapshot: Snapshot) -> Iterator[capture.TreeSource]:
    """Yield the files of the template's archive, with those of its `files` on top."""
    template, definition = snapshot.template, snapshot.template.definition
    stored = contexts.find(template.organization_id, definition.archive or "").earliest("pk")
    with spool.translate_os_errors(), spool.temporary_folder(f"{snapshot.pk}-archive") as folder:
        with (folder / "packed").open("wb") as file:
            file.writelines(objects.read_chunks(stored.key))
        room_bytes = capture.max_size_bytes(snapshot)
        archives.decompress(folder / "packed", folder / "plain", room_bytes, snapshot.check_lease)
        with (folder / "plain").open("rb") as plain:
            yield archives.ArchiveTree([plain, seeds.archive(definition.files)])


def _find_main_pod(pods: Sequence[Pod]) -> Pod | None:
    return next((pod for pod in pods if pod.ref.role == MAIN), None)
