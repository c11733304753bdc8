"""`kimo deploy` and `kimo rollback`."""

from pathlib import Path
from typing import Any

import click

from kimo.cli import apps, definitions, env_files, fields, output, targets, templates, waiting
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure
from kimo.cli.kinds import KINDS
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.progress import Progress

ENVIRONMENTS = KINDS["environments"]
OPTIONS = ("env", "secret_env", "env_file", "public", "host", "replace")


@click.command(params=[*map(fields.option, OPTIONS)])
@click.argument("source", default=".", metavar="[FOLDER|GIT_URL]")
@click.option("--name", help="That of its environment. It is the template's, or the folder's, unless given.")
@click.option("--command", help="What starts the app, in a shell. It must listen on $HOST and $PORT.")
@click.option("--port", metavar="NUMBER", help="The port that it listens on.")
@project_option
@json_option
def deploy(source: str, name: str | None, command: str | None, port: str | None, **options: Any) -> None:
    """Run the app in a folder or a git repository as an environment, and print its address.

    Again, it updates the app's files and keeps its data. If the new version never becomes ready, the last
    good one comes back. The app is described by a kimo.yaml, a Dockerfile, a Procfile or --command.

    \b
      kimo deploy --public
      kimo deploy https://example.com/team/shop.git#main --env-file .env
    """
    api, options = Api(), fields.given(options)
    with apps.fetched(source) as fetched:
        document = apps.describe(fetched, fields.given({"command": command, "ports": port}))
        secret_files = [*definitions.take_env_files(document), *map(Path, options.pop("env_file", ()))]
        secrets = env_files.read(secret_files) | options.pop("secret_env", {})
        uploads = definitions.expand(document, secret_files, may_inline=False)
        template = templates.register(api, document, uploads, wait=True)
    if template["state"] == "failed":
        raise Failure(f"{template['name']} has failed, so nothing was deployed. {template['reason']}")
    body = {
        "template": template["id"],
        **fields.given({"env": options.pop("env", {}), "secret_env": secrets}),
    }
    replace = options.pop("replace", False)
    environment = _find_or_create(api, name or template["name"], body, options)
    _follow(api, api.call("POST", f"environments/{environment['id']}:deploy", body | {"replace": replace}))


@click.command(params=[fields.option("replace")])
@click.argument("environment")
@project_option
@json_option
def rollback(environment: str, project: str | None, replace: bool | None) -> None:
    """Give an environment the last good version before its present one. Its data stays."""
    api = Api()
    path = targets.find(api, environment, [ENVIRONMENTS], project).path
    _follow(api, api.call("POST", f"{path}:rollback", {"replace": bool(replace)}))


def _find_or_create(api: Api, name: str, body: Json, settings: Json) -> Json:
    """Return the environment of that name in the project, with the settings that were given."""
    project = settings.pop("project", None)
    if not (found := targets.named(api, ENVIRONMENTS, name, project, fields=["name"])):
        return api.call(
            "POST", "environments", body | fields.given({"name": name, "project": project}) | settings
        )
    if len(found) > 1:
        raise Failure(f"{len(found)} projects have an environment called {name!r}. Give --project.")
    return api.call("PATCH", f"environments/{found[0]['id']}", settings) if settings else found[0]


def _follow(api: Api, environment: Json) -> None:
    """Wait for the environment's update, and for the rollback if it fails. Print the address, or why not."""
    update_id = environment["last_update"]["id"]
    with Progress(environment["last_update"]["reason"]) as progress:
        environment = waiting.settle(api, environment, progress, until_updated=True)
    update = next(
        each for each in api.each(f"environments/{environment['id']}/updates") if each["id"] == update_id
    )
    if wants_json():
        output.as_json(environment)
    if update["state"] == "failed":
        latest = environment["last_update"]
        sequel = f"\n{latest['reason']}. {environment['name']} is {environment['status']}."
        raise Failure(waiting.update_failure(update).message + (sequel if latest["id"] != update_id else ""))
    output.note(f"{update['reason']}.")
    waiting.note_conflicts(update)
    if not wants_json():
        click.echo(environment["url"])
