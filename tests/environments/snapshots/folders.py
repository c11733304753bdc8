"""Helpers that snapshot and restore plain folders with the guest's own code, and with no pod."""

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


class FakeChannel(list):
    def send(self, head, data=b""):
        self.append((head, bytes(data)))

    def receive(self):
        return self.pop(0)

    async def capture(self):
        for head, data in self:
            yield msgspec.convert(head, TreePart), data


def capture_folder(api, folder):
    """Capture `folder` into the spool, and return its snapshot in the state `uploading`."""
    TreeSender(channel := FakeChannel()).send_tree(os.fsencode(folder))
    channel.send({"is_last": True})
    template = Template.objects.get(pk=api.post("templates", json={"name": "plain"}).json()["id"])
    source = {
        "project": Project.objects.get(organization=template.organization),
        "source_id": "ses-x",
        "tier": 1,
    }
    snapshot = lifecycle.create(template, reason="", actor="test", **source)
    assert snapshot.transition_to(
        Snapshot.upload, reason="", actor="test", **capture.write_to_spool(snapshot, channel)
    )
    return snapshot


def advance_and_reload(snapshot):
    advance_snapshot(snapshot.pk)
    return Snapshot.objects.get(pk=snapshot.pk)


def snapshot_folder(api, folder):
    snapshot = advance_and_reload(capture_folder(api, folder))
    assert snapshot.state == "ready", snapshot.reason
    return snapshot


def restore_and_describe(snapshot, folder):
    folder.mkdir(exist_ok=True)
    channel = FakeChannel((msgspec.to_builtins(part), data) for part, data in restores.read_frames(snapshot))
    restore_receiver.fill_workspace(channel, os.fsencode(folder), b".draft")
    return describe_folder(folder)


def describe_folder(folder):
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
    """Return the size of each object under `folder` by its key, read from the storage itself."""
    found = {}
    with suppress(FileNotFoundError):
        folders, files = default_storage.listdir(folder)
        found = {f"{folder}/{name}": default_storage.size(f"{folder}/{name}") for name in files}
        for name in folders:
            found |= stored_objects(f"{folder}/{name}")
    return found


def charged_bytes():
    return sum(snapshot.billed_bytes for snapshot in Snapshot.objects.all())
