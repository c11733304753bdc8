"""The commands for inspecting an object: `kimo logs`, `kimo trace` and `kimo open`."""

import codecs
import json
import os
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime

import click

from kimo.cli import output, targets, text, waiting
from kimo.cli.client import Api
from kimo.cli.errors import CliError
from kimo.cli.kinds import KINDS
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.relay import relay_output

# Several words are joined with slashes, so `kimo logs env notes` means env/notes.
target_argument = click.argument("target", nargs=-1, required=True, metavar="TARGET")


def build_logs_command(kind_names: list[str]) -> click.Command:
    """Return a `logs` command whose target can be of any of those kinds."""

    @click.command()
    @target_argument
    @click.option("--follow", "-f", is_flag=True, help="Go on until it has ended.")
    @click.option("--lines", "--tail", "-n", type=click.IntRange(1, 10000), help="A workload's last 200.")
    @click.option("--service", metavar="NAME", help="One of its template's services.")
    @project_option
    @json_option
    def logs(target: tuple[str, ...], follow: bool, lines: int | None, service: str, project: str) -> None:
        """Show the output of a workload's command, of a run, or of a template's build."""
        api = Api()
        ref = targets.resolve(api, "/".join(target), kind_names, project)
        if service and ref.kind.name in ("runs", "templates"):
            raise click.UsageError("--service is for an environment, an instance or a session.")
        if ref.kind.name == "runs" and wants_json():
            run = waiting.wait_for_run(api, ref.path) if follow else api.get(ref.path)
            output.print_json({name: value for name, value in run.items() if name.startswith("std")})
        elif ref.kind.name == "runs":
            relay_output(api, ref.path, follow=follow, as_log=True)
        elif follow and ref.kind.name == "templates":
            print_log(follow_build_log(api, ref.id))
        elif follow:
            print_log(api.follow_log(f"{ref.path}/logs", lines=lines, service=service))
        else:
            log = api.get(f"{ref.path}/logs", lines=lines, service=service)
            if wants_json():
                output.print_json(log)
            else:
                print_log([log["logs"]])

    return logs


def follow_build_log(api: Api, template_id: str) -> Iterator[str]:
    """Return an iterator over the text of a template's build log, which ends with the build."""
    return codecs.iterdecode(api.stream(f"templates/{template_id}/logs", follow=True), "utf-8", "replace")


def print_log(parts: Iterable[str], *, err: bool = False) -> None:
    """Print log text as it arrives, to standard error if `err`, or else with --json as JSON lines.

    Any visitor can write to a server's log, so a terminal gets no escape sequences but those for colours.
    """
    stream = sys.stderr if err else sys.stdout
    for part in filter(None, parts):
        if wants_json() and not err:
            part = json.dumps({"logs": part}) + "\n"
        click.echo(text.escape_log(part) if stream.isatty() else part, nl=False, err=err, color=True)


def build_trace_command(kind_names: list[str]) -> click.Command:
    """Return a `trace` command whose target can be of any of those kinds."""

    @click.command()
    @target_argument
    @project_option
    @json_option
    def trace(target: tuple[str, ...], project: str | None) -> None:
        """Show every change of an object's state, oldest first."""
        api = Api()
        ref = targets.resolve(api, "/".join(target), kind_names, project)
        changes = list(api.paginate(f"{ref.path}/trace"))
        if not wants_json():
            for change in changes:
                local_time = datetime.fromisoformat(change["at"]).astimezone()
                change["at"] = local_time.isoformat(" ", "milliseconds")
        output.print_table(changes, ["at", "from", "to", "actor", "reason"], truncate=False)

    return trace


logs_command = build_logs_command([name for name, kind in KINDS.items() if kind.has_logs])
trace_command = build_trace_command([name for name, kind in KINDS.items() if kind.has_trace])


@click.command("open")
@click.argument("target", nargs=-1, metavar="[TARGET]")
@click.option("--port", metavar="NAME", help="One of its ports, in place of the first.")
@click.option("--browser/--no-browser", default=True, help="Start a browser, or only print the address.")
@project_option
@json_option
def open_command(target: tuple[str, ...], port: str | None, browser: bool, project: str | None) -> None:
    """Open a workload in a browser, or with no TARGET, the console.

    The address of a private workload signs one browser in.
    """
    api = Api(needs_key=bool(target))
    url = _fetch_workload_url(api, "/".join(target), port, project) if target else f"{api.origin}/admin/"
    if wants_json():
        output.print_json({"url": url})
        return
    click.echo(text.escape_controls(url))
    # With no display, a text browser would take over the terminal, and use up a link that works once.
    has_gui = sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    if browser and has_gui and url.startswith(("http://", "https://")):
        import webbrowser

        webbrowser.open(url)


def _fetch_workload_url(api: Api, target: str, port: str | None, project: str | None) -> str:
    """Return a workload's address, or a one-time login link if it is private. Raise CliError if none."""
    ref = targets.resolve(api, target, ["environments", "instances", "sessions"], project)
    workload = api.get(ref.path)
    if ref.kind.name != "instances" and not workload.get("public"):
        return api.call("POST", f"{ref.path}:login", {"port": port})["url"]
    addresses = workload.get("urls") or workload.get("endpoints") or {}
    if address := addresses.get(port) if port else workload.get("url") or workload.get("endpoint"):
        return address
    detail = f" for the port {port!r}. It has: {', '.join(addresses)}" if addresses else " now"
    raise CliError(f"{ref.id} has no address{detail}.")
