"""A file's labels, which are kept as extended attributes. A file is given by its path or its descriptor."""

import os
from contextlib import suppress
from urllib.parse import quote, unquote_to_bytes

# E2B's prefix, under which programs written for it read and set a file's metadata by themselves.
PREFIX = "user.e2b."
# Files on volumes may have labels from earlier releases.
EARLIER_PREFIX = "user.kimo."
# Commands can set more than Kimo would, and labels beyond this are not read.
MAX_BYTES = 4096


def read(file: bytes | int) -> dict[str, str]:
    """Return the file's labels, with names and values percent-encoded. Unreadable ones are left out."""
    found, room = {}, MAX_BYTES
    for attribute in _list_attributes(file):
        with suppress(OSError):
            name, value = os.fsencode(attribute.split(".", 2)[2]), os.getxattr(file, attribute)
            if (size := len(name) + len(value) + 1) < room:
                found[quote(name)], room = quote(value), room - size
    return found


def replace(file: bytes | int, labels: dict[str, str]) -> None:
    """Replace all of the file's labels. Raises OSError if the disk cannot keep them."""
    for attribute in _list_attributes(file):
        os.removexattr(file, attribute)
    for name, value in labels.items():
        os.setxattr(file, PREFIX + name, value.encode())


def restore(descriptor: int, quoted: dict[str, str]) -> None:
    """Give a new file the labels that `read` has returned, as far as the disk can keep them."""
    for name, value in quoted.items():
        with suppress(OSError, ValueError, AttributeError):
            os.setxattr(descriptor, PREFIX.encode() + unquote_to_bytes(name), unquote_to_bytes(value))


def _list_attributes(file: bytes | int) -> list[str]:
    with suppress(OSError, AttributeError):  # Not every disk has extended attributes, nor every system.
        return sorted(name for name in os.listxattr(file) if name.startswith((PREFIX, EARLIER_PREFIX)))
    return []
