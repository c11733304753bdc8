"""From a folder or a git URL to the definition of the app in it."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kimo.cli import definitions, documents, output
from kimo.cli.client import Json
from kimo.cli.documents import Document
from kimo.cli.errors import Failure
from kimo.cli.loose import read_text
from kimo.cli.templates import definition_in

GIT_URL = re.compile(r"(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")
DEFAULT_PORT = 8000
STATIC_SERVER = "exec python3 -m http.server $PORT -b $HOST"
# What installs an app's packages, by the file that lists them.
INSTALLERS = {"requirements.txt": "pip install -r requirements.txt", "package.json": "npm install"}


class Source(NamedTuple):
    path: Path
    """A folder, or the file that defines the app."""
    name: str
    is_clone: bool


@contextmanager
def fetched(source: str) -> Iterator[Source]:
    """Yield the folder or file that was named, or a temporary clone. A URL can end in #branch or #tag."""
    if not GIT_URL.fullmatch(source):
        if not (path := Path(source)).exists():
            raise Failure(f"{source} is neither a folder nor a git URL.")
        yield Source(path, (path if path.is_dir() else path.parent).resolve().name, is_clone=False)
        return
    url, _, branch = source.partition("#")
    with tempfile.TemporaryDirectory(prefix="kimo-") as folder:
        options = [
            "--quiet",
            "--depth=1",
            "--recurse-submodules",
            *([f"--branch={branch}"] if branch else []),
        ]
        if subprocess.run(["git", "clone", *options, "--", url, folder], stdout=2).returncode:
            raise Failure("git could not clone it.")
        # It has the URL with any password, and the repository could name it among the files to send.
        shutil.rmtree(history := Path(folder, ".git"))
        history.mkdir()  # This still marks the top, for .gitignore.
        yield Source(Path(folder), re.split(r"[/:]", url.rstrip("/"))[-1].removesuffix(".git"), is_clone=True)


def describe(source: Source, overrides: Json) -> Document:
    """Return the app's definition: its kimo.yaml, or else one that is inferred from its files."""
    if file := definition_in(source.path) if source.path.is_dir() else source.path:
        _refuse_link_out(source, file)
        document, *others = documents.read(str(file), under="templates")
        if others:
            raise others[0].failure("", "A deploy is of one app, and here a second begins.")
    else:
        document = Document(source.name, source.path, _inferred(source, overrides), {})
    document.boundary = source.path if source.is_clone else None
    fields = document.fields
    fields |= overrides
    fields.setdefault("name", re.sub(r"[^a-z0-9]+", "-", source.name.lower()).strip("-")[:40].strip("-"))
    fields.setdefault("ports", [str(DEFAULT_PORT)])
    if not fields.keys() & {"files", "archive", "context", "image"}:
        fields["context" if "containerfile" in fields else "files"] = "."
    # The deploy is the trial. A start on the side would lack the app's secrets and its data.
    fields.setdefault("boot_check", False)
    return document


def _inferred(source: Source, overrides: Json) -> Json:
    folder = source.path
    if containerfile := definitions.containerfile_in(folder):
        exposed = re.search(r"(?im)^\s*EXPOSE\s+(\d+)", _text(source, containerfile))
        output.note("Only what the app writes in $WORKSPACE lasts. Keep its data there.")
        return {"context": ".", "ports": [exposed[1] if exposed else str(DEFAULT_PORT)]}
    setup = " && ".join(command for name, command in INSTALLERS.items() if (folder / name).is_file())
    fields = {"setup": setup} if setup else {}
    if "command" in overrides:
        return fields
    if (procfile := folder / "Procfile").is_file():
        if not (web := re.search(r"(?m)^\s*web\s*:\s*(\S.*)", _text(source, procfile))):
            raise Failure("The Procfile has no line that begins with `web:`.")
        return fields | {"command": web[1].strip()}
    if (folder / "package.json").is_file():
        return fields | {"command": "npm start"}
    if (folder / "index.html").is_file() and not setup:
        return {"command": STATIC_SERVER}
    raise Failure(
        f"Nothing says how {source.name} starts. Give --command, or add a kimo.yaml or a Dockerfile."
    )


def _text(source: Source, file: Path) -> str:
    _refuse_link_out(source, file)
    return read_text(file)


def _refuse_link_out(source: Source, file: Path) -> None:
    """Raise an error if a repository, which may be a stranger's, would have a file of this machine read."""
    if source.is_clone and not file.resolve().is_relative_to(source.path.resolve()):
        raise Failure(f"{file.name} is a link that leads out of the repository.")
