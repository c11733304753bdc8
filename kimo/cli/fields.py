"""The API's fields as options. The API checks their values, and takes text for a number."""

from typing import Any

import click

from kimo.cli.parsing import pairs

SWITCH: dict[str, Any] = {"type": bool, "default": None}
PAIRS: dict[str, Any] = {"metavar": "NAME=VALUE", "multiple": True, "callback": pairs}
FILES: dict[str, Any] = {"metavar": "FILE", "multiple": True}
DURATION = {"metavar": "DURATION"}
LIMIT = {"metavar": "NUMBER|none"}
NUMBER = {"metavar": "NUMBER"}

FIELDS: dict[str, tuple[str, dict[str, Any]]] = {
    "agent_ttl_s": ("How long an agent's activity keeps it awake.", DURATION),
    "app_ttl_s": ("How long a visit keeps it awake.", DURATION),
    "closes_at": ("When its instances end.", {"metavar": "TIME|none"}),
    "command": ("What it runs, in a shell.", {}),
    "deadline_s": ("When to end what is left.", DURATION),
    "enabled": ("Only those that are, or are not.", SWITCH),
    "env": ("A variable. Repeat it for more.", PAIRS),
    "env_file": ("A file such as .env, whose variables are stored encrypted.", FILES),
    "events": ("A pattern, such as 'session.*'. Repeat it for more.", {"multiple": True}),
    "final_snapshot": (
        "Keep a snapshot of its end for good, or take none. Otherwise one lasts 3 days.",
        SWITCH,
    ),
    "group_by": ("Any of meter, project, subject and day, with commas between them.", {}),
    "helpers": ("Also the pods that work on workspaces and builds.", SWITCH),
    "host": ("The first label of its address.", {}),
    "idle_timeout_s": ("How long it may be idle.", DURATION),
    "live": ("Only those that have not ended, or only those that have.", SWITCH),
    "max_instances_per_team": ("How many instances a team can have at once.", LIMIT),
    "max_lifetime_s": ("How long it may last.", DURATION),
    "max_sessions": ("How many sessions can be live at once.", LIMIT),
    "metadata": ("A label of your own. Repeat it for more.", PAIRS),
    "notice_s": ("The notice that a preemptible session gets.", DURATION),
    "only": ("Limit it to this in its project: instances.", {}),
    "overlap_s": ("How long the old secret also signs.", DURATION),
    "pool_size": ("How many spares to keep warm.", NUMBER),
    "preemptible": ("Let a drain end it early.", SWITCH),
    "project": ("A project's name or id.", {}),
    "public": ("Let anyone in, with no login.", SWITCH),
    "replace": ("Also overwrite or remove the files that the environment has made or changed.", SWITCH),
    "restart_of": ("An ended session, whose files and settings it takes.", {"metavar": "ID"}),
    "role": ("owner or member.", {}),
    "secret_env": ("A variable that is stored encrypted. A bare NAME takes yours.", PAIRS),
    "setup": ("A command that prepares the workspace, once.", {}),
    "size_gib": ("Its size, in GiB.", NUMBER),
    "snapshot_every_s": ("How often to take a snapshot.", {"metavar": "DURATION|none"}),
    "snapshot_keep": ("How many of those to keep.", NUMBER),
    "snapshot_id": ("The name or id of a snapshot to start from.", {}),
    "spend_cap": ("The most that it may spend in a month.", LIMIT),
    "staff": ("Let it act on every organization.", SWITCH),
    "template": ("A template's name, or name@digest.", {}),
    "tier": ("Its size.", NUMBER),
    "ttl": ("Its lifetime, such as 90m.", DURATION),
    "ttl_override": ("Its lifetime, in place of the template's.", DURATION),
    "volume_id": ("A volume's name or id. It is at $VOLUME.", {}),
}
LETTERS = {"env": "-e", "project": "-p", "template": "-t"}


def spelling(field: str) -> str:
    return "--" + field.removesuffix("_s").removesuffix("_id").removesuffix("_override").replace("_", "-")


def option(field: str) -> click.Option:
    help, shape = FIELDS.get(field, (None, {}))
    name = spelling(field) + (f"/--no-{spelling(field)[2:]}" if shape is SWITCH else "")
    return click.Option([field, name, *filter(None, [LETTERS.get(field)])], help=help, **shape)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Those that were typed. `none` lifts a limit."""
    return {
        field: None if _lifts(field, value) else value
        for field, value in values.items()
        if value not in (None, (), {})
    }


def _lifts(field: str, value: Any) -> bool:
    _, shape = FIELDS.get(field, (None, {}))
    return shape.get("metavar", "").endswith("|none") and value.lower() in ("none", "null")
