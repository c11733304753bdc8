"""Makes an environment's next revision from the one in use and a tree that Kimo sends.

The revision in use is only read. The next one is built in `<number>.part` from hard links, and appears
whole, by a rename. So each call can be cut off at any point, and repeated.

`manifests/<number>.json` says what was delivered into that revision. Its format is version 1:
`delivered` maps each percent-encoded path to its signature, or is null if that is not known.
`conflicts` lists the paths at which the environment's own file was kept instead, and `own` those at which
its own file was the same as the delivered one.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from . import files, intake
from .link import Link
from .linked_tree import LinkedTree
from .merge import Merge
from .wire import Refusal

FORMAT = 1
MOST_CONFLICTS_SENT = 100

_working = threading.Lock()


def describe(link: Link, revision: int) -> None:
    """Say whether it is known what was delivered into the revision."""
    link.send({"has_manifest": _read_manifest(revision)["delivered"] is not None})


def stage(link: Link, revision: int, name: str) -> None:
    """Receive a tree for that revision: "incoming" to deliver, or "base" in the place of a manifest.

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
    conflicts = [path for path in _read_manifest(revision)["conflicts"] if "__pycache__/" not in path]
    link.send({"conflicts": conflicts[:MOST_CONFLICTS_SENT], "conflict_count": len(conflicts)})


def _build(current: int, revision: int, replace: bool, is_delivery: bool) -> None:
    part = _path(f"{revision}.part")
    with suppress(FileNotFoundError):
        files.remove_folder(part + b"/work")
    os.mkdir(part + b"/work")
    incoming = LinkedTree(part + b"/incoming", part + b"/work/incoming")
    delivered, conflicts = incoming.signatures() if is_delivery else {}, set[bytes]()
    own = set() if is_delivery else set(map(unquote_to_bytes, _read_manifest(current)["own"]))
    if replace:
        result = incoming
        result.folders[b""] = os.stat(_path(str(current)))
    else:
        result = LinkedTree(_path(str(current)), part + b"/work/result")
        merge = Merge(result, incoming, delivered, *_last_delivery(current, part))
        conflicts, own = merge.run(), merge.own
    manifest = {
        "format": FORMAT,
        "delivered": {quote(path): each for path, each in delivered.items()} if is_delivery else None,
        "conflicts": sorted(map(quote, conflicts)),
        "own": sorted(map(quote, own)),
    }
    _write_manifest(revision, manifest, keeping=current)
    result.restore_folders()
    os.sync()
    os.rename(result.root, _path(str(revision)))
    os.sync()


def _last_delivery(current: int, part: bytes) -> tuple[dict[bytes, str], set[bytes], set[bytes]]:
    """Return the signatures of what was last delivered, and its manifest's `conflicts` and `own`."""
    manifest = _read_manifest(current)
    conflicts, own = (set(map(unquote_to_bytes, manifest[name])) for name in ("conflicts", "own"))
    if manifest["delivered"] is None:
        return LinkedTree(part + b"/base", part + b"/work/base").signatures(), conflicts, own
    signatures = {unquote_to_bytes(path): each for path, each in manifest["delivered"].items()}
    return signatures, conflicts, own


def _read_manifest(revision: int) -> dict[str, Any]:
    try:
        with open(_path(f"manifests/{revision}.json")) as file:
            manifest = json.load(file)
    except FileNotFoundError:
        return {"delivered": None, "conflicts": [], "own": []}
    if manifest["format"] > FORMAT:
        raise Refusal("invalid", "Its files were last updated by a later version of Kimo.")
    return manifest


def _write_manifest(revision: int, manifest: dict[str, Any], *, keeping: int) -> None:
    os.makedirs(folder := _path("manifests"), exist_ok=True)
    for name in os.listdir(folder):
        if int(name.removesuffix(b".json")) < keeping:
            os.unlink(os.path.join(folder, name))
    with open(_path(f"manifests/{revision}.json"), "w") as file:
        json.dump(manifest, file)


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
