"""`kimo templates apply`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kimo.cli import logs, output, waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure, Outage, Refusal
from kimo.cli.parsing import json_option, wants_json
from kimo.cli.progress import Progress

if TYPE_CHECKING:
    from kimo.cli.definitions import Uploads
    from kimo.cli.documents import Document

USUAL_NAMES = ("kimo.yaml", "kimo.yml", "kimo.json")


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--file", "-f", "more_files", multiple=True, hidden=True)
@click.option("--wait/--no-wait", default=True, help="Follow each build to its end.")
@click.option("--dry-run", is_flag=True, help="Print the fields as they are read, and send nothing.")
@json_option
def apply(files: tuple[str, ...], more_files: tuple[str, ...], wait: bool, dry_run: bool) -> None:
    """Make a new version of each template that has changed.

    A FILE is YAML or JSON, with one template or several. It is kimo.yaml unless given.
    """
    from kimo.cli import definitions, documents

    found = [
        document
        for source in (*files, *more_files) or (".",)
        for document in documents.read(_file_at(source), under="templates")
    ]
    _refuse_repeats(found)
    secrets = list(map(definitions.take_env_files, found))
    if any(secrets):
        output.note("A template holds no secrets, so `env_file` counts only for `kimo deploy`.")
    uploads = list(map(definitions.expand, found, secrets))
    if dry_run:
        return output.as_json(list(map(_as_read, found, uploads)))
    api, applied = Api(), []
    try:
        for document, archives in zip(found, uploads, strict=True):
            applied.append(template := register(api, document, archives, wait=wait))
            if template["state"] == "failed":
                raise document.failure("", f"{template['name']} has failed. {template['reason']}")
    finally:
        if applied:  # Those before a refusal stay.
            _report(applied, is_one=len(found) == 1)
    return None


def definition_in(folder: Path) -> Path | None:
    """Return the folder's kimo.yaml, under any of its usual names."""
    return next((path for name in USUAL_NAMES if (path := folder / name).exists()), None)


def register(api: Api, document: "Document", uploads: "Uploads", *, wait: bool) -> Json:
    """Upload the archives, post the definition, and return its version, after the build if `wait`."""
    from kimo.cli import contexts

    try:
        body = document.fields | {field: contexts.upload(api, content) for field, content in uploads.items()}
        with api.open("POST", "templates", {}, body) as answer:
            template = api.decode(answer) | {"changed": answer.status == 201}
    except Refusal as refusal:
        raise document.blame(refusal) from None
    return _built(api, template) if wait else template


def _as_read(document: "Document", uploads: "Uploads") -> Json:
    """Return the fields, with the names of the files that would be sent as the workspace's archive."""
    return document.fields | (
        {"archive": list(names)} if isinstance(names := uploads.get("archive"), dict) else {}
    )


def _file_at(source: str) -> str:
    if not Path(source).is_dir():
        return source
    if found := definition_in(Path(source)):
        return str(found)
    raise Failure(f"There is no kimo.yaml in {Path(source).resolve()}. Give the name of a file.")


def _refuse_repeats(found: list["Document"]) -> None:
    """Or each `apply` would make two new versions."""
    names = [str(document.fields.get("name") or "").strip().lower() for document in found]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise found[index].failure("name", f"{name} is defined twice.")


def _built(api: Api, template: Json) -> Json:
    if template["state"] != "building":
        return template
    output.note(f"Building {template['name']}. Ctrl-C leaves it building.")
    with suppress(Outage):  # The log is lost, and the build goes on.
        logs.write(logs.build_log(api, template["id"]), err=True)
    with Progress(f"Building {template['name']}") as progress:
        return template | waiting.settle(api, api.get(f"templates/{template['id']}"), progress)


def _report(applied: list[Json], *, is_one: bool) -> None:
    if wants_json():
        return output.as_json(applied[0] if is_one else applied)
    rows = [each | {"version": "new" if each["changed"] else "unchanged"} for each in applied]
    output.table(rows, ["id", "name", "version", "state", "digest"])
    for notice in {each["notice"] for each in applied if each["changed"] and each["notice"]}:
        output.note(notice)
    return None
