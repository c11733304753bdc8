"""Starts ipykernel in the kernel's own process, set up for callers that are programs."""

from __future__ import annotations

import fcntl
import importlib.machinery
import json
import os
import site
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .frames import to_utf8

OPTIONS = (
    "--InteractiveShell.display_page=True",  # The answer to `name?` is a result.
    "--InteractiveShell.cache_size=0",  # `Out` would keep every result in memory.
    "--InteractiveShell.colors=nocolor",
    "--HistoryManager.enabled=False",
)

# What the variables of the running cell have replaced. None stands for a variable that was not set.
_replaced_env: dict[str, str | None] = {}


def main() -> None:
    """Run the kernel. The arguments are further folders of packages, and the connection file."""
    folders, connection_file = sys.argv[1:]
    del sys.path[0], sys.argv[1:]
    for folder in filter(None, folders.split(os.pathsep)):
        site.addsitedir(folder)
    _expect_user_packages()
    from ipykernel.kernelapp import IPKernelApp

    from . import formatters

    app: Any = IPKernelApp.instance()
    app.initialize(["-f", connection_file, *OPTIONS])
    formatters.register(app.shell)
    app.session.pack = partial(_pack_message, app.session.pack)
    app.shell.events.register("pre_run_cell", _show_images_inline)
    app.shell.events.register("post_execute", _wait_for_piped_output)
    app.start()


def set_cell_env(encoded: str) -> None:
    """Undo the last call, and set the variables of this JSON object."""
    for name, value in _replaced_env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    env = json.loads(encoded)
    _replaced_env.clear()
    _replaced_env.update({name: os.environ.get(name) for name in env})
    os.environ.update(env)


def _expect_user_packages() -> None:
    """Put the user's folder of packages on the path before it exists, so that a cell can install into it."""
    folder = site.getusersitepackages()
    if site.ENABLE_USER_SITE and folder not in sys.path:
        system = [index for index, each in enumerate(sys.path) if each in site.getsitepackages()]
        sys.path.insert(min(system, default=len(sys.path)), folder)
        # Python would otherwise remember that the folder is missing. This finder notices when it changes.
        loaders = (
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES),
        )
        sys.path_importer_cache[folder] = importlib.machinery.FileFinder(folder, *loaders)


def _pack_message(pack: Callable[[Any], bytes], content: Any) -> bytes:
    """Return a part of a message as JSON. `pack` fails on a lone surrogate, which would lose the message."""
    try:
        return pack(content)
    except UnicodeError:
        return to_utf8(json.dumps(content, ensure_ascii=False, default=str))


def _show_images_inline(cell: Any) -> None:
    """Have Pillow's `show()` give a result, where it would prefer a viewer for a desktop."""
    if ".show(" in cell.raw_cell:  # Other cells need not import Pillow.
        with suppress(ImportError, AttributeError):
            viewers = importlib.import_module("PIL.ImageShow")
            viewers.register(viewers.IPythonViewer(), 0)


def _wait_for_piped_output() -> None:
    """Wait briefly until ipykernel has read what child processes wrote, which would else miss its cell."""
    with suppress(OSError):
        for _ in range(500):
            is_read = not any(any(fcntl.ioctl(each, termios.FIONREAD, bytes(4))) for each in (1, 2))
            time.sleep(0.002)
            if is_read:
                return
