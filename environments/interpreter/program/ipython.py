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
from contextlib import suppress
from typing import Any

OPTIONS = (
    "--InteractiveShell.display_page=True",  # The answer to `name?` is a result.
    "--InteractiveShell.cache_size=0",  # `Out` would keep every result in memory.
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


def _wait_for_piped_output() -> None:
    """Wait briefly until ipykernel has read what child processes wrote, which would else miss its cell."""
    with suppress(OSError):
        for _ in range(500):
            is_read = not any(any(fcntl.ioctl(each, termios.FIONREAD, bytes(4))) for each in (1, 2))
            time.sleep(0.002)
            if is_read:
                return
