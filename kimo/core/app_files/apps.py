"""Turning a folder into the template definition of the app in it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kimo.core.app_files import definitions, documents, env_files
from kimo.core.app_files.definitions import CONTAINERFILES
from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.notes import NoteWriter
from kimo.core.app_files.text_files import DEFINITION_NAMES, find_file, read_text

DEFAULT_PORT = "8000"
STATIC_SERVER = "exec python3 -m http.server $PORT -b $HOST"
# The command that installs an app's packages, by the file that lists them.
INSTALLERS = {"requirements.txt": "pip install -r requirements.txt", "package.json": "npm install"}

Json = dict[str, Any]


class AppSource(NamedTuple):
    path: Path
    """The app's folder, or the file that defines the app."""
    name: str
    container: str = ""
    """What a stranger's files came in, "repository" or "archive". Nothing outside it is then read."""

    def confine(self, file: Path) -> Path:
        """Return the file, or raise InvalidFile if it is a link that leads out of the container."""
        if self.container and not file.resolve().is_relative_to(self.path.resolve()):
            raise InvalidFile(f"{file.name} is a link that leads out of the {self.container}.")
        return file


class PreparedApp(NamedTuple):
    document: documents.Document
    """The template's definition as the API takes it, except for the digests of `uploads`."""
    uploads: definitions.Uploads
    secret_env: dict[str, str]


def prepare(
    source: AppSource, overrides: Json, note: NoteWriter, secret_files: Iterable[Path] = ()
) -> PreparedApp:
    """Return the app's definition, the files to pack for it, and its secrets. Raise InvalidFile if invalid.

    The secrets come from the definition's `env_file` and then from `secret_files`, none of which is packed.
    """
    document = load_definition(source, overrides, note)
    secret_files = [*definitions.pop_env_files(document), *secret_files]
    secret_env = env_files.read_variables(secret_files, note)
    return PreparedApp(
        document, definitions.expand(document, secret_files, note, may_inline=False), secret_env
    )


def load_definition(source: AppSource, overrides: Json, note: NoteWriter) -> documents.Document:
    """Return the app's kimo.yaml, or else a definition inferred from its files, with defaults filled in."""
    if file := find_file(source.path, DEFINITION_NAMES) if source.path.is_dir() else source.path:
        document = documents.read_one(str(source.confine(file)), list_key="templates")
    else:
        document = documents.Document(source.name, source.path, _infer_fields(source, overrides, note), {})
    if source.container:
        document.boundary, document.boundary_name = source.path, source.container
    fields = document.fields
    fields |= overrides
    fields.setdefault("name", re.sub(r"[^a-z0-9]+", "-", source.name.lower()).strip("-")[:40].strip("-"))
    fields.setdefault("ports", [DEFAULT_PORT])
    if not fields.keys() & {"files", "archive", "context", "image"}:
        fields["context" if "containerfile" in fields else "files"] = "."
    # The deploy itself shows whether the app starts. A boot check would lack its secrets and its data.
    fields.setdefault("boot_check", False)
    return document


def _infer_fields(source: AppSource, overrides: Json, note: NoteWriter) -> Json:
    """Return the fields that a Containerfile, Procfile, package.json or index.html implies.

    Raise InvalidFile if none of them says how the app starts.
    """
    folder = source.path
    if containerfile := find_file(folder, CONTAINERFILES):
        exposed = re.search(r"(?im)^\s*EXPOSE\s+(\d+)", read_text(source.confine(containerfile)))
        note("Only what the app writes in $WORKSPACE lasts. Keep its data there.")
        return {"context": ".", "ports": [exposed[1] if exposed else DEFAULT_PORT]}
    setup = " && ".join(command for name, command in INSTALLERS.items() if (folder / name).is_file())
    fields = {"setup": setup} if setup else {}
    if "command" in overrides:
        return fields
    if (procfile := folder / "Procfile").is_file():
        if not (web := re.search(r"(?m)^\s*web\s*:\s*(\S.*)", read_text(source.confine(procfile)))):
            raise InvalidFile("The Procfile has no line that begins with `web:`.")
        return fields | {"command": web[1].strip()}
    if (folder / "package.json").is_file():
        return fields | {"command": "npm start"}
    if (folder / "index.html").is_file() and not setup:
        return {"command": STATIC_SERVER}
    option = "a command" if source.container == "archive" else "--command"
    raise InvalidFile(f"Nothing says how {source.name} starts. Give {option}, a kimo.yaml or a Dockerfile.")
