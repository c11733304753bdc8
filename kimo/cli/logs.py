"""`kimo logs`."""

import codecs
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import click

from kimo.cli import output, targets, text
from kimo.cli.client import Api
from kimo.cli.kinds import KINDS, Kind
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.relay import relay
from kimo.cli.targets import Target


def logs_of(among: Sequence[Kind]) -> click.Command:
    @click.command()
    @click.argument("target", nargs=-1, required=True, metavar="TARGET")
    @click.option("--follow", "-f", is_flag=True, help="Go on until it has ended.")
    @click.option("--lines", "--tail", "-n", type=click.IntRange(1, 10000), help="A workload's last 200.")
    @click.option("--service", metavar="NAME", help="One of its template's services.")
    @project_option
    @json_option
    def logs(target: tuple[str, ...], follow: bool, lines: int | None, service: str, project: str) -> None:
        """Show the output of a workload's command, of a run, or of a template's build."""
        api = Api()
        found = targets.find(api, "/".join(target), among, project)
        path = f"{found.path}/logs"
        if service and found.kind.name in ("runs", "templates"):
            raise click.UsageError("--service is for an environment, an instance or a session.")
        if found.kind.name == "runs":
            _of_a_run(api, found, follow)
        elif not follow:
            answer = api.get(path, lines=lines, service=service)
            output.as_json(answer) if wants_json() else write([answer["logs"]])
        elif found.kind.name == "templates":
            write(build_log(api, found.id))
        else:
            write(api.follow_lines(path, lines=lines, service=service))

    return logs


logs = logs_of([kind for kind in KINDS.values() if kind.has_logs])


def build_log(api: Api, template_id: str) -> Iterator[str]:
    return codecs.iterdecode(api.stream(f"templates/{template_id}/logs", follow=True), "utf-8", "replace")


def write(parts: Iterable[str], *, err: bool = False) -> None:
    """A visitor can write to a server's log, so a terminal is sent no escapes but those for colours."""
    stream = sys.stderr if err else sys.stdout
    for part in filter(None, parts):
        if wants_json() and not err:
            part = json.dumps({"logs": part}) + "\n"
        click.echo(text.printable_log(part) if stream.isatty() else part, nl=False, err=err, color=True)


def _of_a_run(api: Api, run: Target, follow: bool) -> None:
    if wants_json():
        while follow and not api.patiently(partial(api.get, run.path, wait=60))["ended_at"]:
            pass
        output.as_json({name: value for name, value in api.get(run.path).items() if name.startswith("std")})
    else:
        relay(api, run.id, follow=follow, as_log=True)
