"""The pod's contexts. Each is a folder with its description and, once it has run a cell, its socket."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

DEFAULT = "default"
DEFAULT_LANGUAGE = "python"
MAX_CONTEXTS = 32
# The guest finds a run's processes by this variable. With a value of its own, a kernel outlives its runs.
MARKER_VARIABLE = "KIMO_PROCESS"


class ContextError(Exception):
    """A request for a context is not valid."""


class UnknownContext(ContextError):
    pass


class ContextSettings(NamedTuple):
    name: str
    language: str
    cwd: str


def default_name(language: str) -> str:
    """Return the name of the context that the language's cells run in if they name none."""
    return DEFAULT if language == DEFAULT_LANGUAGE else f"{DEFAULT}-{language}"


def default_language(name: str) -> str:
    """Return the language whose default context has that name, or "" for any other name."""
    first, _, rest = name.partition("-")
    return (rest or DEFAULT_LANGUAGE) if first == DEFAULT else ""


def workspace() -> str:
    return os.environ.get("WORKSPACE_ALIAS") or os.environ.get("WORKSPACE") or os.getcwd()


class ContextStore:
    def __init__(self, home: str) -> None:
        self.home = home

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other clients from using the store during the block."""
        with open(f"{self.home}/lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def folder(self, name: str) -> str:
        """Return the context's folder, whose name is short enough for the address of a socket in it."""
        return f"{self.home}/context-{hashlib.sha256(name.encode()).hexdigest()[:16]}"

    def list_all(self) -> list[ContextSettings]:
        """Return the contexts, oldest first."""
        with suppress(FileNotFoundError), open(f"{self.home}/contexts-v1.json") as file:
            return [ContextSettings(**each) for each in json.load(file)]
        return []

    def ensure(self, name: str, language: str, cwd: str) -> ContextSettings:
        """Return the context, and create it if need be. Raises ContextError if it has other settings."""
        cwd = cwd and os.path.normpath(os.path.join(workspace(), os.path.expanduser(cwd)))
        contexts = self.list_all()
        for found in contexts:
            if found.name == name:
                if language not in ("", found.language):
                    raise ContextError(f"The context {name} runs {found.language}, and not {language}.")
                if cwd not in ("", found.cwd):
                    raise ContextError(f"The context {name} has started in {found.cwd}. Use a new context.")
                return found
        if len(contexts) >= MAX_CONTEXTS:
            raise ContextError(f"There can be {MAX_CONTEXTS} contexts at once. Remove one first.")
        if cwd and not os.path.isdir(cwd):
            raise ContextError(f"There is no folder {cwd}.")
        created = ContextSettings(name, language or DEFAULT_LANGUAGE, cwd or workspace())
        self._save([*contexts, created])
        return created

    def stop(self, name: str) -> ContextSettings:
        """Kill the context's server and all that it has started, and return the context.

        Raises UnknownContext if there is none. A default context counts as there before its first cell.
        """
        found = next((each for each in self.list_all() if each.name == name), None)
        if not (found or default_language(name)):
            raise UnknownContext(f"There is no context {name}.")
        with suppress(FileNotFoundError):
            os.remove(f"{self.folder(name)}/server")
        kill_marked(self.folder(name))
        return found or ContextSettings(name, default_language(name), workspace())

    def remove(self, name: str) -> ContextSettings:
        """Stop the context as `stop` does, forget it, and return it."""
        removed = self.stop(name)
        self._save([each for each in self.list_all() if each.name != name])
        with suppress(OSError):
            for entry in os.scandir(self.folder(name)):
                os.remove(entry)
            os.rmdir(self.folder(name))
        return removed

    def _save(self, contexts: list[ContextSettings]) -> None:
        with open(draft := f"{self.home}/contexts.part", "w") as file:
            json.dump([each._asdict() for each in contexts], file)
        os.rename(draft, f"{self.home}/contexts-v1.json")


def kill_marked(marker: str) -> None:
    """Kill each process whose MARKER_VARIABLE has that value, until none is left."""
    entry = f"{MARKER_VARIABLE}={marker}\0".encode()
    for _ in range(100):
        is_any_left = False
        for pid in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as variables:
                if entry in variables.read():
                    os.kill(int(pid), signal.SIGKILL)
                    is_any_left = True
        if not is_any_left:
            return
        time.sleep(0.005)
