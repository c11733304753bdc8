"""The commands `kimo <kind> <verb>`, built from the classes in `kinds`."""

import sys
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click

from kimo.cli import fields, inspection, kinds, output, targets, waiting
from kimo.cli.client import PAGE_SIZE, Api, Json
from kimo.cli.errors import ApiResponseError, CliError
from kimo.cli.kinds import KINDS, ObjectKind, Verb
from kimo.cli.parsing import AliasedGroup, json_option, project_option, wants_json
from kimo.cli.progress import ProgressBar

DEFAULT_ROWS = 100
FIRST_WAIT_S = 10
DEFAULT_TEMPLATE = "base"
# Each of these fields determines the template of a new session.
SESSION_SOURCES = ("template", "snapshot_id", "restart_of")
NAMED_PER_PROJECT = ("environments", "instances", "sessions", "snapshots", "volumes")

quiet_option = click.option("--quiet", "-q", is_flag=True, help="Print only ids.")


def build_group(kind: ObjectKind) -> click.Group:
    """Return the group `kimo <kind>`, with list, show, trace, logs and the kind's own verbs."""
    commands = [_build_list_command(kind), *(_build_verb_command(kind, name) for name in kind.verbs)]
    if kind.prefix:
        commands.append(_build_show_command(kind))
    if kind.has_trace:
        commands.append(inspection.build_trace_command([kind.name]))
    if kind.has_logs:
        commands.append(inspection.build_logs_command([kind.name]))
    if kind.name == "templates":
        from kimo.cli.templates import apply_command

        commands.append(apply_command)
    if kind.name == "snapshots":
        from kimo.cli.copying import download_command

        commands.append(download_command)
    return json_option(AliasedGroup(kind.name, commands, help=kind.__doc__))


def _build_list_command(kind: ObjectKind) -> click.Command:
    """Return `kimo <kind> list`, with an option for each of the kind's filters."""

    @click.command("list", params=fields.build_options(*kind.filters.split()))
    @click.option("--limit", "-n", type=click.IntRange(1, 10**9), metavar="N", help="A table has 100 rows.")
    @json_option
    def list_objects(limit: int | None, quiet: bool = False, **filters: Any) -> None:
        """List the objects, newest first."""
        max_rows = limit or (sys.maxsize - 1 if quiet or wants_json() else DEFAULT_ROWS)
        with ProgressBar(f"Listing {kind.name}"):
            items = Api().paginate(kind.name, limit=min(max_rows + 1, PAGE_SIZE), **fields.to_body(filters))
            rows = list(islice(items, max_rows + 1))
        _print_rows(rows[:max_rows], kind.columns, quiet)
        if len(rows) > max_rows and not limit:
            output.note(f"These are the newest {max_rows}. For more, give --limit.")

    return quiet_option(list_objects) if kind.prefix else list_objects


def _build_show_command(kind: ObjectKind) -> click.Command:
    """Return `kimo <kind> show`, which takes an id or a name."""

    @click.command()
    @click.argument("target", metavar=kind.singular.upper())
    @json_option
    def show(target: str, project: str | None = None) -> None:
        """Show one object's fields."""
        api = Api()
        output.print_details(api.get(targets.resolve(api, target, [kind.name], project).path))

    return project_option(show) if kind.name in NAMED_PER_PROJECT else show


def _build_verb_command(kind: ObjectKind, name: str) -> click.Command:
    """Return `kimo <kind> <name>`, with the arguments and options that the verb's route and fields imply."""
    verb, params = kind.verbs[name], list[click.Parameter]()
    target_kind, words = KINDS[verb.target_kind or kind.name], verb.fields.split()
    positional = [word for word in words if word.isupper()]
    if "{object}" in verb.route:
        nargs, suffix = (1, "") if verb.columns or positional else (-1, "...")
        metavar = target_kind.singular.upper() + suffix
        params.append(click.Argument(["target"], metavar=metavar, required=True, nargs=nargs))
        if target_kind.name in NAMED_PER_PROJECT:
            words.append("project")
    params += [click.Argument([f"{word}_arg"], metavar=f"[{word}]", required=False) for word in positional]
    params += fields.build_options(*map(str.lower, words))
    if verb.route == "POST {kind}":
        params.append(click.Option(["--file", "-f"], metavar="FILE", help="Its fields, in YAML or JSON."))
    if verb.is_destructive:
        params.append(click.Option(["--yes", "-y"], is_flag=True, help="Do not ask first."))
    if not verb.columns:
        params.append(click.Option(["--wait/--no-wait"], default=True, help="Wait until it has settled."))
        params.append(click.Option(["--quiet", "-q"], is_flag=True, help="Print only its id or secret."))
    callback = partial(_run_verb, kind, name)
    return json_option(click.Command(name, callback=callback, params=params, help=verb.help))


