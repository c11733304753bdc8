"""Expanding what a template file may have and the API does not take: local paths, and two short forms."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from kimo.core.app_files.documents import Document
from kimo.core.app_files.ignore_rules import select_files
from kimo.core.app_files.notes import NoteWriter
from kimo.core.app_files.packing import Members
from kimo.core.app_files.text_files import find_file, read_text

CONTAINERFILES = ("Containerfile", "Dockerfile")
MAX_INLINE_BYTES = 512 * 2**10
MAX_INLINE_FILES = 1000
FIXES_FOR_TYPED_PATHS = {
    "files": "Write each file as `name: text`, or deploy the app's folder.",
    "context": "Deploy the app's folder, or give the digest of an uploaded context.",
    "containerfile": "Give the Containerfile's text, which begins with FROM.",
    "env_file": "A template holds no secrets. Set them on the environment.",
}

Uploads = dict[str, Members | Path]
"""The archives that are still to be uploaded, by the field that will have their digest."""


def pop_env_files(document: Document) -> list[Path]:
    """Remove `env_file` from the document, and return the paths that it named."""
    value = document.fields.pop("env_file", None) or []
    names = value if isinstance(value, list) else [value]
    return [_resolve_path(document, "env_file", name) for name in names]


def expand_typed(document: Document) -> dict[str, Any]:
    """Return the fields of a definition that came with no folder, as the API takes them.

    Raise InvalidFile for a field that names a file. The document is not changed, and no file is read.
    """
    typed = replace(document, folder=None, fields=dict(document.fields))
    pop_env_files(typed)
    expand(typed, [], note=lambda _: None)
    return typed.fields


def expand(document: Document, secrets: list[Path], note: NoteWriter, *, may_inline: bool = True) -> Uploads:
    """Rewrite the document's fields in place as the API takes them, and return the archives to upload.

    The files in `secrets` are left out of any folder. Small text files go in the request if `may_inline`.
    """
    fields, uploads = document.fields, Uploads()
    if isinstance(ports := fields.get("ports"), str | list):
        ports = ports.replace(",", " ").split() if isinstance(ports, str) else ports
        fields["ports"] = [{"port": port} if isinstance(port, str) else port for port in ports]
    if isinstance(fields.get("env"), list):
        fields["env"] = _parse_env_list(document)
    context = None
    if isinstance(value := fields.get("context"), str) and not value.lower().startswith("sha256:"):
        context = _resolve_path(document, "context", value)
        uploads["context"] = select_files(context, note, secrets=secrets) if context.is_dir() else context
    containerfile = fields.get("containerfile")
    # A value that has several lines, or begins with FROM, is the text itself and not a path.
    if isinstance(containerfile, str) and not re.search(r"(?i)\n|^FROM ", containerfile):
        fields["containerfile"] = read_text(_resolve_path(document, "containerfile", containerfile))
    elif context and not containerfile:
        if not (file := find_file(context, CONTAINERFILES)):
            raise document.error_at("context", "It has no Containerfile or Dockerfile. Give `containerfile`.")
        fields["containerfile"] = read_text(_resolve_path(document, "context", str(file.absolute())))
    if isinstance(fields.get("files"), str | list):
        members = _collect_files(document, secrets, note)
        if may_inline and (texts := _read_for_inlining(members)) is not None:
            fields["files"] = texts
        else:
            del fields["files"]
            uploads["archive"] = members
            if fields.get("containerfile") and not fields.get("context"):  # `files` is the default context.
                uploads["context"] = members
    return uploads


def _parse_env_list(document: Document) -> dict[str, str]:
    """Return the document's Compose-style `env` list of NAME=value as a dict, or raise InvalidFile."""
    variables: dict[str, str] = {}
    for index, pair in enumerate(document.fields["env"]):
        if not (isinstance(pair, str) and "=" in pair):
            raise document.error_at(f"env.{index}", "Write NAME=value, or with no dash, `NAME: value`.")
        name, _, value = pair.partition("=")
        if name in variables:
            raise document.error_at(f"env.{index}", f"{name} is given twice.")
        variables[name] = value
    return variables


def _collect_files(document: Document, secrets: list[Path], note: NoteWriter) -> Members:
    """Return the local paths that `files` names, by their names in the workspace.

    A path keeps its name relative to the document, or its base name if it is outside the document's folder.
    A folder that is given alone, and not in a list, is the workspace itself.
    """
    files, members = document.fields["files"], Members()
    is_list = isinstance(files, list)
    for index, value in enumerate(files if is_list else [files]):
        top = _resolve_path(document, f"files.{index}" if is_list else "files", value)
        assert document.folder  # Without one, no path resolves.
        is_inside = top.is_relative_to(document.folder) and ".." not in top.relative_to(document.folder).parts
        top_name = top.relative_to(document.folder).as_posix() if is_inside else top.name
        if not top.is_dir():
            members[top_name] = top.resolve()
            continue
        for name, path in select_files(top, note, root=document.folder, secrets=secrets).items():
            # A link to a file outside the folder would dangle in the workspace, so the file itself is sent.
            if path.is_file() and not path.resolve().is_relative_to(top.resolve()) and not document.boundary:
                path = path.resolve()
            members[Path(top_name if is_list else "", name).as_posix()] = path
    return members


def _read_for_inlining(members: Members) -> dict[str, str] | None:
    """Return the files' texts by name, or None if one is a link or not UTF-8 text, or they are too large."""
    if any(path.is_symlink() for path in members.values()):
        return None
    files = {name: path for name, path in members.items() if path.is_file()}
    size = sum(path.stat().st_size for path in files.values())
    if len(files) > MAX_INLINE_FILES or size > MAX_INLINE_BYTES:
        return None
    try:
        texts = {name: path.read_bytes().decode() for name, path in files.items()}
    except UnicodeDecodeError:
        return None
    return None if any("\0" in text for text in texts.values()) else texts


def _resolve_path(document: Document, field: str, value: Any) -> Path:
    """Return the file or folder that a field's value names, relative to the document's folder.

    Raise InvalidFile if the value is not a path, is outside the document's boundary, or does not exist.
    """
    if not isinstance(value, str):
        raise document.error_at(field, "Must be a path. To give text, write `name: text`, with no dash.")
    if document.folder is None:
        fix = FIXES_FOR_TYPED_PATHS[field.partition(".")[0]]
        raise document.error_at(field, f"{value[:200]} is a path, and no files come with this text. {fix}")
    path = document.folder / value.replace("\\", "/")
    if document.boundary and not Path(os.path.realpath(path)).is_relative_to(document.boundary.resolve()):
        raise document.error_at(field, f"{value[:200]} is outside the {document.boundary_name}.")
    if not (path.is_file() or path.is_dir()):
        raise document.error_at(field, f"There is no file or folder {str(path)[:200]}.")
    return path
