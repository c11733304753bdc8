"""Snapshots of plain folders: the guest's own two ends, with no pod around them and nothing to freeze."""

import os
import stat
from contextlib import suppress

import msgspec
from django.core.files.storage import default_storage

from environments.catalog.models import Template
from environments.guest.program import restore_receiver
from environments.guest.program.capture import TreeSender
from environments.guest.replies import TreePart
from environments.snapshots import capture, lifecycle, restores
from environments.snapshots.models import Snapshot
from projects.models import Project
from tests.support.runtimes import advance_snapshot


class Wire(list):
    def send(self, head, data=b""):
        self.append((head, bytes(data)))

    def receive(self):
        return self.pop(0)

    async def capture(self):
        for head, data in self:
            yield msgspec.convert(head, TreePart), data


def captured(api, folder):
    """Returns it as `uploading`."""
    TreeSender(wire := Wire()).send_tree(os.fsencode(folder))
    wire.send({"is_last": True})
    template = Template.objects.get(pk=api.post("templates", json={"name": "plain"}).json()["id"])
    source = {
        "project": Project.objects.get(organization=template.organization),
        "source_id": "ses-x",
        "tier": 1,
    }
    snapshot = lifecycle.create(template, reason="", actor="test", **source)
    assert snapshot.transition_to(
        Snapshot.upload, reason="", actor="test", **capture.write_to_spool(snapshot, wire)
    )
    return snapshot


def advanced(snapshot):
    advance_snapshot(snapshot.pk)
    return Snapshot.objects.get(pk=snapshot.pk)


def saved(api, folder):
    snapshot = advanced(captured(api, folder))
    assert snapshot.state == "ready", snapshot.reason
    return snapshot


def restored(snapshot, folder):
    folder.mkdir(exist_ok=True)
    wire = Wire((msgspec.to_builtins(part), data) for part, data in restores.read_frames(snapshot))
    restore_receiver.fill_workspace(wire, os.fsencode(folder), b".draft")
    return description(folder)


def description(folder):
    found, first_names = {}, {}
    for path in sorted(folder.rglob("*")):
        status, name = path.lstat(), os.fsencode(path.relative_to(folder))
        content = os.fsencode(path.readlink()) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[name] = (
            stat.filemode(status.st_mode),
            status.st_mtime_ns,
            content,
            first_names.setdefault(status.st_ino, name),
        )
    return found


def stored_objects(folder="blocks"):
    """Each one's size, by its key, as the storage itself has them."""
    found = {}
    with suppress(FileNotFoundError):
        folders, files = default_storage.listdir(folder)
        found = {f"{folder}/{name}": default_storage.size(f"{folder}/{name}") for name in files}
        for name in folders:
            found |= stored_objects(f"{folder}/{name}")
    return found


def charged_bytes():
    return sum(snapshot.billed_bytes for snapshot in Snapshot.objects.all())
