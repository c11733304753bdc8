"""`kimo cp`."""

import os
import posixpath
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO

import click

from kimo.cli import output, targets, text
from kimo.cli.client import Api
from kimo.cli.errors import Failure
from kimo.cli.kinds import KINDS
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.progress import Progress
from kimo.cli.transfer import Place, Transfer, name_of, replacing

STREAM = "-"
ROOTS = {"~": "workspace", "/workspace": "workspace", "$WORKSPACE": "workspace"}
ROOTS |= {"/volume": "volume", "$VOLUME": "volume"}


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("destination")
@click.option("--recursive", "-r", "-R", is_flag=True, hidden=True, expose_value=False)
@project_option
@json_option
def cp(sources: tuple[str, ...], destination: str, project: str | None) -> None:
    """Copy files and folders to or from a session or an environment.

    One side is TARGET:PATH, from its workspace. As with `cp -r`, a source goes into a folder that exists, and
    `folder/.` means what the folder holds. `-` is standard input or output. Links stay links.

    \b
      kimo cp report.csv src demo:
      kimo cp demo:results ./results
    """
    if any(_is_remote(source) == _is_remote(destination) for source in sources):
        raise click.UsageError("One side must be on this machine, and the other TARGET:PATH.")
    if destination == STREAM and wants_json():
        raise click.UsageError("Standard output can have the file or the JSON, and not both.")
    api, is_many = Api(), len(sources) > 1 or destination.endswith("/")
    with Transfer(api) as transfer:
        if _is_remote(destination):
            place = _place(api, destination, project)
            is_into = is_many or transfer.is_folder(place)
            for source in sources:
                if source != STREAM:
                    transfer.send(Path(source), place.joined(name_of(source)) if is_into else place)
                elif is_into:
                    raise click.UsageError("Standard input needs the name of a file to go to.")
                else:
                    transfer.put(sys.stdin.buffer, place)
        elif destination == STREAM:
            for source in sources:
                transfer.get(_place(api, source, project), sys.stdout.buffer)
        else:
            is_into = is_many or Path(destination).is_dir()
            for source in sources:
                place = _place(api, source, project)
                name = place.name if is_into and not source.endswith("/.") else ""
                transfer.fetch(place, Path(destination, name), is_chosen=not name)
    if wants_json():
        output.as_json(vars(transfer.tally))
    elif sys.stderr.isatty() and destination != STREAM:
        count = transfer.tally.files
        output.note(f"Copied {count} file{'s' * (count != 1)}, {text.size(transfer.tally.bytes)}.")


@click.command()
@click.argument("snapshot")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@project_option
def download(snapshot: str, file: str, project: str | None) -> None:
    """Save a snapshot as a tar archive. A FILE of `-` is standard output."""
    api = Api()
    path = targets.find(api, snapshot, [KINDS["snapshots"]], project).path
    with Progress(f"Downloading {snapshot}") as progress, _opened(file) as archive:
        for piece in api.stream(f"{path}/tar"):
            progress.done_bytes += archive.write(piece)


def _is_remote(argument: str) -> bool:
    target, has_colon, _ = argument.partition(":")
    return bool(target and has_colon) and not target.startswith((".", "/")) and not os.path.lexists(argument)


def _opened(file: str) -> AbstractContextManager[BinaryIO]:
    if file == STREAM:
        return nullcontext(sys.stdout.buffer)
    path = Path(file)
    return path.open("wb") if path.exists() and not path.is_file() else replacing(path.resolve(), 0o600)


def _place(api: Api, argument: str, project: str | None) -> Place:
    target, _, given = argument.partition(":")
    path, at = posixpath.normpath(given or "."), "workspace"
    if root := next((root for root in ROOTS if f"{path}/".startswith(f"{root}/")), None):
        path, at = path[len(root) + 1 :], ROOTS[root]
    if path.startswith("/") or path.split("/")[0] == "..":
        raise Failure(f"{given} is outside the workspace and the volume. Give a path from the workspace.")
    return Place(targets.enter(api, target, project).path, "" if path == "." else path, at)
