"""Finds the volumes that are mounted in this pod. Each has a variable that names its folder."""

import json
import os
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from .wire import CallError, JsonObject


def list_mounted() -> dict[str, JsonObject]:
    """Return each volume's `size_mib`, and the other `paths` at which it is mounted, by its variable."""
    return json.loads(os.environ.get("KIMO_MOUNTS", "{}"))


def resolve(root: str, path: str) -> bytes:
    """Return the real path of a quoted path in the volume with that variable. It must stay in the volume."""
    if root not in list_mounted():
        raise CallError("invalid", "The volume is not mounted here.")
    top = os.path.realpath(os.environb[root.encode()])
    full_path = os.path.realpath(os.path.join(top, unquote_to_bytes(path)))
    if not (full_path + b"/").startswith(top + b"/"):
        raise CallError("invalid", "A link leads out of the volume.")
    return full_path


def identify_roots() -> set[tuple[int, int]]:
    """Return the device and inode of each volume's top folder, at which a walk of the workspace must stop."""
    found = set()
    for root, volume in list_mounted().items():
        # In gVisor, each mount of one folder is another device.
        for path in (os.environ[root], *filter(os.path.ismount, volume["paths"])):
            with suppress(OSError):
                status = os.stat(path)
                found.add((status.st_dev, status.st_ino))
    return found
