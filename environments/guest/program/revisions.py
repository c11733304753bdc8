"""The calls that build an environment's next revision from the current one and a tree that Kimo sends.

The current revision is only read. The next is built in `<number>.part` from hard links, and appears
atomically, by a rename. So each call can be interrupted at any point, and repeated.

The manifest `manifests/<number>.json` records what was delivered into a revision. In format 1, `delivered`
maps each percent-encoded path to its signature, and `conflicts` and `own` are as in the `merge` module.
Kimo keeps a copy of the manifest, which goes with the revision's snapshots.
"""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from . import files, restore_receiver, server
from .channel import Channel
from .linked_tree import LinkedTree
from .merge import DeliveryRecord, Merge
from .wire import CHUNK_BYTES, CallError

FORMAT = 1
MAX_CONFLICTS_SENT = 100
BUSY = "An earlier call is still running."

_revision_lock = threading.Lock()


def describe_revision(channel: Channel, revision: int) -> None:
    """Send whether the revision has a manifest of the files that were delivered into it."""
    channel.send({"has_manifest": os.path.exists(_manifest_path(revision))})


def send_manifest(channel: Channel, revision: int) -> None:
    """Send the revision's manifest file in chunks, and then an empty one to mark the end."""
    with open(_manifest_path(revision), "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            channel.send({}, chunk)
    channel.send({})


def stage(channel: Channel, revision: int, name: str) -> None:
    """Receive a tree into `<revision>.part/<name>`, for `apply` to use.

    "incoming" has the new files. For the last delivery, "manifest" has its manifest.json, or "base" its
    files. A tree appears atomically and is never replaced, so a call that comes late does no harm.
    """
    with server.acquire_or_raise(_revision_lock, CallError("conflict", BUSY)):
        channel.socket.settimeout(restore_receiver.RECEIVE_TIMEOUT_S)
        channel.send({})
        tree = restore_receiver.receive_tree(channel, _path(f"{revision}.part/draft"))
        os.sync()
        if not os.path.isdir(full_path := _path(f"{revision}.part/{name}")):
            os.rename(tree, full_path)
            os.sync()
    channel.send({})


def apply(channel: Channel, current: int, revision: int, replace: bool, is_delivery: bool) -> None:
    """Build `revision` from `current` and the staged trees, unless it exists, and send its conflicts.

    With `replace`, the incoming tree is taken as it is, with no merge. `is_delivery` is false for a
    restored snapshot, which holds the environment's own data too, and has no conflicts to report.
    """
    with server.acquire_or_raise(_revision_lock, CallError("conflict", BUSY)):
        if not os.path.isdir(_path(str(revision))):
            _build_revision(current, revision, replace, is_delivery)
    conflicts = _read_manifest(_manifest_path(revision))["conflicts"] if is_delivery else []
    conflicts = [path for path in conflicts if "__pycache__/" not in path]
    channel.send({"conflicts": conflicts[:MAX_CONFLICTS_SENT], "conflict_count": len(conflicts)})


def _build_revision(current: int, revision: int, replace: bool, is_delivery: bool) -> None:
    """Write `revision` and its manifest: the staged files, merged into a copy of `current` or alone."""
    part = _path(f"{revision}.part")
    with suppress(FileNotFoundError):
        files.remove_folder(part + b"/work")
    os.mkdir(part + b"/work")
    incoming = LinkedTree(part + b"/incoming", part + b"/work/incoming")
    if replace:
        manifest = _make_manifest(incoming.signatures()) if is_delivery else _load_staged_manifest(part)
        result = incoming
        result.folders[b""] = os.stat(_path(str(current)))
    else:
        has_manifest = os.path.exists(_manifest_path(current))
        last = _read_manifest(_manifest_path(current)) if has_manifest else _load_staged_manifest(part)
        result = LinkedTree(_path(str(current)), part + b"/work/result")
        signatures = {unquote_to_bytes(path): each for path, each in last["delivered"].items()}
        conflicts, own = (set(map(unquote_to_bytes, last[name])) for name in ("conflicts", "own"))
        manifest = _make_manifest(*Merge(result, incoming, DeliveryRecord(signatures, conflicts, own)).run())
    _write_manifest(revision, manifest, oldest_kept=current)
    result.restore_folders()
    os.sync()
    os.rename(result.root, _path(str(revision)))
    os.sync()


def _make_manifest(
    delivered: dict[bytes, str], conflicts: Iterable[bytes] = (), own: Iterable[bytes] = ()
) -> dict[str, Any]:
    """Return the JSON of a manifest, with its paths percent-encoded."""
    return {
        "format": FORMAT,
        "delivered": {quote(path): signature for path, signature in delivered.items()},
        "conflicts": sorted(map(quote, conflicts)),
        "own": sorted(map(quote, own)),
    }


def _load_staged_manifest(part: bytes) -> dict[str, Any]:
    """Return the manifest that Kimo has staged, or else compute one from the staged "base" files."""
    if os.path.exists(sent := part + b"/manifest/manifest.json"):
        return _read_manifest(sent)
    return _make_manifest(LinkedTree(part + b"/base", part + b"/work/base").signatures())


def _read_manifest(path: bytes) -> dict[str, Any]:
    """Return the manifest in that file. Raises if its format is newer than this code."""
    with open(path) as file:
        manifest = json.load(file)
    if manifest["format"] > FORMAT:
        raise CallError("invalid", "The environment's files were last updated by a later version of Kimo.")
    return manifest


def _write_manifest(revision: int, manifest: dict[str, Any], *, oldest_kept: int) -> None:
    """Write the revision's manifest, after deleting those of the revisions before `oldest_kept`."""
    os.makedirs(folder := _path("manifests"), exist_ok=True)
    for name in os.listdir(folder):
        if int(name.removesuffix(b".json")) < oldest_kept:
            os.unlink(os.path.join(folder, name))
    with open(_manifest_path(revision), "w") as file:
        json.dump(manifest, file)


def _manifest_path(revision: int) -> bytes:
    return _path(f"manifests/{revision}.json")


def _path(name: str) -> bytes:
    return os.fsencode(os.path.join(os.environ["REVISIONS"], name))
