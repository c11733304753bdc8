"""`kimo trace` and `kimo open`."""

import os
import sys
from collections.abc import Sequence
from datetime import datetime

import click

from kimo.cli import output, targets, text
from kimo.cli.client import Api
from kimo.cli.errors import Failure
from kimo.cli.kinds import KINDS, Kind
from kimo.cli.parsing import json_option, project_option, wants_json
from kimo.cli.targets import Target


def trace_of(among: Sequence[Kind]) -> click.Command:
    @click.command()
    @click.argument("target", nargs=-1, required=True, metavar="TARGET")
    @project_option
    @json_option
    def trace(target: tuple[str, ...], project: str | None) -> None:
        """Show every change of its state, oldest first."""
        api = Api()
        changes = list(api.each(f"{targets.find(api, '/'.join(target), among, project).path}/trace"))
        for change in [] if wants_json() else changes:
            change["at"] = datetime.fromisoformat(change["at"]).astimezone().isoformat(" ", "milliseconds")
        output.table(changes, ["at", "from", "to", "actor", "reason"], cuts=False)

    return trace


trace = trace_of([kind for kind in KINDS.values() if kind.prefix and kind.has_trace])


@click.command("open")
@click.argument("target", nargs=-1, metavar="[TARGET]")
@click.option("--port", metavar="NAME", help="One of its ports, in place of the first.")
@click.option("--browser/--no-browser", default=True, help="Start a browser, or only print the address.")
@project_option
@json_option
def browse(target: tuple[str, ...], port: str | None, browser: bool, project: str | None) -> None:
    """Open a workload in a browser, or with no TARGET, the console.

    The address of a private one signs one browser in.
    """
    api = Api(needs_key=bool(target))
    url = f"{api.origin}/admin/"
    if target:
        workloads = [KINDS[name] for name in ("environments", "instances", "sessions")]
        url = _address(api, targets.find(api, "/".join(target), workloads, project), port)
    if wants_json():
        return output.as_json({"url": url})
    click.echo(text.printable(url))
    if browser and url.startswith(("http://", "https://")) and _has_browser():
        import webbrowser

        webbrowser.open(url)
    return None


def _address(api: Api, target: Target, port: str | None) -> str:
    item = api.get(target.path)
    if target.kind.name != "instances" and not item.get("public"):
        return api.call("POST", f"{target.path}:login", {"port": port})["url"]
    addresses = item.get("urls") or item.get("endpoints") or {}
    if address := addresses.get(port) if port else item.get("url") or item.get("endpoint"):
        return address
    others = f" for the port {port!r}. It has: {', '.join(addresses)}" if addresses else " now"
    raise Failure(f"{target.id} has no address{others}.")


def _has_browser() -> bool:
    """With no display, a browser of text would take the terminal, and use up a link that works once."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
