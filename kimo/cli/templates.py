"""`kimo templates apply`. The file readers are imported late, since `kimo templates list` loads this too."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kimo.cli import inspection, output, waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import ApiResponseError, CliError, OutageError
from kimo.cli.parsing import json_option, wants_json
from kimo.cli.progress import ProgressBar
from kimo.core.app_files.text_files import DEFINITION_NAMES, find_file

if TYPE_CHECKING:
    from kimo.core.app_files.definitions import Uploads
    from kimo.core.app_files.documents import Document


@click.command("apply")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--file", "-f", "more_files", multiple=True, hidden=True)
@click.option("--wait/--no-wait", default=True, help="Follow each build to its end.")
@click.option("--dry-run", is_flag=True, help="Print the fields as they are read, and send nothing.")
@json_option
def apply_command(files: tuple[str, ...], more_files: tuple[str, ...], wait: bool, dry_run: bool) -> None:
    """Make a new version of each template that has changed.

    A FILE is YAML or JSON, with one template or several. It is kimo.yaml unless given.
    """
    from kimo.core.app_files.definitions import expand, pop_env_files

    documents = _read_templates((*files, *more_files) or (".",))
    secrets = list(map(pop_env_files, documents))
    if any(secrets):
        output.note("A template holds no secrets, so `env_file` counts only for `kimo deploy`.")
    uploads = [
        expand(document, files, output.note) for document, files in zip(documents, secrets, strict=True)
    ]
    if dry_run:
        for document, archives in zip(documents, uploads, strict=True):
            if isinstance(members := archives.get("archive"), dict):
                document.fields["archive"] = list(members)
        output.print_json([document.fields for document in documents])
        return
    api, applied = Api(), []
    try:
        for document, archives in zip(documents, uploads, strict=True):
            applied.append(template := register(api, document, archives, wait=wait))
            if template["state"] == "failed":
                raise document.error_at("", f"{template['name']} has failed. {template['reason']}")
    finally:  # The templates before an error have been applied.
        if applied and wants_json():
            output.print_json(applied[0] if len(documents) == 1 else applied)
        elif applied:
            _print_versions(applied)


def register(api: Api, document: "Document", uploads: "Uploads", *, wait: bool) -> Json:
    """Upload the archives, POST the template, and return its version, with `changed` set if that is new.

    With `wait`, print the build's log to standard error, and return only after the build.
    """
    from kimo.cli import archives

    try:
        body = document.fields | {field: archives.upload(api, content) for field, content in uploads.items()}
        with api.open("POST", "templates", {}, body) as response:
            template: Json = api.decode(response) | {"changed": response.status == 201}
    except ApiResponseError as error:
        raise error.locate_in(document) from None
    if not wait or template["state"] != "building":
        return template
    output.note(f"Building {template['name']}. Ctrl-C leaves it building.")
    with suppress(OutageError):  # The rest of the log is lost, and the build goes on.
        inspection.print_log(inspection.follow_build_log(api, template["id"]), err=True)
    with ProgressBar(f"Building {template['name']}") as progress:
        return template | waiting.wait_until_settled(api, api.get(f"templates/{template['id']}"), progress)


def _read_templates(sources: tuple[str, ...]) -> list["Document"]:
    """Return the templates in the files, or in the kimo.yaml of each folder.

    Raise InvalidFile if two have the same name, since each `apply` would then make two new versions.
    """
    from kimo.core.app_files.documents import read_all

    documents = []
    for source in sources:
        if not (file := find_file(Path(source), DEFINITION_NAMES) if Path(source).is_dir() else source):
            raise CliError(f"There is no kimo.yaml in {Path(source).resolve()}. Give the name of a file.")
        documents += read_all(str(file), list_key="templates")
    names = [str(document.fields.get("name") or "").strip().lower() for document in documents]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise documents[index].error_at("name", f"{name} is defined twice.")
    return documents


def _print_versions(templates: list[Json]) -> None:
    """Print a table that says which templates got a new version, and the API's notices about those."""
    rows = [each | {"version": "new" if each["changed"] else "unchanged"} for each in templates]
    output.print_table(rows, ["id", "name", "version", "state", "digest"])
    for notice in {each["notice"] for each in templates if each["changed"] and each["notice"]}:
        output.note(notice)
