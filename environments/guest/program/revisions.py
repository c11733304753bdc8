"""Makes an environment's next revision from the one in use and a tree that Kimo sends.

The revision in use is only read. The next one is built in `<number>.part` from hard links, and appears
whole, by a rename. So each call can be cut off at any point, and repeated.

`manifests/<number>.json` says what was delivered into that revision. Its format is version 1:
`delivered` maps each percent-encoded path to its signature.
`conflicts` lists the paths at which the environment's own file was kept instead, and `own` those at which
its own file was the same as the delivered one. Kimo keeps a copy, which goes with the revision's snapshots.
"""

import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from . import files, intake
from .link import Link
from .linked_tree import LinkedTree
from .merge import Merge
from .wire import PIECE_BYTES, Refusal

FORMAT = 1
MOST_CONFLICTS_SENT = 100

_working = threading.Lock()


def describe(link: Link, revision: int) -> None:
    """Say whether it is known what was delivered into the revision."""
    link.send({"has_manifest": os.path.exists(_manifest_path(revision))})


def send_manifest(link: Link, revision: int) -> None:
    """Send the revision's manifest in pieces. An empty one ends them."""
    with open(_manifest_path(revision), "rb") as file:
        while piece := file.read(PIECE_BYTES):
            link.send({}, piece)
    link.send({})


def stage(link: Link, revision: int, name: str) -> None:
    """Receive a tree for that revision: "incoming" has the new files.

    To say what was last delivered, "manifest" has a manifest.json, or "base" has those files themselves.
    It appears whole, and is then never replaced, so that a call which comes late does no harm.
    """
    with _alone():
        link.wait_at_most(intake.SILENCE_S)
        link.send({})
        tree = intake.receive(link, _path(f"{revision}.part/draft"))
        os.sync()
        if not os.path.isdir(place := _path(f"{revision}.part/{name}")):
            os.rename(tree, place)
            os.sync()
    link.send({})


def apply(link: Link, current: int, revision: int, replace: bool, is_delivery: bool) -> None:
    """Make the revision, and send its conflicts. A restored snapshot is no delivery: it holds data too."""
    with _alone():
        if not os.path.isdir(_path(str(revision))):
            _build(current, revision, replace, is_delivery)
    conflicts = _read_manifest(_manifest_path(revision))["conflicts"] if is_delivery else []
    conflicts = [path for path in conflicts if "__pycache__/" not in path]
    link.send({"conflicts": conflicts[:MOST_CONFLICTS_SENT], "conflict_count": len(conflicts)})


def _build(current: int, revision: int, replace: bool, is_delivery: bool) -> None:
    part = _path(f"{revision}.part")
    with suppress(FileNotFoundError):
        files.remove_folder(part + b"/work")
    os.mkdir(part + b"/work")
    incoming = LinkedTree(part + b"/incoming", part + b"/work/incoming")
    if replace:
        manifest = _manifest(incoming.signatures()) if is_delivery else _staged_manifest(part)
        result = incoming
        result.folders[b""] = os.stat(_path(str(current)))
    else:
        is_known = os.path.exists(_manifest_path(current))
        last = _read_manifest(_manifest_path(current)) if is_known else _staged_manifest(part)
        result, delivered = LinkedTree(_path(str(current)), part + b"/work/result"), incoming.signatures()
        signatures = {unquote_to_bytes(path): each for path, each in last["delivered"].items()}
        conflicts, own = (set(map(unquote_to_bytes, last[name])) for name in ("conflicts", "own"))
        merge = Merge(result, incoming, delivered, signatures, conflicts, own)
        manifest = _manifest(delivered, merge.run(), merge.own)
    _write_manifest(revision, manifest, keeping=current)
    result.restore_folders()
    os.sync()
    os.rename(result.root, _path(str(revision)))
    os.sync()


def _manifest(
    delivered: dict[bytes, str], conflicts: Iterable[bytes] = (), own: Iterable[bytes] = ()
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "delivered": {quote(path): signature for path, signature in delivered.items()},
        "conflicts": sorted(map(quote, conflicts)),
        "own": sorted(map(quote, own)),
    }


def _staged_manifest(part: bytes) -> dict[str, Any]:
    """Return the manifest that Kimo has sent, or else that of the files which it has sent in its place."""
    if os.path.exists(sent := part + b"/manifest/manifest.json"):
        return _read_manifest(sent)
    return _manifest(LinkedTree(part + b"/base", part + b"/work/base").signatures())


def _read_manifest(path: bytes) -> dict[str, Any]:
    with open(path) as file:
        manifest = json.load(file)
    if manifest["format"] > FORMAT:
        raise Refusal("invalid", "Its files were last updated by a later version of Kimo.")
    return manifest


def _write_manifest(revision: int, manifest: dict[str, Any], *, keeping: int) -> None:
    os.makedirs(folder := _path("manifests"), exist_ok=True)
    for name in os.listdir(folder):
        if int(name.removesuffix(b".json")) < keeping:
            os.unlink(os.path.join(folder, name))
    with open(_manifest_path(revision), "w") as file:
        json.dump(manifest, file)


def _manifest_path(revision: int) -> bytes:
    return _path(f"manifests/{revision}.json")


def _path(name: str) -> bytes:
    return os.fsencode(os.path.join(os.environ["REVISIONS"], name))


@contextmanager
def _alone() -> Iterator[None]:
    if not _working.acquire(blocking=False):
        raise Refusal("conflict", "An earlier call is still at work.")
    try:
        yield
    finally:
        _working.release()
