"""What a template's file can say and the API cannot: paths on this machine, and two short forms."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kimo.cli import loose
from kimo.cli.documents import Document

CONTAINERFILES = ("Containerfile", "Dockerfile")
MAX_FILES_BYTES = 512 * 2**10
MAX_FILES = 1000
UNWANTED = {".git", "__pycache__", ".DS_Store"}


def expand(document: Document) -> Path | None:
    """Makes its fields those of a request. Returns the context that is still to be sent, if there is one."""
    fields = document.fields
    if isinstance(ports := fields.get("ports"), str | list):
        listed = ports.replace(",", " ").split() if isinstance(ports, str) else ports
        fields["ports"] = [{"port": port} if isinstance(port, str) else port for port in listed]
    if isinstance(fields.get("env"), list):
        fields["env"] = _variables(document)
    if isinstance(fields.get("files"), str | list):
        fields["files"] = _files(document)
    context = None
    if isinstance(given := fields.get("context"), str) and not given.lower().startswith("sha256:"):
        context = _path(document, "context", given)
    if isinstance(given := fields.get("containerfile"), str) and not _is_its_text(given):
        fields["containerfile"] = _text(document, "containerfile", _path(document, "containerfile", given))
    elif context and not given:
        found = next((context / name for name in CONTAINERFILES if (context / name).is_file()), None)
        if not found:
            raise document.failure(
                "context", "It has no Containerfile or Dockerfile. Give a `containerfile`."
            )
        fields["containerfile"] = _text(document, "context", found)
    return context


def _is_its_text(containerfile: str) -> bool:
    return "\n" in containerfile or containerfile.upper().startswith("FROM ")


def _variables(document: Document) -> dict[str, str]:
    """As Compose writes them."""
    variables: dict[str, str] = {}
    for index, pair in enumerate(document.fields["env"]):
        if not (isinstance(pair, str) and "=" in pair):
            raise document.failure(f"env.{index}", "Write NAME=value, or with no dash, `NAME: value`.")
        name, _, value = pair.partition("=")
        if name in variables:
            raise document.failure(f"env.{index}", f"{name} is given twice.")
        variables[name] = value
    return variables


def _files(document: Document) -> dict[str, str]:
    files, room = dict[str, str](), MAX_FILES_BYTES
    for field, name, path in _listed_files(document):
        room -= path.stat().st_size
        if room < 0 or len(files) >= MAX_FILES:
            limits = f"{MAX_FILES:,} files and {MAX_FILES_BYTES // 2**10} KiB"
            raise document.failure(field, f"{path} is past the limit of {limits}. Use a `context`.")
        try:
            files[name] = path.read_bytes().decode()
        except UnicodeDecodeError:
            raise document.failure(
                field, f"{path} is not UTF-8 text. Other files need a `context`."
            ) from None
    return files


def _listed_files(document: Document) -> Iterator[tuple[str, str, Path]]:
    """Each under its own name. A folder that stands alone is the workspace itself."""
    given = document.fields["files"]
    for index, each in enumerate([given] if isinstance(given, str) else given):
        top = _path(document, field := "files" if each is given else f"files.{index}", each)
        if not top.is_dir():
            yield field, _inner_name(document, top), top
        for path in sorted(filter(Path.is_file, top.rglob("*"))):
            if not UNWANTED & {*(inner := path.relative_to(top)).parts}:
                yield field, Path("" if each is given else _inner_name(document, top), inner).as_posix(), path


def _inner_name(document: Document, path: Path) -> str:
    is_below = path.is_relative_to(document.folder) and ".." not in path.relative_to(document.folder).parts
    return path.relative_to(document.folder).as_posix() if is_below else path.name


def _path(document: Document, field: str, given: Any) -> Path:
    if not isinstance(given, str):
        raise document.failure(field, "Must be a path. To give text, write `name: text`, with no dash.")
    path = document.folder / given.replace("\\", "/")
    if not (path.is_file() or path.is_dir()):
        raise document.failure(field, f"There is no file or folder {str(path)[:200]}.")
    return path


def _text(document: Document, field: str, path: Path) -> str:
    try:
        return loose.decoded(path.read_bytes())
    except loose.Fault as fault:
        raise document.failure(field, f"{path}, line {fault.line}: {fault.cause}") from None
