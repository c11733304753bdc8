"""`kimo <kind> <verb>`, made from the table in `kinds`."""

import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kimo.cli import fields, kinds, looking, output, targets, waiting
from kimo.cli.client import PAGE, Api, Json
from kimo.cli.errors import Failure, Refusal
from kimo.cli.kinds import KINDS, Kind, Verb
from kimo.cli.parsing import Group, json_option, project_option, wants_json
from kimo.cli.progress import Progress

if TYPE_CHECKING:
    from kimo.cli.documents import Document

ROWS = 100
FIRST_WAIT_S = 10
DEFAULT_TEMPLATE = "base"
ORIGINS = ("template", "snapshot_id", "restart_of")

quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print only ids.")


def group(kind: Kind) -> click.Group:
    commands = [_list(kind), *([_show(kind)] if kind.prefix else [])]
    commands += [_verb(kind, name, verb) for name, verb in kind.verbs.items()]
    if kind.prefix and kind.has_trace:
        commands.append(looking.trace_of([kind]))
    if kind.has_logs:
        from kimo.cli.logs import logs_of

        commands.append(logs_of([kind]))
    if kind.name == "templates":
        from kimo.cli.templates import apply

        commands.append(apply)
    if kind.name == "snapshots":
        from kimo.cli.copying import download

        commands.append(download)
    return json_option(Group(kind.name, commands, help=kind.help))


def session_body(api: Api, body: Json) -> Json:
    """Return the body of a request for a session, with the default template unless a name may have one."""
    body = _with_snapshot_id(api, body)
    return body if body.keys() & {*ORIGINS, "name"} else {"template": DEFAULT_TEMPLATE, **body}


def _with_snapshot_id(api: Api, body: Json) -> Json:
    if not isinstance(snapshot := body.get("snapshot_id"), str):
        return body
    return body | {"snapshot_id": targets.find(api, snapshot, [KINDS["snapshots"]], body.get("project")).id}


def _with_env_files(body: Json, document: "Document | None") -> Json:
    """Return the body with the variables of each `env_file` in `secret_env`, under those given outright."""
    if "env_file" not in body:
        return body
    from kimo.cli import definitions, env_files

    paths = definitions.take_env_files(document) if document else []
    paths += map(Path, body["env_file"] if isinstance(body["env_file"], tuple) else ())
    secrets = body.get("secret_env") or {}
    merged = env_files.read(paths) | secrets if isinstance(secrets, dict) else secrets
    return {name: value for name, value in body.items() if name != "env_file"} | {"secret_env": merged}


def _list(kind: Kind) -> click.Command:
    @click.command("list", params=[*map(fields.option, kind.filters.split())])
    @click.option(
        "--limit", "-n", type=click.IntRange(1, 10**9), metavar="N", help=f"A table has {ROWS} rows."
    )
    @json_option
    def command(limit: int | None, quiet: bool = False, **filters: Any) -> None:
        """List them, newest first."""
        most = limit or (sys.maxsize - 1 if quiet or wants_json() else ROWS)
        with Progress(f"Listing {kind.name}"):
            found = Api().each(kind.name, limit=min(most + 1, PAGE), **fields.given(filters))
            rows = list(islice(found, most + 1))
        _print(rows[:most], kind.columns, quiet)
        if len(rows) > most and not limit:
            output.note(f"These are the newest {most}. For more, give --limit.")

    return quiet_option(command) if kind.prefix else command


def _show(kind: Kind) -> click.Command:
    @click.command()
    @click.argument("target", metavar=kind.singular.upper())
    @json_option
    def show(target: str, project: str | None = None) -> None:
        """Show one."""
        api = Api()
        output.details(api.get(targets.find(api, target, [kind], project).path))

    return project_option(show) if _is_named_in_projects(kind) else show


def _verb(kind: Kind, name: str, verb: Verb) -> click.Command:
    method, route = verb.route.split()
    subject = KINDS[verb.of] if verb.of else kind

    def command(
        target: str | tuple[str, ...] = (),
        file: str | None = None,
        wait: bool = False,
        yes: bool = False,
        quiet: bool = False,
        **values: Any,
    ) -> None:
        api, typed = Api(), [target] if isinstance(target, str) else target
        project = values.pop("project", None) if typed else None
        found = [targets.find(api, each, [subject], project).path for each in typed]
        paths = [route.format(kind=kind.name, verb=name, object=each) for each in found or [""]]
        if verb.columns:
            return output.table(list(api.each(paths[0])), verb.columns.split())
        if verb.destroys and not yes and sys.stdin.isatty() and sys.stderr.isatty():
            click.confirm(f"{name.capitalize()} {', '.join(typed)}? {verb.help}", abort=True, err=True)
        body = _body(verb, values)
        answers = []
        try:
            for path in paths:
                with Progress(f"Waiting for the {kind.singular}") as progress:
                    answers.append(_send(api, method, path, body, file, wait))
                    if wait:
                        answers[-1] = waiting.settle(api, answers[-1], progress)
        finally:
            if answers:  # What was done before a refusal or Ctrl-C has been done.
                _report(answers, name, quiet)
        for answer in answers:
            if name in ("publish", "restore"):
                waiting.note_conflicts(update := answer["last_update"])
                if update["state"] == "failed":
                    raise waiting.update_failure(update)
            elif answer.get("state") == "failed" and answer.get("final_snapshot") and verb.destroys:
                raise waiting.failure(answer)  # The snapshot that was asked for is not there.
            elif (
                not (verb.destroys or method == "DELETE" or name == "cancel")
                and waiting.state_of(answer) in waiting.FAILED
            ):
                raise waiting.failure(answer)
        return None

    return json_option(
        click.Command(name, callback=command, params=_parameters(subject, verb), help=verb.help)
    )


