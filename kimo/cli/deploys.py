"""`kimo deploy` and `kimo rollback`."""

from pathlib import Path
from typing import Any

import click

from kimo.cli import app_sources, fields, output, targets, templates, waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import CliError
from kimo.cli.kinds import KINDS
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.progress import ProgressBar
from kimo.core.app_files import apps

DEPLOY_FIELDS = ("env", "secret_env", "env_file", "public", "host", "replace")


@click.command("deploy", params=fields.build_options(*DEPLOY_FIELDS))
@click.argument("source", default=".", metavar="[FOLDER|GIT_URL]")
@click.option("--name", help="The environment's name. By default it is the template's, or the folder's.")
@click.option("--command", help="What starts the app, in a shell. It must listen on $HOST and $PORT.")
@click.option("--port", metavar="NUMBER", help="The port that it listens on.")
@project_option
@json_option
def deploy_command(source: str, command: str | None, port: str | None, **options: Any) -> None:
    """Run the app in a folder or a git repository as an environment, and print its address.

    A later deploy updates the app's files and keeps its data. If the new version never becomes ready, the
    last good one comes back. The app is described by a kimo.yaml, a Dockerfile, a Procfile or --command.

    \b
      kimo deploy --public
      kimo deploy https://example.com/team/shop.git#main --env-file .env
    """
    api, options = Api(), fields.to_body(options)
    overrides = fields.to_body({"command": command, "ports": port})
    with app_sources.open_source(source) as app_source:
        app = apps.prepare(app_source, overrides, output.note, map(Path, options.pop("env_file", ())))
        template = templates.register(api, app.document, app.uploads, wait=True)
    secrets = app.secret_env | options.pop("secret_env", {})
    if template["state"] == "failed":
        raise CliError(f"{template['name']} has failed, so nothing was deployed. {template['reason']}")
    body = fields.to_body({"template": template["id"], "env": options.pop("env", {}), "secret_env": secrets})
    name, replace = options.pop("name", None) or template["name"], options.pop("replace", False)
    environment = _create_or_update_environment(api, name, body, options)
    _run_update(api, f"environments/{environment['id']}:deploy", body | {"replace": replace})


@click.command("rollback", params=fields.build_options("replace"))
@click.argument("environment")
@project_option
@json_option
def rollback_command(environment: str, project: str | None, replace: bool | None) -> None:
    """Return an environment to the last good version before its present one. Its data stays."""
    api = Api()
    path = targets.resolve(api, environment, ["environments"], project).path
    _run_update(api, f"{path}:rollback", {"replace": bool(replace)})


def _create_or_update_environment(api: Api, name: str, body: Json, settings: Json) -> Json:
    """Apply `settings` to the environment of that name, or create it with `body` too, and return it."""
    project = settings.pop("project", None)
    matches = targets.list_by_name(api, KINDS["environments"], name, project, fields=["name"])
    if not matches:
        identity = fields.to_body({"name": name, "project": project})
        return api.call("POST", "environments", body | identity | settings)
    if len(matches) > 1:
        raise CliError(f"{len(matches)} projects have an environment called {name!r}. Give --project.")
    return api.call("PATCH", f"environments/{matches[0]['id']}", settings) if settings else matches[0]


def _run_update(api: Api, path: str, body: Json) -> None:
    """POST a deploy or a rollback to `path`, wait for it, and print the environment's address.

    If the update fails, wait for the automatic rollback, and raise CliError with the reason.
    """
    environment = api.call("POST", path, body)
    update_id = environment["last_update"]["id"]
    with ProgressBar(environment["last_update"]["reason"]) as progress:
        environment = waiting.wait_until_settled(api, environment, progress, only_update=True)
    updates = api.paginate(f"environments/{environment['id']}/updates")
    update = next(each for each in updates if each["id"] == update_id)
    if wants_json():
        output.print_json(environment)
    if update["state"] == "failed":
        message, latest = waiting.update_error(update).message, environment["last_update"]
        if latest["id"] != update_id:
            message += f"\n{latest['reason']}. {environment['name']} is {environment['status']}."
        raise CliError(message)
    output.note(f"{update['reason']}.")
    waiting.print_conflicts(update)
    if not environment["url"]:
        output.note(f"{environment['name']} has no address, because its template has no HTTP port.")
    elif not wants_json():
        click.echo(environment["url"])
