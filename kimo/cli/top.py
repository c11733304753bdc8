"""`kimo top`."""

import sys
import time
from collections.abc import Callable

import click

from kimo.cli import output, targets, text
from kimo.cli.client import Api, Json
from kimo.cli.parsing import json_option, project_option, wants_json

REFRESH_S = 5
FIGURES = {"cpu": "cpu", "memory": "memory_bytes", "disk": "disk_bytes"}
WORKLOAD_KINDS = ["environments", "sessions", "instances"]


@click.command("top")
@click.argument("target", nargs=-1, metavar="[TARGET]")
@click.option(
    "--kind", type=click.Choice([name.removesuffix("s") for name in WORKLOAD_KINDS]), help="Only these."
)
@click.option(
    "--sort", type=click.Choice(list(FIGURES)), default="cpu", help="The largest first. cpu by default."
)
@click.option("--watch", "-w", is_flag=True, help="Print it again every 5 s, until Ctrl-C.")
@project_option
@json_option
def top_command(
    target: tuple[str, ...], kind: str | None, sort: str, watch: bool, project: str | None
) -> None:
    """Show the CPU, memory and disk that running workloads use, against their tiers.

    With a TARGET, show that workload's use now, and its average and peak over the last hour.
    """
    if target and kind:
        raise click.UsageError("--kind narrows the list of all workloads. Leave it out, or the target.")
    api = Api()
    path = targets.resolve(api, "/".join(target), WORKLOAD_KINDS, project).path if target else ""
    while True:
        response = api.get(f"{path}/resources") if path else api.get("resources", project=project, kind=kind)
        if watch and sys.stdout.isatty() and not wants_json():
            click.clear()
        if path:
            _print_history(response)
        else:
            _print_workloads(response["results"], FIGURES[sort])
        if not watch:
            return
        time.sleep(REFRESH_S)


def _print_workloads(workloads: list[Json], sort_field: str) -> None:
    """Print a row for each workload, with the one that uses most of `sort_field` first."""
    workloads = sorted(workloads, key=lambda each: (each["latest"] or {}).get(sort_field) or 0, reverse=True)
    if not wants_json():
        workloads = [each | _format_figures(each["latest"] or {}, each["limits"]) for each in workloads]
    output.print_table(workloads, ["id", "state", *FIGURES, "name"])


def _print_history(history: Json) -> None:
    """Print one workload's latest, average and peak figures. With --json, print all of its samples."""
    if wants_json():
        output.print_json(history)
        return
    summaries = {
        "now": history["latest"] or {},
        "average": _summarize(history["samples"], lambda values: sum(values) / len(values)),
        "peak": _summarize(history["samples"], max),
    }
    rows = [{"use": name} | _format_figures(each, history["limits"]) for name, each in summaries.items()]
    output.print_table(rows, ["use", *FIGURES], truncate=False)


def _summarize(samples: list[Json], combine: Callable[[list[float]], float]) -> Json:
    """Return `combine` of each figure's known values. A figure that has none is left out."""
    known = {
        field: [each[field] for each in samples if each[field] is not None] for field in FIGURES.values()
    }
    return {field: combine(values) for field, values in known.items() if values}


def _format_figures(sample: Json, limits: Json) -> dict[str, str]:
    """Return the text of each column, such as "0.25 / 1 (25%)". An unknown figure is shown as "-"."""
    cells = {}
    for column, field in FIGURES.items():
        used, limit = sample.get(field), limits[field]
        amount = "-" if used is None else _format_amount(field, used)
        share = "" if used is None else f" ({used / limit:.0%})"
        cells[column] = f"{amount} / {_format_amount(field, limit)}{share}"
    return cells


def _format_amount(field: str, amount: float) -> str:
    return f"{amount:.2f}" if field == "cpu" else text.format_size(round(amount))
