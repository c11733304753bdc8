"""Turning a folder or a git URL into the template definition of the app in it."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kimo.cli import documents, output
from kimo.cli.client import Json
from kimo.cli.definitions import CONTAINERFILES
from kimo.cli.errors import CliError
from kimo.cli.templates import DEFINITION_NAMES
from kimo.cli.text_files import find_file, read_text

GIT_URL = re.compile(r"(https?|ssh|git|file)://.+|[\w.-]+@[\w.-]+:.+")
DEFAULT_PORT = "8000"
STATIC_SERVER = "exec python3 -m http.server $PORT -b $HOST"
# The command that installs an app's packages, by the file that lists them.
INSTALLERS = {"requirements.txt": "pip install -r requirements.txt", "package.json": "npm install"}


class AppSource(NamedTuple):
    path: Path
    """The app's folder, or the file that defines the app."""
    name: str
    is_clone: bool

    def confine(self, file: Path) -> Path:
        """Return the file, or raise CliError if it links out of a clone, which may be a stranger's."""
        if self.is_clone and not file.resolve().is_relative_to(self.path.resolve()):
            raise CliError(f"{file.name} is a link that leads out of the repository.")
        return file


@contextmanager
def open_source(source: str) -> Iterator[AppSource]:
    """Yield a local folder or file, or a temporary clone of a git URL, which can end in #branch or #tag."""
    if not GIT_URL.fullmatch(source):
        if not (path := Path(source)).exists():
            raise CliError(f"{source} is neither a folder nor a git URL.")
        yield AppSource(path, (path if path.is_dir() else path.parent).resolve().name, is_clone=False)
        return
    url, _, branch = source.partition("#")
    options = ["--quiet", "--depth=1", "--recurse-submodules", *([f"--branch={branch}"] if branch else [])]
    with tempfile.TemporaryDirectory(prefix="kimo-") as folder:
        if subprocess.run(["git", "clone", *options, "--", url, folder], stdout=2).returncode:
            raise CliError("git could not clone the repository.")
        # .git has the URL with any password, and the repository could name .git among the files to send.
        shutil.rmtree(git_folder := Path(folder, ".git"))
        git_folder.mkdir()  # The search for .gitignore files stops at this marker.
        name = re.split(r"[/:]", url.rstrip("/"))[-1].removesuffix(".git")
        yield AppSource(Path(folder), name, is_clone=True)


def load_definition(source: AppSource, overrides: Json) -> documents.Document:
    """Return the app's kimo.yaml, or else a definition inferred from its files, with defaults filled in."""
    if file := find_file(source.path, DEFINITION_NAMES) if source.path.is_dir() else source.path:
        document = documents.read_one(str(source.confine(file)), list_key="templates")
    else:
        document = documents.Document(source.name, source.path, _infer_fields(source, overrides), {})
    document.boundary = source.path if source.is_clone else None
    fields = document.fields
    fields |= overrides
    fields.setdefault("name", re.sub(r"[^a-z0-9]+", "-", source.name.lower()).strip("-")[:40].strip("-"))
    fields.setdefault("ports", [DEFAULT_PORT])
    if not fields.keys() & {"files", "archive", "context", "image"}:
        fields["context" if "containerfile" in fields else "files"] = "."
    # The deploy itself shows whether the app starts. A boot check would lack its secrets and its data.
    fields.setdefault("boot_check", False)
    return document


def _infer_fields(source: AppSource, overrides: Json) -> Json:
    """Infer template fields from a Containerfile, Procfile, package.json or index.html, or raise CliError."""
    folder = source.path
    if containerfile := find_file(folder, CONTAINERFILES):
        exposed = re.search(r"(?im)^\s*EXPOSE\s+(\d+)", read_text(source.confine(containerfile)))
        output.note("Only what the app writes in $WORKSPACE lasts. Keep its data there.")
        return {"context": ".", "ports": [exposed[1] if exposed else DEFAULT_PORT]}
    setup = " && ".join(command for name, command in INSTALLERS.items() if (folder / name).is_file())
    fields = {"setup": setup} if setup else {}
    if "command" in overrides:
        return fields
    if (procfile := folder / "Procfile").is_file():
        if not (web := re.search(r"(?m)^\s*web\s*:\s*(\S.*)", read_text(source.confine(procfile)))):
            raise CliError("The Procfile has no line that begins with `web:`.")
        return fields | {"command": web[1].strip()}
    if (folder / "package.json").is_file():
        return fields | {"command": "npm start"}
    if (folder / "index.html").is_file() and not setup:
        return {"command": STATIC_SERVER}
    raise CliError(f"Nothing says how {source.name} starts. Give --command, a kimo.yaml or a Dockerfile.")
