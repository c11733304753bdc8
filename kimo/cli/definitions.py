"""What a template's file can say and the API cannot: paths on this machine, and two short forms."""

from pathlib import Path
from typing import Any

from kimo.cli import ignoring, loose
from kimo.cli.contexts import Members
from kimo.cli.documents import Document

CONTAINERFILES = ("Containerfile", "Dockerfile")
MAX_FILES_BYTES = 512 * 2**10
MAX_FILES = 1000

Uploads = dict[str, Members | Path]
"""The archives that are still to be sent, by the field that will hold their digest."""


def take_env_files(document: Document) -> list[Path]:
    """Remove `env_file` from the document, and return the paths that it named."""
    given = document.fields.pop("env_file", None) or []
    return [_path(document, "env_file", each) for each in (given if isinstance(given, list) else [given])]


def expand(document: Document, secrets: list[Path], *, may_inline: bool = True) -> Uploads:
    """Turn the document's fields into those of a request, and return what has to be uploaded first.

    The files in `secrets` are left out of any folder. Small text files go in the request if `may_inline`.
    """
    fields, uploads = document.fields, Uploads()
    if isinstance(ports := fields.get("ports"), str | list):
        listed = ports.replace(",", " ").split() if isinstance(ports, str) else ports
        fields["ports"] = [{"port": port} if isinstance(port, str) else port for port in listed]
    if isinstance(fields.get("env"), list):
        fields["env"] = _variables(document)
    context = None
    if isinstance(given := fields.get("context"), str) and not given.lower().startswith("sha256:"):
        context = _path(document, "context", given)
        uploads["context"] = _members(context, secrets) if context.is_dir() else context
    if isinstance(given := fields.get("containerfile"), str) and not _is_its_text(given):
        fields["containerfile"] = _text(document, "containerfile", given)
    elif context and not given:
        if not (found := containerfile_in(context)):
            raise document.failure(
                "context", "It has no Containerfile or Dockerfile. Give a `containerfile`."
            )
        fields["containerfile"] = _text(document, "context", str(found.absolute()))
    if isinstance(fields.get("files"), str | list):
        members = _listed_members(document, secrets)
        if may_inline and (texts := _as_texts(members)) is not None:
            fields["files"] = texts
        else:
            del fields["files"]
            uploads["archive"] = members
            if fields.get("containerfile") and not fields.get("context"):  # `files` would be its context.
                uploads["context"] = members
    return uploads


def containerfile_in(folder: Path) -> Path | None:
    """Return the folder's Containerfile or Dockerfile, if it has one."""
    return next((folder / name for name in CONTAINERFILES if (folder / name).is_file()), None)


def _is_its_text(containerfile: str) -> bool:
    return "\n" in containerfile or containerfile.upper().startswith("FROM ")


def _variables(document: Document) -> dict[str, str]:
    """Return the variables of a list that is written as Compose has it."""
    variables: dict[str, str] = {}
    for index, pair in enumerate(document.fields["env"]):
        if not (isinstance(pair, str) and "=" in pair):
            raise document.failure(f"env.{index}", "Write NAME=value, or with no dash, `NAME: value`.")
        name, _, value = pair.partition("=")
        if name in variables:
            raise document.failure(f"env.{index}", f"{name} is given twice.")
        variables[name] = value
    return variables


def _members(folder: Path, secrets: list[Path], root: Path | None = None) -> Members:
    selection = ignoring.select(folder, root=root, secrets=secrets)
    selection.report()
    return {path.relative_to(selection.folder).as_posix(): path for path in selection.paths}


def _listed_members(document: Document, secrets: list[Path]) -> Members:
    """Return what `files` names, each under its own name. A folder that stands alone is the workspace."""
    given, members = document.fields["files"], Members()
    for index, each in enumerate([given] if isinstance(given, str) else given):
        top = _path(document, "files" if each is given else f"files.{index}", each)
        if not top.is_dir():
            members[_inner_name(document, top)] = top.resolve()
            continue
        for name, path in _members(top, secrets, document.folder).items():
            # A link to a file elsewhere on this machine would lead nowhere in the workspace.
            is_borrowed = path.is_file() and not path.resolve().is_relative_to(top.resolve())
            inner = Path("" if each is given else _inner_name(document, top), name).as_posix()
            members[inner] = path.resolve() if is_borrowed and not document.boundary else path
    return members


def _as_texts(members: Members) -> dict[str, str] | None:
    """Return the files as text by name, or None if one is a link or not text, or they are too large."""
    if any(path.is_symlink() for path in members.values()):
        return None
    files = {name: path for name, path in members.items() if path.is_file()}
    if len(files) > MAX_FILES or sum(path.stat().st_size for path in files.values()) > MAX_FILES_BYTES:
        return None
    try:
        texts = {name: path.read_bytes().decode() for name, path in files.items()}
    except UnicodeDecodeError:
        return None
    return None if any("\0" in text for text in texts.values()) else texts


def _inner_name(document: Document, path: Path) -> str:
    is_below = path.is_relative_to(document.folder) and ".." not in path.relative_to(document.folder).parts
    return path.relative_to(document.folder).as_posix() if is_below else path.name


def _path(document: Document, field: str, given: Any) -> Path:
    if not isinstance(given, str):
        raise document.failure(field, "Must be a path. To give text, write `name: text`, with no dash.")
    path = document.folder / given.replace("\\", "/")
    if document.boundary and not path.resolve().is_relative_to(document.boundary.resolve()):
        raise document.failure(field, f"{given[:200]} is outside the repository.")
    if not (path.is_file() or path.is_dir()):
        raise document.failure(field, f"There is no file or folder {str(path)[:200]}.")
    return path


def _text(document: Document, field: str, given: str) -> str:
    path = _path(document, field, given)
    try:
        return loose.decoded(path.read_bytes())
    except loose.Fault as fault:
        raise document.failure(field, f"{path}, line {fault.line}: {fault.cause}") from None