def _run_verb(kind: ObjectKind, name: str, /, target: str | tuple[str, ...] = (), **options: Any) -> None:
    """Make the request of the verb `name` for each target, or once if it has none, and print the results.

    `options` has the other command-line values. Raise CliError if a request or a resulting object has failed.
    """
    api, verb = Api(), kind.verbs[name]
    file, wait, yes, quiet = (options.pop(option, None) for option in ("file", "wait", "yes", "quiet"))
    names = [target] if isinstance(target, str) else target
    project = options.pop("project", None) if names else None
    objects = [targets.resolve(api, each, [verb.target_kind or kind.name], project).path for each in names]
    method, route = verb.route.split()
    paths = [route.format(kind=kind.name, verb=name, object=each) for each in objects or [""]]
    if verb.columns:
        output.print_table(list(api.paginate(paths[0])), verb.columns.split())
        return
    if verb.is_destructive and not yes and sys.stdin.isatty() and sys.stderr.isatty():
        click.confirm(f"{name.capitalize()} {', '.join(names)}? {verb.help}", abort=True, err=True)
    body, results = _merge_arguments(verb, options), []
    try:
        for path in paths:
            with ProgressBar(f"Waiting for the {kind.singular}") as progress:
                results.append(_send_options(api, method, path, body, file, wait))
                if wait:
                    results[-1] = waiting.wait_until_settled(api, results[-1], progress)
    finally:
        if results:  # The requests before an error or Ctrl-C have taken effect.
            _print_results(results, name, quiet)
    for result in results:
        _raise_if_failed(result, name, verb)


def _raise_if_failed(result: Json, name: str, verb: Verb) -> None:
    """Raise CliError if the object or its update has failed, unless the verb was meant to end the object."""
    if name in ("publish", "restore"):
        waiting.print_conflicts(update := result["last_update"])
        if update["state"] == "failed":
            raise waiting.update_error(update)
    elif verb.is_destructive or verb.route.startswith("DELETE") or name == "cancel":
        if verb.is_destructive and result.get("state") == "failed" and result.get("final_snapshot"):
            raise waiting.state_error(result)  # The final snapshot that was asked for is missing.
    elif waiting.get_state(result) in waiting.FAILED_STATES:
        raise waiting.state_error(result)


def _merge_arguments(verb: Verb, options: Json) -> Json:
    """Return the body fields from a verb's options and arguments. Raise UsageError if one is in both."""
    for field in (word.lower() for word in verb.fields.split() if word.isupper()):
        if (argument := options.pop(f"{field}_arg")) is not None:
            if options[field] is not None:
                flag = fields.to_flag(field)
                raise click.UsageError(f"The {flag[2:]} is given twice: as {argument!r}, and by {flag}.")
            options[field] = argument
    return fields.to_body(options)


def _send_options(api: Api, method: str, path: str, options: Json, file: str | None, wait: bool) -> Json:
    """Send the fields of `file` (if any) and `options`, which override them, and return the response.

    Raise CliError with the option, or the file and line, of each field that the API rejects.
    """
    document, body = None, options
    if file or "env_file" in options:
        from kimo.core.app_files import definitions, documents, env_files

        document = documents.read_one(file) if file else None
        body = (document.fields if document else {}) | options
        if "env_file" in body:
            del body["env_file"]
            paths = definitions.pop_env_files(document) if document else []
            variables = env_files.read_variables(
                [*paths, *map(Path, options.get("env_file", ()))], output.note
            )
            if isinstance(secrets := body.get("secret_env") or {}, dict):  # The API rejects any other type.
                body["secret_env"] = variables | secrets
    body = prepare_session_body(api, body) if path == "sessions" else _resolve_snapshot(api, body)
    try:
        if path == "sessions" and body.keys().isdisjoint(SESSION_SOURCES):
            return _create_named_session(api, body)
        # A create request does not wait, so that the new id is known however the wait ends.
        return api.call(method, path, body or None, wait=FIRST_WAIT_S if wait and path not in KINDS else None)
    except ApiResponseError as error:
        if document and not options.keys() & error.fields.keys():
            raise error.locate_in(document) from None
        if not error.fields or "body" in error.fields:
            raise
        lines = (
            f"{fields.to_flag(name).replace('.', ' ')}: {' '.join(messages)}"
            for name, messages in error.fields.items()
        )
        raise CliError("\n".join(lines)) from None


def prepare_session_body(api: Api, body: Json) -> Json:
    """Return a new session's body with its snapshot resolved, and `base` if it has no name or source."""
    body = _resolve_snapshot(api, body)
    return body if body.keys() & {*SESSION_SOURCES, "name"} else {"template": DEFAULT_TEMPLATE, **body}


def _resolve_snapshot(api: Api, body: Json) -> Json:
    """Return the body with an id in `snapshot_id`, where the user may have given a snapshot's name."""
    if not isinstance(snapshot := body.get("snapshot_id"), str):
        return body
    return body | {"snapshot_id": targets.resolve(api, snapshot, ["snapshots"], body.get("project")).id}


def _create_named_session(api: Api, body: Json) -> Json:
    """Wake the sleeping session of that name, or else start one from the default template, and return it."""
    try:
        return api.call("POST", "sessions", body)
    except ApiResponseError as error:
        if "template" not in error.fields:
            raise
    return api.call("POST", "sessions", body | {"template": DEFAULT_TEMPLATE})


def _print_results(results: list[Json], verb_name: str, quiet: bool) -> None:
    """Print a verb's responses: in full for a new object or a secret, and otherwise as table rows."""
    kind = kinds.find_by_id(results[0].get("id", ""))
    if wants_json():
        output.print_json(results if len(results) > 1 else results[0])
    elif kind and "secret" not in results[0] and (quiet or verb_name != "create"):
        _print_rows(results, kind.columns, quiet)
    elif quiet and "secret" in results[0]:
        click.echo("\n".join(result["secret"] for result in results))
    else:
        for result in results:
            output.print_details(result)


def _print_rows(rows: list[Json], columns: str, quiet: bool) -> None:
    """Print the rows as a table or as JSON, or with `quiet`, only their ids."""
    if quiet and not wants_json():
        click.echo("".join(f"{row['id']}\n" for row in rows), nl=False)
    else:
        output.print_table(rows, columns.split())