def _parameters(subject: Kind, verb: Verb) -> list[click.Parameter]:
    words, parameters = verb.fields.split(), list[click.Parameter]()
    has_object = "{object}" in verb.route
    if has_object:
        takes_many = not (verb.columns or any(map(str.isupper, words)))
        label = subject.singular.upper() + "..." * takes_many
        parameters.append(
            click.Argument(["target"], metavar=label, required=True, nargs=-1 if takes_many else 1)
        )
    for word in filter(str.isupper, words):
        parameters.append(click.Argument([f"{word}_argument"], metavar=f"[{word}]", required=False))
    words += ["project"] * (has_object and _is_named_in_projects(subject))
    parameters += [fields.option(word.lower()) for word in words]
    if verb.route == "POST {kind}":
        parameters.append(click.Option(["--file", "-f"], metavar="FILE", help="Its fields, in YAML or JSON."))
    if verb.destroys:
        parameters.append(click.Option(["--yes", "-y"], is_flag=True, help="Do not ask first."))
    if not verb.columns:
        parameters.append(click.Option(["--wait/--no-wait"], default=True, help="Wait until it has settled."))
        parameters.append(click.Option(["--quiet", "-q"], is_flag=True, help="Print only its id or secret."))
    return parameters


def _is_named_in_projects(kind: Kind) -> bool:
    return kind.name in ("environments", "instances", "sessions", "snapshots", "volumes")


def _body(verb: Verb, values: Json) -> Json:
    for field in (word.lower() for word in verb.fields.split() if word.isupper()):
        if (argument := values.pop(f"{field}_argument")) is not None:
            if values[field] is not None:
                option = fields.spelling(field)
                raise click.UsageError(f"The {option[2:]} is given twice: as {argument!r}, and by {option}.")
            values[field] = argument
    return fields.given(values)


def _send(api: Api, method: str, path: str, options: Json, file: str | None, wait: bool) -> Json:
    document = None
    if file:
        from kimo.cli import documents

        document, *others = documents.read(file)
        if others:
            raise others[0].failure("", "This makes one object, and here a second begins.")
    body = _with_env_files({**document.fields, **options} if document else options, document)
    body = session_body(api, body) if path == "sessions" else _with_snapshot_id(api, body)
    try:
        if path == "sessions" and body.keys().isdisjoint(ORIGINS):
            return _create_named_session(api, body)
        # A new object is answered at once, so that its id is known however the wait ends.
        return api.call(method, path, body or None, wait=FIRST_WAIT_S if wait and path not in KINDS else None)
    except Refusal as refusal:
        if document and not options.keys() & refusal.fields.keys():
            raise document.blame(refusal) from None
        if not refusal.fields or "body" in refusal.fields:
            raise
        complaints = (f"{fields.spelling(name)}: {' '.join(each)}" for name, each in refusal.fields.items())
        raise Failure("\n".join(complaints)) from None


def _create_named_session(api: Api, body: Json) -> Json:
    """Wake the name with its own template, or if it is not asleep, start it from the default one."""
    try:
        return api.call("POST", "sessions", body)
    except Refusal as refusal:
        if "template" not in refusal.fields:
            raise
    return api.call("POST", "sessions", body | {"template": DEFAULT_TEMPLATE})


def _report(answers: list[Json], verb: str, quiet: bool) -> None:
    """In full if it is new or tells a secret, and otherwise as a row."""
    kind = kinds.of_id(answers[0].get("id", ""))
    if wants_json():
        output.as_json(answers if len(answers) > 1 else answers[0])
    elif kind and "secret" not in answers[0] and (quiet or verb != "create"):
        _print(answers, kind.columns, quiet)
    else:
        for answer in answers:
            click.echo(answer["secret"]) if quiet and "secret" in answer else output.details(answer)


def _print(rows: list[Json], columns: str, quiet: bool) -> None:
    if quiet and not wants_json():
        click.echo("".join(f"{row['id']}\n" for row in rows), nl=False)
    else:
        output.table(rows, columns.split())
