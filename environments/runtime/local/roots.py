"""A built image as the root of a second sandbox, inside the first.

An image's programs and links are untrusted. So the first sandbox, which root may have made, only mounts the
image's folder, and gives up its rights before the second is made.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

IMAGE_FOLDER = "/kimo/image"
SHARED = ("/proc", "/dev", "/sys", "/tmp", "/etc/resolv.conf", "/etc/hosts")
MOST_ENTRIES = 1000


def arguments(root: Path, mounts: Collection[str], user: int, capabilities: Collection[str]) -> Iterator[str]:
    """For bubblewrap. `mounts` are the places that show what the first sandbox has there."""
    yield from ("--die-with-parent", "--unshare-user", "--uid", str(user), "--gid", str(user))
    yield from (
        "--cap-drop",
        "ALL",
        *(word for name in capabilities for word in ("--cap-add", f"CAP_{name}")),
    )
    places = [*SHARED, *mounts]
    yield from _show(root, PurePosixPath("/"), {PurePosixPath(place) for place in places})
    for place in places:
        yield from ("--dev-bind-try", place, place)
    yield from ("--remount-ro", "/", "--chdir", "/")


def _show(root: Path, folder: PurePosixPath, places: set[PurePosixPath]) -> Iterator[str]:
    """A folder with a mount beneath it is rebuilt entry by entry, so that no link is on the way there."""
    entries = list(os.scandir(root / folder.relative_to("/")))
    if len(entries) > MOST_ENTRIES:
        raise OSError(f"The image has more than {MOST_ENTRIES} entries in {folder}")
    for entry in entries:
        path = folder / entry.name
        if any(place.is_relative_to(path) for place in places):
            if path not in places and entry.is_dir(follow_symlinks=False):
                yield from ("--dir", str(path), *_show(root, path, places))
        elif entry.is_symlink():
            yield from ("--symlink", str(Path(entry).readlink()), str(path))
        else:
            yield from ("--ro-bind", f"{IMAGE_FOLDER}{path}", str(path))
