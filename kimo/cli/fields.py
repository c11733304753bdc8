"""The API's fields as command-line options. Values are sent as text, which the API parses and validates."""

import os
from typing import Any

import click


def parse_pairs(ctx: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Return NAME=VALUE pairs as a dict. A bare NAME takes that environment variable, hidden from `ps`."""
    values = {}
    for name, has_value, value in (pair.partition("=") for pair in pairs):
        if not has_value and name not in os.environ:
            raise click.BadParameter("Write NAME=VALUE, or the name of a variable that is set.")
        values[name] = value if has_value else os.environ[name]
    return values


def parse_limits(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """Return NAME=NUMBER pairs as a dict, with None for `none`. One value may have several, with commas."""
    pairs = [pair.partition("=") for value in values for pair in value.split(",")]
    if not all(has_value for _, has_value, _ in pairs):
        raise click.BadParameter("Write NAME=NUMBER, as in cpu=8.")
    return {name.strip(): None if limit.strip().lower() == "none" else limit for name, _, limit in pairs}


SWITCH: dict[str, Any] = {"type": bool, "default": None}
PAIRS: dict[str, Any] = {"metavar": "NAME=VALUE", "multiple": True, "callback": parse_pairs}
FILES: dict[str, Any] = {"metavar": "FILE", "multiple": True}
DURATION = {"metavar": "DURATION"}
LIMIT = {"metavar": "NUMBER|none"}
NUMBER = {"metavar": "NUMBER"}

# The help text and the click.Option settings for each field. Any other field is a plain option.
FIELDS: dict[str, tuple[str, dict[str, Any]]] = {
    "agent_ttl_s": ("How long an agent's activity keeps it awake.", DURATION),
    "app_ttl_s": ("How long a request to its app keeps it awake.", DURATION),
    "audit": ("Only the records of who did what.", SWITCH),
    "closes_at": ("When its instances end.", {"metavar": "TIME|none"}),
    "command": ("What it runs, in a shell.", {}),
    "confirm": ("Its name once more, since all its data will be lost.", {"metavar": "NAME"}),
    "deadline_s": ("When to end the workloads that are still on it.", DURATION),
    "egress": ("A host name or a CIDR that it may reach. Repeat it for more.", {"multiple": True}),
    "enabled": ("Only enabled ones, or only disabled ones.", SWITCH),
    "env": ("A variable. Repeat it for more.", PAIRS),
    "env_file": ("A file such as .env, whose variables are stored encrypted.", FILES),
    "events": ("A pattern, such as 'session.*'. Repeat it for more.", {"multiple": True}),
    "final_snapshot": ("Keep a last snapshot for good, or take none. By default one lasts 3 days.", SWITCH),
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
    "only": ("Give `instances` to limit the key to its project's instances.", {}),
    "overlap_s": ("How long the old secret also signs.", DURATION),
    "owner": ("Whose it is: an email address, or me.", {}),
    "pool_size": ("How many spares to keep warm.", NUMBER),
    "preemptible": ("Let a drain end it early.", SWITCH),
    "project": ("A project's name or id.", {}),
    "projects": ("The only projects that they may use, with commas between them.", {"metavar": "NAMES|none"}),
    "public": ("Let anyone in, with no login.", SWITCH),
    "quota": ("A limit on workloads, cpu, memory_mib or storage_gib.", PAIRS | {"callback": parse_limits}),
    "replace": ("Also overwrite or remove the files that the environment has made or changed.", SWITCH),
    "restart_of": ("An ended session, whose files and settings it takes.", {"metavar": "ID"}),
    "role": ("owner, member or user.", {}),
    "secret_env": ("A variable that is stored encrypted. A bare NAME is read from your shell.", PAIRS),
    "setup": ("A command that prepares the workspace, once.", {}),
    "shared_with": ("The members who may use it too, with commas between them.", {"metavar": "EMAILS"}),
    "size_gib": ("Its size, in GiB.", NUMBER),
    "snapshot_every_s": ("How often to take a snapshot.", {"metavar": "DURATION|none"}),
    "snapshot_keep": ("How many periodic snapshots to keep.", NUMBER),
    "snapshot_id": ("The name or id of a snapshot to start from.", {}),
    "spend_cap": ("The most that it may spend in a month.", LIMIT),
    "staff": ("Let it act on every organization.", SWITCH),
    "template": ("A template's name, or name@digest.", {}),
    "tier": ("Its size.", NUMBER),
    "ttl": ("Its lifetime, such as 90m.", DURATION),
    "ttl_override": ("Its lifetime, in place of the template's.", DURATION),
    "volume_id": ("A volume's name or id. It is at $VOLUME.", {}),
    "volume_mounts": (
        "A path, and the volume to mount there. Repeat it for more.",
        PAIRS | {"metavar": "PATH=VOLUME"},
    ),
}
SHORT_FLAGS = {"env": ["-e"], "project": ["-p"], "template": ["-t"]}


def to_flag(field: str) -> str:
    """Return the long option for an API field, such as --idle-timeout for idle_timeout_s."""
    return "--" + field.removesuffix("_s").removesuffix("_id").removesuffix("_override").replace("_", "-")


def build_options(*names: str) -> list[click.Parameter]:
    """Return an option for each API field, which passes its value under the field's own name."""
    options: list[click.Parameter] = []
    for name in names:
        help, settings = FIELDS.get(name, (None, {}))
        flag = to_flag(name) + (f"/--no-{to_flag(name)[2:]}" if settings is SWITCH else "")
        options.append(click.Option([name, flag, *SHORT_FLAGS.get(name, [])], help=help, **settings))
    return options


def to_body(values: dict[str, Any]) -> dict[str, Any]:
    """Return the option values that the user gave, with None where `none` was given to clear a field."""
    body = {name: value for name, value in values.items() if value not in (None, (), {})}
    for name in body.keys() & FIELDS.keys():
        if FIELDS[name][1].get("metavar", "").endswith("|none") and body[name].lower() in ("none", "null"):
            body[name] = None
    return body
