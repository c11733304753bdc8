"""`kimo cp` and `kimo snapshots download`."""

import os
import posixpath
import sys
from pathlib import Path

import click

from kimo.cli import output, targets, text
from kimo.cli.client import Api
from kimo.cli.errors import CliError
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.progress import ProgressBar
from kimo.cli.transfer import RemotePath, Transfer, get_copy_name, open_atomically

STDIO = "-"
ROOTS = {"~": "workspace", "/workspace": "workspace", "$WORKSPACE": "workspace"}
ROOTS |= {"/volume": "volume", "$VOLUME": "volume"}


@click.command("cp")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("destination")
@click.option("--recursive", "-r", "-R", is_flag=True, hidden=True, expose_value=False)
@project_option
@json_option
def cp_command(sources: tuple[str, ...], destination: str, project: str | None) -> None:
    """Copy files and folders to or from a session, an environment or an instance.

    One side is TARGET:PATH, from its workspace. As with `cp -r`, a source goes into a folder that exists, and
    `folder/.` means what the folder holds. `-` is standard input or output. Links stay links.

    \b
      kimo cp report.csv src demo:
      kimo cp demo:results ./results
    """
    if any(_is_remote(source) == _is_remote(destination) for source in sources):
        raise click.UsageError("One side must be on this machine, and the other TARGET:PATH.")
    if destination == STDIO and wants_json():
        raise click.UsageError("Standard output can have the file or the JSON, and not both.")
    api, must_be_folder = Api(), len(sources) > 1 or destination.endswith("/")
    with Transfer(api) as transfer:
        if _is_remote(destination):
            remote = _resolve_remote_path(api, destination, project)
            is_folder = must_be_folder or transfer.is_folder(remote)
            for source in sources:
                if source != STDIO:
                    transfer.upload(Path(source), remote.join(get_copy_name(source)) if is_folder else remote)
                elif is_folder:
                    raise click.UsageError("Standard input needs the name of a file to go to.")
                else:
                    transfer.upload_stream(sys.stdin.buffer, remote)
        elif destination == STDIO:
            for source in sources:
                transfer.download_stream(_resolve_remote_path(api, source, project), sys.stdout.buffer)
        else:
            is_folder = must_be_folder or Path(destination).is_dir()
            for source in sources:
                remote = _resolve_remote_path(api, source, project)
                name = posixpath.basename(remote.path) if is_folder and not source.endswith("/.") else ""
                transfer.download(remote, Path(destination, name), follow_link=not name)
    if wants_json():
        output.print_json(vars(transfer.totals))
    elif sys.stderr.isatty() and destination != STDIO:
        noun = "file" if transfer.totals.files == 1 else "files"
        output.note(f"Copied {transfer.totals.files} {noun}, {text.format_size(transfer.totals.bytes)}.")


@click.command("download")
@click.argument("snapshot")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@project_option
def download_command(snapshot: str, file: str, project: str | None) -> None:
    """Save a snapshot as a tar archive. A FILE of `-` is standard output."""
    api, path = Api(), Path(file)
    ref = targets.resolve(api, snapshot, ["snapshots"], project)
    is_stream = file == STDIO or (path.exists() and not path.is_file())
    destination = click.open_file(file, "wb") if is_stream else open_atomically(path.resolve(), 0o600)
    with ProgressBar(f"Downloading {snapshot}") as progress, destination as archive:
        for chunk in api.stream(f"{ref.path}/tar"):
            progress.done_bytes += archive.write(chunk)


def _is_remote(argument: str) -> bool:
    """Return whether the argument has the form TARGET:PATH, and is not a local path with a colon in it."""
    target, has_colon, _ = argument.partition(":")
    return bool(target and has_colon) and not target.startswith((".", "/")) and not os.path.lexists(argument)


def _resolve_remote_path(api: Api, argument: str, project: str | None) -> RemotePath:
    """Return the RemotePath for TARGET:PATH. Raise CliError if it is outside the workspace and the volume."""
    target, _, typed_path = argument.partition(":")
    path, root = posixpath.normpath(typed_path or "."), "workspace"
    if prefix := next((prefix for prefix in ROOTS if f"{path}/".startswith(f"{prefix}/")), None):
        path, root = path[len(prefix) + 1 :], ROOTS[prefix]
    if path.startswith("/") or path.split("/")[0] == "..":
        raise CliError(f"{typed_path} is outside the workspace and the volume. Give a path in the workspace.")
    return RemotePath(targets.resolve_exec_target(api, target, project), "" if path == "." else path, root)
